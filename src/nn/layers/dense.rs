//! The fully connected layer.

use tch::{Kind, Tensor, nn};

use super::embedding::Embedding;
use crate::device::{Activation, Autocast, has_kernels, linear, linear_cross_entropy_sum};
use crate::nn::loss::{Loss, kept_places};
use crate::nn::vars::{Convention, Init, Vars};
use crate::{Error, Result};

/// The fully connected layer, `input · weightᵀ + bias`. Its `weight` has the shape `[outputs, inputs]` as in
/// `torch.nn.Linear`.
///
/// On the CPU in `f32` it skips the zeros that a ReLU leaves in its input and in its output's gradient.
#[derive(Debug)]
#[doc(alias = "Linear")]
pub struct Dense {
    name: String,
    weight: Tensor,
    bias: Option<Tensor>,
    activation: Option<Activation>,
}

impl Dense {
    /// Creates a layer that is initialised as the [`Convention`] of `vars` says.
    pub fn new(vars: Vars, inputs: i64, outputs: i64) -> Result<Self> {
        let bound = (inputs as f64).sqrt().recip();
        let (weight, bias) = match vars.convention {
            Convention::PyTorch => (Init::Uniform(bound), Init::Uniform(bound)),
            Convention::Keras => (Init::GlorotUniform, Init::Constant(0.0)),
        };
        Self::with_init(vars, inputs, outputs, weight, Some(bias))
    }

    /// Creates a layer with chosen initial values. It has no bias if `bias` is `None`.
    pub fn with_init(
        vars: Vars,
        inputs: i64,
        outputs: i64,
        weight: Init,
        bias: Option<Init>,
    ) -> Result<Self> {
        let name = vars.name();
        if inputs < 0 || outputs < 0 {
            return Err(Error::settings(format!(
                "layer {name:?} has {inputs} inputs and {outputs} outputs; choose 0 or more of each"
            )));
        }
        Ok(Self {
            name,
            weight: vars.parameter("weight", &[outputs, inputs], weight),
            bias: bias.map(|bias| vars.parameter("bias", &[outputs], bias)),
            activation: None,
        })
    }

    /// Creates a layer from an embedding's width to its rows, whose weight is that embedding's table. It has no bias.
    /// The embedding must be [dense](Embedding::dense).
    #[doc(alias("tie_word_embeddings", "lm_head"))]
    pub fn tied(vars: Vars, embedding: &Embedding) -> Result<Self> {
        let (original, weight) = embedding.dense_weight()?;
        vars.tie("weight", original);
        Ok(Self { name: vars.name(), weight: weight.shallow_clone(), bias: None, activation: None })
    }

    /// Ends the layer with an activation.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// Maps `[..., inputs]` to `[..., outputs]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.check(input)?;
        linear(input, &self.weight, self.bias.as_ref(), self.activation)
    }

    /// Returns [`Loss::masked_cross_entropy`] of the layer's output. On the CPU in `f32` it never holds all the logits,
    /// which for a large vocabulary are most of a language model's memory.
    #[doc(alias("linear_cross_entropy", "FusedLinearCrossEntropy"))]
    pub fn masked_cross_entropy(&self, input: &Tensor, classes: &Tensor, mask: &Tensor) -> Result<Loss> {
        if self.activation.is_some() || !has_kernels([input]) {
            return Loss::masked_cross_entropy(&self.forward(input)?, classes, mask);
        }
        self.check(input)?;
        let (rows, classes) = kept_places(input, classes, mask)?;
        let sum =
            linear_cross_entropy_sum(&rows, &self.weight, self.bias.as_ref(), &classes).map_err(|cause| {
                cause.within(format!(
                    "the cross-entropy of layer {:?}, which has {} outputs",
                    self.name,
                    self.weight.size()[0]
                ))
            })?;
        Ok(Loss::counted(&sum, classes.numel() as f64)?.named("cross_entropy"))
    }

    fn check(&self, input: &Tensor) -> Result<()> {
        let shape = input.size();
        let (_, inputs) = self.weight.size2()?;
        let is_narrow =
            Autocast::is_on(input.device()) && matches!(input.f_kind()?, Kind::Half | Kind::BFloat16);
        if shape.last() != Some(&inputs) || !(is_narrow || input.f_kind()? == Kind::Float) {
            return Err(Error::user(format!(
                "layer {:?} takes Float of shape [..., {inputs}], and got {:?} of shape {shape:?}",
                self.name,
                input.kind()
            )));
        }
        Ok(())
    }
}

impl nn::Module for Dense {
    fn forward(&self, input: &Tensor) -> Tensor {
        Dense::forward(self, input).unwrap_or_else(|error| panic!("{error}"))
    }
}
