//! The LSTM layer, alone or over a graph.

mod activations;
mod cell;
mod unrolled;

use std::fmt;
use std::sync::Arc;

use tch::{Kind, Tensor};

use self::cell::Graph;
use super::dropout::Dropout;
use crate::device::{Aligned, Autocast, Floats, widened};
use crate::nn::micro_batch::MicroBatch;
use crate::nn::vars::{Init, Vars};
use crate::{Error, Result};

/// One layer of long short-term memory, which starts each sequence from a state of zero.
///
/// On the CPU the whole sequence is one function with its own backward pass, so a step costs no autograd nodes.
/// On a GPU it is a loop of tensor operations. It always works in `f32`.
#[doc(alias = "RNN")]
pub struct Lstm {
    name: String,
    inputs: i64,
    hidden: i64,
    parameters: Parameters,
    dropout: Option<Dropout>,
    /// The transposed adjacency, on the layer's device.
    neighbours: Option<Tensor>,
}

enum Parameters {
    /// Each pair has one tensor for the input and one for the hidden state.
    Plain { weights: [Tensor; 2], biases: [Tensor; 2] },
    /// The weights are transposed. The message has a weight and a bias.
    Graph { weights: [Tensor; 2], bias: Tensor, message: [Tensor; 2], graph: Arc<Graph> },
}

impl Lstm {
    /// Creates a layer with the names, shapes and initial values of `torch.nn.LSTM`.
    pub fn new(vars: Vars, inputs: i64, hidden: i64) -> Result<Self> {
        check_sizes(&vars, inputs, hidden)?;
        let parameter =
            |name, shape: &[i64]| vars.parameter(name, shape, Init::Uniform((hidden as f64).sqrt().recip()));
        let weights = [
            parameter("weight_ih_l0", &[4 * hidden, inputs]),
            parameter("weight_hh_l0", &[4 * hidden, hidden]),
        ];
        let biases = ["bias_ih_l0", "bias_hh_l0"].map(|name| parameter(name, &[4 * hidden]));
        Ok(Self {
            name: vars.name(),
            inputs,
            hidden,
            parameters: Parameters::Plain { weights, biases },
            dropout: None,
            neighbours: None,
        })
    }

    /// Creates the recurrent graph network of Jia et al. (2021), with the names, shapes and initial values
    /// of river-dl's `RGCN_v1`. Each node adds its neighbours' messages to its state:
    ///
    /// ```text
    /// q = tanh(h · weight_q + bias_q)
    /// c ← f * (c + adjacency · q) + i * g
    /// ```
    ///
    /// `adjacency` is `[nodes, nodes]`, and is neither trained nor saved.
    #[doc(alias = "RGCN")]
    pub fn over_graph(vars: Vars, inputs: i64, hidden: i64, adjacency: &Tensor) -> Result<Self> {
        check_sizes(&vars, inputs, hidden)?;
        let nodes = match adjacency.size()[..] {
            [rows, columns] if rows == columns && rows > 0 => rows as usize,
            ref shape => {
                return Err(Error::user(format!(
                    "layer {:?} has an adjacency of shape {shape:?}; give [nodes, nodes]",
                    vars.name()
                )));
            }
        };
        let copy = |matrix: Tensor| -> Result<Aligned> {
            let mut copy = Aligned::zeros(nodes * nodes);
            copy.copy_from_slice(&Floats::new(matrix)?);
            Ok(copy)
        };
        let graph = Graph {
            nodes,
            adjacency: copy(adjacency.shallow_clone())?,
            transposed: copy(adjacency.f_tr()?)?,
        };
        let neighbours = adjacency.f_tr()?.f_to_kind(Kind::Float)?.f_to_device(vars.device())?;
        let weight = |name, rows, columns| vars.parameter(name, &[rows, columns], Init::GlorotUniform);
        let bias = |name, len| vars.parameter(name, &[len], Init::Constant(0.0));
        let parameters = Parameters::Graph {
            weights: [weight("weight_ih", inputs, 4 * hidden), weight("weight_hh", hidden, 4 * hidden)],
            bias: bias("bias", 4 * hidden),
            message: [weight("weight_q", hidden, hidden), bias("bias_q", hidden)],
            graph: Arc::new(graph),
        };
        Ok(Self {
            name: vars.name(),
            inputs,
            hidden,
            parameters,
            dropout: None,
            neighbours: Some(neighbours),
        })
    }

    /// Drops elements of the candidate `g`, afresh in each step (Semeniuta et al., 2016).
    pub fn recurrent_dropout(self, dropout: Dropout) -> Self {
        Self { dropout: Some(dropout), ..self }
    }

    /// Maps `[rows, ..., steps, inputs]` to `[rows, ..., steps, hidden]`. Over a graph, the dimension
    /// before the steps is the nodes, so a sample holds all of them.
    pub fn forward(&self, input: &Tensor, batch: &MicroBatch) -> Result<Tensor> {
        let input = &widened(input)?;
        let _no_autocast = Autocast::to(Kind::Float, input.device());
        let (weight, graph) = self.stacked()?;
        let mut shape = input.size();
        let steps = match (&shape[..], &graph) {
            _ if input.kind() != Kind::Float || input.numel() == 0 => None,
            ([_, .., steps, inputs], None) if *inputs == self.inputs => Some(*steps),
            ([_, .., nodes, steps, inputs], Some(graph))
                if (*nodes, *inputs) == (graph.nodes as i64, self.inputs) =>
            {
                Some(*steps)
            }
            _ => None,
        };
        let Some(steps) = steps else {
            let nodes = graph.map(|graph| format!("{}, ", graph.nodes)).unwrap_or_default();
            return Err(Error::user(format!(
                "layer {:?} takes Float of shape [rows, {nodes}steps, {}], and got {:?} of shape {shape:?}",
                self.name,
                self.inputs,
                input.kind()
            )));
        };
        let by_step = |tensor: &Tensor, width: i64| {
            tensor.f_reshape([-1, steps * width])?.f_tr()?.f_reshape([steps, width, -1])
        };
        shape.pop();
        shape.push(self.hidden);
        let mask = match self.dropout.as_ref().filter(|dropout| dropout.acts_on(batch)) {
            Some(dropout) => Some(by_step(
                &dropout.forward(&Tensor::f_ones(&shape, (Kind::Float, input.device()))?, batch)?,
                self.hidden,
            )?),
            None => None,
        };
        let input = by_step(input, self.inputs)?;
        let output = if weight.device().is_cuda() {
            unrolled::forward(&input, &weight, self.neighbours.as_ref(), mask)
        } else {
            cell::forward(&input, &weight, graph, mask)
        }?;
        Ok(output.f_permute([2, 0, 1])?.f_view(&shape[..])?)
    }

    /// Returns all parameters as one matrix, with a column for each input, each hidden unit and the bias.
    fn stacked(&self) -> Result<(Tensor, Option<Arc<Graph>>)> {
        Ok(match &self.parameters {
            Parameters::Plain { weights: [input, hidden], biases } => {
                (Tensor::f_cat(&[input, hidden, &biases[0].f_add(&biases[1])?.f_unsqueeze(1)?], 1)?, None)
            }
            Parameters::Graph { weights: [input, hidden], bias, message, graph } => {
                let gates = Tensor::f_cat(&[input, hidden, &bias.f_unsqueeze(0)?], 0)?;
                let unused = Tensor::f_zeros([self.inputs, self.hidden], (Kind::Float, input.device()))?;
                let message = Tensor::f_cat(&[&unused, &message[0], &message[1].f_unsqueeze(0)?], 0)?;
                (Tensor::f_cat(&[gates, message], 1)?.f_tr()?, Some(graph.clone()))
            }
        })
    }
}

fn check_sizes(vars: &Vars, inputs: i64, hidden: i64) -> Result<()> {
    if inputs.min(hidden) < 1 {
        return Err(Error::settings(format!(
            "layer {:?} has {inputs} inputs and {hidden} hidden units; choose 1 or more",
            vars.name()
        )));
    }
    Ok(())
}

impl fmt::Debug for Lstm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Lstm").field(&self.name).field(&self.inputs).field(&self.hidden).finish()
    }
}
