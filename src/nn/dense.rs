//! The fully connected layer.

use tch::{Tensor, nn};

use super::{Convention, Init, Vars};
use crate::{Error, Result};

/// `input · weightᵀ + bias`, with `weight` of shape `[outputs, inputs]` as in `torch.nn.Linear`.
#[derive(Debug)]
pub struct Dense {
    name: String,
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Dense {
    /// A layer that starts as the [`Convention`] of `vars` says.
    pub fn new(vars: Vars, inputs: i64, outputs: i64) -> Self {
        let bound = (inputs as f64).sqrt().recip();
        let (weight, bias) = match vars.convention {
            Convention::PyTorch => (Init::Uniform(bound), Init::Uniform(bound)),
            Convention::Keras => (Init::GlorotUniform, Init::Constant(0.0)),
        };
        Self::with_init(vars, inputs, outputs, weight, Some(bias))
    }

    /// A layer with chosen initial values, and no bias if that is `None`.
    pub fn with_init(vars: Vars, inputs: i64, outputs: i64, weight: Init, bias: Option<Init>) -> Self {
        Self {
            name: vars.name(),
            weight: vars.parameter("weight", &[outputs, inputs], weight),
            bias: bias.map(|bias| vars.parameter("bias", &[outputs], bias)),
        }
    }

    /// Maps `[..., inputs]` to `[..., outputs]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.f_linear(&self.weight, self.bias.as_ref()).map_err(|cause| {
            let (name, inputs, shape) = (&self.name, self.weight.size()[1], input.size());
            Error::from(cause)
                .within(format!("layer {name:?} takes {inputs} floats a row, and got {shape:?}"))
        })
    }
}

impl nn::Module for Dense {
    fn forward(&self, input: &Tensor) -> Tensor {
        Dense::forward(self, input).unwrap_or_else(|error| panic!("{error}"))
    }
}
