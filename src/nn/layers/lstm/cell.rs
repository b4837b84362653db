//! A whole sequence of LSTM steps as one autograd function.
//!
//! Within a step, everything is a matrix with a column for each sequence. A gate is then one contiguous
//! slice, and all gates come from one product: `weight · [input; hidden; 1]`.
//!
//! `d_x` is the gradient of the loss with respect to `x`.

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
    /// The dropout mask that multiplies g. It has the output's layout.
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
pub(super) fn forward(
    input: &Tensor,
    weight: &Tensor,
    graph: Option<Arc<Graph>>,
    mask: Option<Tensor>,
) -> Result<Tensor> {
    let (steps, inputs, columns) = input.size3()?;
    let weight_shape = weight.size();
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
    let values = Floats::new(input.f_detach()?)?;
    let mut saved = Vec::new();
    let needs_backward = weight.requires_grad() || input.requires_grad();
    let input_has_gradient = input.requires_grad();
    let output = fill_floats(&[steps, hidden, columns], |output| {
        cell.forward(&values, output, |step| saved.extend(needs_backward.then_some(step)))
    })?;
    attach_backward(output, &[weight, input], move |gradient| {
        let gradient = Floats::new(gradient.shallow_clone())?;
        let mut d_weight = Aligned::zeros(cell.weight.len());
        let d_input = fill_floats(&[steps, inputs, columns], |d_input| {
            cell.backward(&saved, &gradient, &mut d_weight, d_input)
        })?;
        let d_weight = Tensor::f_from_slice(&d_weight)?.f_view(&weight_shape[..])?;
        Ok(vec![Some(d_weight), input_has_gradient.then_some(d_input)])
    })
}

impl Cell {
    /// Returns the number of floats in one gate.
    fn area(&self) -> usize {
        self.hidden * self.columns
    }

    /// Returns the number of rows in `[input; hidden; 1]`.
    fn depth(&self) -> usize {
        self.inputs + self.hidden + 1
    }

    fn mask<'a>(&'a self, step: usize, ones: &'a [f32]) -> &'a [f32] {
        self.mask.as_ref().map_or(ones, |mask| &mask[step * self.area()..])
    }

    fn forward(&self, input: &[f32], output: &mut [f32], mut keep: impl FnMut(Step)) -> Result<()> {
        let area = self.area();
        let given = self.inputs * self.columns;
        let weight = Matrix::new(&self.weight, self.depth());
        let mut state = Aligned::zeros(area);
        let ones = vec![1.0; area];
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

            let mut carried = std::mem::replace(&mut state, Aligned::zeros(area));
            let mut squashed = Aligned::zeros(area);
            if let Some(graph) = &self.graph {
                let messages = Matrix::new(&gates[4 * area..], graph.nodes);
                messages.add_product(Matrix::new(&graph.transposed, graph.nodes), &mut carried)?;
            }
            step_forward(
                &gates,
                &carried,
                self.mask(at, &ones),
                &mut state,
                &mut squashed,
                &mut output[..area],
            );
            keep(Step { stacked, gates, carried, squashed });
        }
        Ok(())
    }

    fn backward(
        &self,
        steps: &[Step],
        gradient: &[f32],
        d_weight: &mut [f32],
        d_input: &mut [f32],
    ) -> Result<()> {
        let area = self.area();
        let given = self.inputs * self.columns;
        let weight = Matrix::new(&self.weight, self.depth());
        let mut d_state = Aligned::zeros(area);
        let mut d_stacked = Aligned::zeros(self.depth() * self.columns);
        let mut d_gates = Aligned::zeros(self.weight.len() / self.depth() * self.columns);
        let ones = vec![1.0; area];
        for (at, step) in steps.iter().enumerate().rev() {
            let (d_ifgo, d_messages) = d_gates.split_at_mut(4 * area);
            let d_hidden = [&gradient[at * area..], &d_stacked[given..]];
            step_backward(step, self.mask(at, &ones), d_hidden, &mut d_state, d_ifgo);
            if let Some(graph) = &self.graph {
                d_messages.fill(0.0);
                let adjacency = Matrix::new(&graph.adjacency, graph.nodes);
                Matrix::new(&d_state, graph.nodes).add_product(adjacency, d_messages)?;
                let messages = &step.gates[4 * area..];
                d_messages
                    .iter_mut()
                    .zip(messages)
                    .for_each(|(slope, message)| *slope *= 1.0 - message * message);
            }
            let d_gates = Matrix::new(&d_gates, self.columns);
            d_gates.add_product(Matrix::new(&step.stacked, self.columns).transposed(), d_weight)?;
            d_stacked.fill(0.0);
            weight.transposed().add_product(d_gates, &mut d_stacked)?;
            d_input[at * given..][..given].copy_from_slice(&d_stacked[..given]);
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

/// Computes the new state and output from the gates.
fn step_forward(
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
            let i = &gates[..area];
            let f = &gates[area..][..area];
            let g = &gates[2 * area..][..area];
            let o = &gates[3 * area..][..area];
            let carried = &carried[..area];
            let mask = &mask[..area];
            let squashed = &mut squashed[..area];
            let output = &mut output[..area];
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

/// The backward pass of [`step_forward`] and [`activate`]. The output's gradient comes in two parts.
fn step_backward(step: &Step, mask: &[f32], d_hidden: [&[f32]; 2], d_state: &mut [f32], d_gates: &mut [f32]) {
    let gates = &step.gates[..];
    let carried = &step.carried[..];
    let squashed = &step.squashed[..];
    vectorised(
        #[inline(always)]
        || {
            let area = d_state.len();
            let i = &gates[..area];
            let f = &gates[area..][..area];
            let g = &gates[2 * area..][..area];
            let o = &gates[3 * area..][..area];
            let carried = &carried[..area];
            let squashed = &squashed[..area];
            let mask = &mask[..area];
            let from_output = &d_hidden[0][..area];
            let from_next = &d_hidden[1][..area];
            let (d_i, rest) = d_gates.split_at_mut(area);
            let (d_f, rest) = rest.split_at_mut(area);
            let (d_g, rest) = rest.split_at_mut(area);
            let d_o = &mut rest[..area];
            for at in 0..area {
                let d_hidden = from_output[at] + from_next[at];
                d_o[at] = d_hidden * squashed[at] * o[at] * (1.0 - o[at]);
                d_state[at] += d_hidden * o[at] * (1.0 - squashed[at] * squashed[at]);
            }
            for at in 0..area {
                let d_product = d_state[at] * mask[at];
                d_i[at] = d_product * g[at] * i[at] * (1.0 - i[at]);
                d_g[at] = d_product * i[at] * (1.0 - g[at] * g[at]);
            }
            for at in 0..area {
                d_f[at] = d_state[at] * carried[at] * f[at] * (1.0 - f[at]);
                d_state[at] *= f[at];
            }
        },
    );
}
