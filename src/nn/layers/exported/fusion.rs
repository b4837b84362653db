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
