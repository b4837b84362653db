//! The layers that normalise each position over its last dimension.

use tch::{Tensor, nn};

use crate::device::layer_norm;
use crate::nn::vars::{Convention, Init, Vars};
use crate::{Error, Result};

/// The equivalent of `torch.nn.LayerNorm` over the last dimension, with `weight` and `bias`.
///
/// ```
/// use epochflow::nn::LayerNorm;
/// use epochflow::prelude::*;
///
/// fn model(vars: &Vars) -> Result<impl Model + use<>> {
///     let norm = LayerNorm::new(vars / "norm", 784)?;
///     let output = Dense::new(vars / "output", 784, 10)?;
///     Ok(move |batch: &MicroBatch| {
///         let logits = output.forward(&norm.forward(&batch.floats("image", 784)?)?)?;
///         Loss::cross_entropy(&logits, &batch.classes("label", 10)?)
///     })
/// }
/// # Pipeline::read("pipelines/data").batch(4).train(model, Sgd::new(0.01)).max_steps(1).run(Cluster::workers(1))?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "LayerNormalization")]
pub struct LayerNorm {
    scale: Scale,
    bias: Option<Tensor>,
}

/// The equivalent of `torch.nn.RMSNorm` over the last dimension, with `weight`.
///
/// ```
/// use epochflow::nn::RmsNorm;
/// use epochflow::prelude::*;
///
/// fn model(vars: &Vars) -> Result<impl Model + use<>> {
///     let norm = RmsNorm::new(vars / "norm", 784)?;
///     let output = Dense::new(vars / "output", 784, 10)?;
///     Ok(move |batch: &MicroBatch| {
///         let logits = output.forward(&norm.forward(&batch.floats("image", 784)?)?)?;
///         Loss::cross_entropy(&logits, &batch.classes("label", 10)?)
///     })
/// }
/// # Pipeline::read("pipelines/data").batch(4).train(model, Sgd::new(0.01)).max_steps(1).run(Cluster::workers(1))?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "RMSNorm")]
pub struct RmsNorm(Scale);

#[derive(Debug)]
struct Scale {
    name: String,
    weight: Tensor,
    epsilon: f64,
}

impl Scale {
    fn new(vars: &Vars, width: i64, epsilon: f64) -> Result<Self> {
        let name = vars.name();
        if width < 1 {
            return Err(Error::settings(format!("layer {name:?} has a width of {width}; choose 1 or more")));
        }
        Ok(Self { name, weight: vars.parameter("weight", &[width], Init::Constant(1.0)), epsilon })
    }

    /// Returns the input in the weight's type, since the statistics of a narrow type are too coarse.
    fn checked(&self, input: &Tensor) -> Result<Tensor> {
        if input.size().last() != self.weight.size().last() || !input.f_is_floating_point()? {
            return Err(Error::user(format!(
                "layer {:?} takes floats of shape [..., {}], and got {:?} of shape {:?}",
                self.name,
                self.weight.numel(),
                input.kind(),
                input.size()
            )));
        }
        Ok(input.f_to_kind(self.weight.f_kind()?)?)
    }
}

impl LayerNorm {
    /// Creates a layer with an epsilon of 1e-5, or of 1e-3 under [Keras's convention](Convention).
    pub fn new(vars: Vars, width: i64) -> Result<Self> {
        let layer = Self::new_without_bias(vars.clone(), width)?;
        Ok(Self { bias: Some(vars.parameter("bias", &[width], Init::Constant(0.0))), ..layer })
    }

    /// Creates a layer that has only a `weight`.
    pub fn new_without_bias(vars: Vars, width: i64) -> Result<Self> {
        let epsilon = if vars.convention == Convention::Keras { 1e-3 } else { 1e-5 };
        Ok(Self { scale: Scale::new(&vars, width, epsilon)?, bias: None })
    }

    /// Sets the number that is added to the variance.
    pub fn epsilon(mut self, epsilon: f64) -> Self {
        self.scale.epsilon = epsilon;
        self
    }

    /// Normalises `[..., width]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let Scale { weight, epsilon, .. } = &self.scale;
        layer_norm(&self.scale.checked(input)?, weight, self.bias.as_ref(), *epsilon)
    }
}

impl RmsNorm {
    /// Creates a layer with PyTorch's epsilon, which is that of `f32`.
    pub fn new(vars: Vars, width: i64) -> Result<Self> {
        Scale::new(&vars, width, f32::EPSILON.into()).map(Self)
    }

    /// Sets the number that is added to the mean square.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self(Scale { epsilon, ..self.0 })
    }

    /// Normalises `[..., width]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let Scale { weight, epsilon, .. } = &self.0;
        Ok(self.0.checked(input)?.f_rms_norm(weight.size(), Some(weight), *epsilon)?)
    }
}

impl nn::Module for LayerNorm {
    fn forward(&self, input: &Tensor) -> Tensor {
        LayerNorm::forward(self, input).unwrap_or_else(|error| panic!("{error}"))
    }
}

impl nn::Module for RmsNorm {
    fn forward(&self, input: &Tensor) -> Tensor {
        RmsNorm::forward(self, input).unwrap_or_else(|error| panic!("{error}"))
    }
}
