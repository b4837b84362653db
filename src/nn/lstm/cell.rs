//! A whole sequence of LSTM steps as one autograd function.
//!
//! Within a step, everything is a matrix with a column for each sequence. A gate is then one run of
//! memory, and all gates come from one product: `weight · [input; hidden; 1]`.

use std::sync::Arc;

use tch::Tensor;

use super::activations::{sigmoid, tanh};
use crate::Result;
use crate::device::{Aligned, Floats, Matrix, attach_backward, fill_floats, vectorised};

/// How the nodes of a graph weigh each other's messages. Neighbouring columns are one graph's nodes.
pub(super) struct Graph {
    pub(super) nodes: usize,
    pub(super) adjacency: Aligned,
    pub(super) transposed: Aligned,
}

struct Cell {
    inputs: usize,
    hidden: usize,
    columns: usize,
    /// A block of `hidden` rows for each of the gates i, f, g and o, and with a graph for the message.
    weight: Aligned,
    graph: Option<Arc<Graph>>,
    /// Multiplies g. By step, like the output.
    mask: Option<Floats>,
}

/// What the backward pass needs of a step.
struct Step {
    /// `[input; hidden; 1]`.
    stacked: Aligned,
    gates: Aligned,
    /// The last state plus the messages.
    carried: Aligned,
    /// The tanh of the new state.
    squashed: Aligned,
}

/// Maps `[steps, inputs, columns]` to `[steps, hidden, columns]`, from a state of zero.
pub(super) fn run(
    input: &Tensor,
    weight: &Tensor,
    graph: Option<Arc<Graph>>,
    mask: Option<Tensor>,
) -> Result<Tensor> {
    let ((steps, inputs, columns), weight_shape) = (input.size3()?, weight.size());
    let hidden = weight_shape[1] - inputs - 1;
    let mut cell = Cell {
        inputs: inputs as usize,
        hidden: hidden as usize,
        columns: columns as usize,
        weight: Aligned::zeros(weight.numel()),
        graph,
        mask: mask.map(Floats::new).transpose()?,
    };
    cell.weight.copy_from_slice(&Floats::new(weight.f_detach()?)?);
    let (values, mut saved) = (Floats::new(input.f_detach()?)?, Vec::new());
    let (needs_backward, input_has_gradient) =
        (weight.requires_grad() || input.requires_grad(), input.requires_grad());
    let output = fill_floats(&[steps, hidden, columns], |output| {
        cell.forward(&values, output, |step| saved.extend(needs_backward.then_some(step)))
    })?;
    attach_backward(output, &[weight, input], move |gradient| {
        let (gradient, mut for_weight) =
            (Floats::new(gradient.shallow_clone())?, Aligned::zeros(cell.weight.len()));
        let for_input = fill_floats(&[steps, inputs, columns], |for_input| {
            cell.backward(&saved, &gradient, &mut for_weight, for_input)
        })?;
        let for_weight = Tensor::f_from_slice(&for_weight)?.f_view(&weight_shape[..])?;
        Ok(vec![Some(for_weight), input_has_gradient.then_some(for_input)])
    })
}

impl Cell {
    /// The floats of one gate.
    fn area(&self) -> usize {
        self.hidden * self.columns
    }

    fn depth(&self) -> usize {
        self.inputs + self.hidden + 1
    }

    fn mask<'a>(&'a self, step: usize, ones: &'a [f32]) -> &'a [f32] {
        self.mask.as_ref().map_or(ones, |mask| &mask[step * self.area()..])
    }

    fn forward(&self, input: &[f32], output: &mut [f32], mut keep: impl FnMut(Step)) -> Result<()> {
        let (area, given, weight) =
            (self.area(), self.inputs * self.columns, Matrix::new(&self.weight, self.depth()));
        let (mut state, ones) = (Aligned::zeros(area), vec![1.0; area]);
        for (at, input) in input.chunks(given).enumerate() {
            let (earlier, output) = output.split_at_mut(at * area);
            let mut stacked = Aligned::zeros(self.depth() * self.columns);
            stacked[..given].copy_from_slice(input);
            if at > 0 {
                stacked[given..given + area].copy_from_slice(&earlier[(at - 1) * area..]);
            }
            stacked[given + area..].fill(1.0);
            let mut gates = Aligned::zeros(self.weight.len() / self.depth() * self.columns);
            weight.add_product(Matrix::new(&stacked, self.columns), &mut gates)?;
            activate(&mut gates, area);

            let (mut carried, mut squashed) =
                (std::mem::replace(&mut state, Aligned::zeros(area)), Aligned::zeros(area));
            if let Some(graph) = &self.graph {
                let messages = Matrix::new(&gates[4 * area..], graph.nodes);
                messages.add_product(Matrix::new(&graph.transposed, graph.nodes), &mut carried)?;
            }
            advance(&gates, &carried, self.mask(at, &ones), &mut state, &mut squashed, &mut output[..area]);
            keep(Step { stacked, gates, carried, squashed });
        }
        Ok(())
    }

    fn backward(
        &self,
        steps: &[Step],
        gradient: &[f32],
        for_weight: &mut [f32],
        for_input: &mut [f32],
    ) -> Result<()> {
        let (area, given, weight) =
            (self.area(), self.inputs * self.columns, Matrix::new(&self.weight, self.depth()));
        let (mut for_state, mut for_stacked) =
            (Aligned::zeros(area), Aligned::zeros(self.depth() * self.columns));
        let (mut for_gates, ones) =
            (Aligned::zeros(self.weight.len() / self.depth() * self.columns), vec![1.0; area]);
        for (at, step) in steps.iter().enumerate().rev() {
            let (for_four, for_messages) = for_gates.split_at_mut(4 * area);
            let for_hidden = [&gradient[at * area..], &for_stacked[given..]];
            retreat(step, self.mask(at, &ones), for_hidden, &mut for_state, for_four);
            if let Some(graph) = &self.graph {
                for_messages.fill(0.0);
                let adjacency = Matrix::new(&graph.adjacency, graph.nodes);
                Matrix::new(&for_state, graph.nodes).add_product(adjacency, for_messages)?;
                let messages = &step.gates[4 * area..];
                for_messages
                    .iter_mut()
                    .zip(messages)
                    .for_each(|(slope, message)| *slope *= 1.0 - message * message);
            }
            let for_gates = Matrix::new(&for_gates, self.columns);
            for_gates.add_product(Matrix::new(&step.stacked, self.columns).transposed(), for_weight)?;
            for_stacked.fill(0.0);
            weight.transposed().add_product(for_gates, &mut for_stacked)?;
            for_input[at * given..][..given].copy_from_slice(&for_stacked[..given]);
        }
        Ok(())
    }
}

fn activate(gates: &mut [f32], area: usize) {
    vectorised(
        #[inline(always)]
        || {
            for (at, gate) in gates.chunks_mut(area).enumerate() {
                if matches!(at, 2 | 4) {
                    for value in gate {
                        *value = tanh(*value);
                    }
                } else {
                    for value in gate {
                        *value = sigmoid(*value);
                    }
                }
            }
        },
    );
}

/// From the gates to the new state and output.
fn advance(
    gates: &[f32],
    carried: &[f32],
    mask: &[f32],
    state: &mut [f32],
    squashed: &mut [f32],
    output: &mut [f32],
) {
    vectorised(
        #[inline(always)]
        || {
            let area = state.len();
            let (i, f, g, o) = (
                &gates[..area],
                &gates[area..][..area],
                &gates[2 * area..][..area],
                &gates[3 * area..][..area],
            );
            let (carried, mask, squashed, output) =
                (&carried[..area], &mask[..area], &mut squashed[..area], &mut output[..area]);
            for at in 0..area {
                state[at] = f[at] * carried[at] + i[at] * g[at] * mask[at];
            }
            for at in 0..area {
                squashed[at] = tanh(state[at]);
                output[at] = o[at] * squashed[at];
            }
        },
    );
}

/// The reverse of [`advance`] and [`activate`]. The output's gradient comes in two parts.
fn retreat(step: &Step, mask: &[f32], for_hidden: [&[f32]; 2], for_state: &mut [f32], for_gates: &mut [f32]) {
    let (gates, carried, squashed) = (&step.gates[..], &step.carried[..], &step.squashed[..]);
    vectorised(
        #[inline(always)]
        || {
            let area = for_state.len();
            let (i, f, g, o) = (
                &gates[..area],
                &gates[area..][..area],
                &gates[2 * area..][..area],
                &gates[3 * area..][..area],
            );
            let (carried, squashed, mask) = (&carried[..area], &squashed[..area], &mask[..area]);
            let (from_output, from_next) = (&for_hidden[0][..area], &for_hidden[1][..area]);
            let (for_i, rest) = for_gates.split_at_mut(area);
            let (for_f, rest) = rest.split_at_mut(area);
            let (for_g, rest) = rest.split_at_mut(area);
            let for_o = &mut rest[..area];
            for at in 0..area {
                let for_hidden = from_output[at] + from_next[at];
                for_o[at] = for_hidden * squashed[at] * o[at] * (1.0 - o[at]);
                for_state[at] += for_hidden * o[at] * (1.0 - squashed[at] * squashed[at]);
            }
            for at in 0..area {
                let for_product = for_state[at] * mask[at];
                for_i[at] = for_product * g[at] * i[at] * (1.0 - i[at]);
                for_g[at] = for_product * i[at] * (1.0 - g[at] * g[at]);
            }
            for at in 0..area {
                for_f[at] = for_state[at] * carried[at] * f[at] * (1.0 - f[at]);
                for_state[at] *= f[at];
            }
        },
    );
}
