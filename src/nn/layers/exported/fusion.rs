//! Joins a linear layer and the activation after it into one node, which our kernel runs in fewer passes.

use super::graph::{Argument, Graph, Node, Target};
use crate::device::Activation;

impl Graph {
    /// Blocks within the graph are left as they are.
    pub(super) fn fuse_activations(&mut self) {
        for node in std::mem::take(&mut self.nodes) {
            if let Some(layer) = self.nodes.last_mut()
                && let Some(found) = activation_of(layer, &node)
                && let Target::Aten { activation: activation @ None, .. } = &mut layer.target
            {
                *activation = Some(found);
                layer.title = format!("{} and {}", layer.title, node.title);
                layer.outputs = node.outputs;
                layer.last_uses.extend(node.last_uses);
            } else {
                self.nodes.push(node);
            }
        }
    }
}

/// Returns what `next` applies to the output of `layer`, if nothing else reads that.
fn activation_of(layer: &Node, next: &Node) -> Option<Activation> {
    let [output @ Argument::Slot(slot)] = &layer.outputs[..] else { return None };
    let (input, settings) = next.arguments.split_first()?;
    if layer.operator_name()? != "aten::linear"
        || input.as_ref() != Some(output)
        || !next.last_uses.contains(slot)
    {
        return None;
    }
    match (next.operator_name()?, settings) {
        ("aten::relu" | "aten::relu_", []) => Some(Activation::Relu),
        ("aten::gelu", [None]) => Some(Activation::Gelu),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Operator;

    /// Makes the node that reads `slot` and writes the next one.
    fn node(name: &str, slot: usize, is_last_use: bool) -> Node {
        let operator = Operator::find(name, "").unwrap();
        let mut arguments = vec![None; operator.formals().len()];
        arguments[0] = Some(Argument::Slot(slot));
        Node {
            title: name.to_owned(),
            target: Target::Aten { name: name.to_owned(), operator, kernel: None, activation: None },
            arguments,
            outputs: vec![Argument::Slot(slot + 1)],
            last_uses: Vec::from_iter(is_last_use.then_some(slot)),
        }
    }

    #[test]
    fn a_layer_is_joined_with_one_activation_that_is_its_only_reader() {
        let calls = [("linear", true), ("gelu", true), ("relu", true), ("linear", true), ("relu", false)];
        let nodes = calls
            .iter()
            .enumerate()
            .map(|(at, (name, is_last))| node(&format!("aten::{name}"), at, *is_last));
        let mut graph = Graph { inputs: Vec::new(), nodes: nodes.collect(), outputs: Vec::new(), slots: 6 };
        graph.fuse_activations();
        let titles: Vec<_> = graph.nodes.iter().map(|node| &node.title[..]).collect();
        assert_eq!(titles, ["aten::linear and aten::gelu", "aten::relu", "aten::linear", "aten::relu"]);
        assert_eq!(graph.nodes[0].outputs, [Argument::Slot(2)]);
    }
}
