//! The fully connected layer.

use tch::{Kind, Tensor, nn};

use super::embedding::Embedding;
use crate::device::{Autocast, Saved, attach_differentiable_backward, is_grad_enabled, product};
use crate::nn::vars::{Convention, Init, Vars};
use crate::{Error, Result};

/// The fully connected layer, `input · weightᵀ + bias`. Its `weight` has the shape `[outputs, inputs]` as in
/// `torch.nn.Linear`.
///
/// On the CPU in `f32`, it skips the zeros that a ReLU leaves in its input and in its output's gradient.
#[derive(Debug)]
#[doc(alias = "Linear")]
pub struct Dense {
    name: String,
    weight: Tensor,
    bias: Option<Tensor>,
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
        })
    }

    /// Creates a layer from an embedding's width to its rows, whose weight is that embedding's table. It has no bias.
    /// The embedding must be [dense](Embedding::dense).
    #[doc(alias("tie_word_embeddings", "lm_head"))]
    pub fn tied(vars: Vars, embedding: &Embedding) -> Result<Self> {
        let (original, weight) = embedding.dense_weight()?;
        vars.tie("weight", original);
        Ok(Self { name: vars.name(), weight: weight.shallow_clone(), bias: None })
    }

    /// Maps `[..., inputs]` to `[..., outputs]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let mut shape = input.size();
        let (outputs, inputs) = self.weight.size2()?;
        let autocasts = Autocast::is_on(input.device());
        let is_narrow = autocasts && matches!(input.f_kind()?, Kind::Half | Kind::BFloat16);
        if shape.last() != Some(&inputs) || !(is_narrow || input.f_kind()? == Kind::Float) {
            return Err(Error::user(format!(
                "layer {:?} takes Float of shape [..., {inputs}], and got {:?} of shape {shape:?}",
                self.name,
                input.kind()
            )));
        }
        if autocasts || self.weight.device().is_cuda() {
            return Ok(input.f_linear(&self.weight, self.bias.as_ref())?);
        }
        if shape.len() == 2 {
            return self.forward_rows(input);
        }
        shape.pop();
        let rows = self.forward_rows(&input.f_reshape([shape.iter().product(), inputs])?)?;
        shape.push(outputs);
        Ok(rows.f_view(&shape[..])?)
    }

    fn forward_rows(&self, input: &Tensor) -> Result<Tensor> {
        let saved = Saved::new(input)?;
        let weight = self.weight.f_detach()?;
        let bias = self.bias.as_ref().map(Tensor::f_detach).transpose()?;
        let output = product(saved.get()?, &weight.f_tr()?, bias.as_ref())?;

        let inputs: Vec<_> = [input, &self.weight].into_iter().chain(&self.bias).collect();
        let wanted = [0, 1, 2].map(|at| inputs.get(at).is_some_and(|input| input.requires_grad()));
        let recorded = [input, &self.weight].map(Tensor::shallow_clone);
        attach_differentiable_backward(output, &inputs, move |dy| {
            let dy = dy.f_contiguous()?;
            let d_bias = wanted[2].then(|| dy.f_sum_dim_intlist(0, false, None)).transpose()?;
            if is_grad_enabled() {
                let [input, weight] = &recorded;
                saved.get()?;
                return Ok(vec![
                    wanted[0].then(|| dy.f_mm(weight)).transpose()?,
                    wanted[1].then(|| dy.f_tr()?.f_mm(input)).transpose()?,
                    d_bias,
                ]);
            }
            Ok(vec![
                wanted[0].then(|| product(&dy, &weight, None)).transpose()?,
                wanted[1].then(|| product(&dy.f_tr()?, saved.get()?, None)).transpose()?,
                d_bias,
            ])
        })
    }
}

impl nn::Module for Dense {
    fn forward(&self, input: &Tensor) -> Tensor {
        Dense::forward(self, input).unwrap_or_else(|error| panic!("{error}"))
    }
}
