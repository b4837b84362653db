//! The convolution over images.

use tch::Tensor;

use crate::device::{Window, conv2d};
use crate::nn::vars::{Convention, Init, Vars};
use crate::{Error, Result};

/// The equivalent of `torch.nn.Conv2d` with a square kernel, with the same names and shapes.
///
/// It takes and gives `[rows, channels, height, width]`. In memory the channels of its result are last, which is
/// faster for it and for the layers that follow; so use `reshape` on that, and not `view`.
///
/// ```
/// use epochflow::nn::{AdaptiveAvgPool2d, Conv2d, MaxPool2d, Normalize};
/// use epochflow::prelude::*;
///
/// fn model(vars: &Vars) -> Result<impl Model + use<>> {
///     let normalize = Normalize::new(vars, &[0.29], &[0.35])?;
///     let stem = Conv2d::builder(1, 16, 7).stride(2).padding(3).build(vars / "stem")?;
///     let output = Dense::new(vars / "output", 16, 10)?;
///     Ok(move |batch: &MicroBatch| {
///         let images = normalize.forward(&batch.floats("image", 784)?.view([-1, 1, 28, 28]))?;
///         let features = MaxPool2d::new(3, 2, 1).forward(&stem.forward(&images)?.relu())?;
///         let means = AdaptiveAvgPool2d::new(1).forward(&features)?.flatten(1, 3);
///         Loss::cross_entropy(&output.forward(&means)?, &batch.classes("label", 10)?)
///     })
/// }
/// # Pipeline::read("pipelines/data").batch(4).train(model, Sgd::new(0.01)).max_steps(1).run(Cluster::workers(1))?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Conv2d {
    name: String,
    weight: Tensor,
    bias: Option<Tensor>,
    settings: Conv2dBuilder,
}

/// The settings of a [`Conv2d`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Conv2dBuilder {
    inputs: i64,
    outputs: i64,
    kernel: i64,
    stride: i64,
    padding: i64,
    dilation: i64,
    groups: i64,
    has_bias: bool,
    init: Option<Init>,
}

impl Conv2d {
    /// Starts a layer from so many channels to so many, with a bias, a stride of 1 and no padding.
    pub fn builder(inputs: i64, outputs: i64, kernel: i64) -> Conv2dBuilder {
        Conv2dBuilder {
            inputs,
            outputs,
            kernel,
            stride: 1,
            padding: 0,
            dilation: 1,
            groups: 1,
            has_bias: true,
            init: None,
        }
    }

    /// Maps `[rows, inputs, height, width]` to `[rows, outputs, ...]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let Conv2dBuilder { inputs, stride, padding, dilation, groups, .. } = self.settings;
        let shape = input.size();
        if !matches!(shape[..], [_, channels, _, _] if channels == inputs) || !input.f_is_floating_point()? {
            return Err(Error::user(format!(
                "layer {:?} takes floats of shape [rows, {inputs}, height, width], and got {:?} of shape {shape:?}",
                self.name,
                input.kind()
            )));
        }
        let window = Window { stride: [stride; 2], padding: [padding; 2], dilation: [dilation; 2] };
        let output = conv2d(input, &self.weight, self.bias.as_ref(), window, groups);
        output.map_err(|cause| cause.within(format!("layer {:?}", self.name)))
    }
}

impl Conv2dBuilder {
    /// Sets the step from one place of the kernel to the next.
    pub fn stride(self, stride: i64) -> Self {
        Self { stride, ..self }
    }

    /// Sets the zeros on each side of the input.
    pub fn padding(self, padding: i64) -> Self {
        Self { padding, ..self }
    }

    /// Sets the step between the kernel's elements.
    pub fn dilation(self, dilation: i64) -> Self {
        Self { dilation, ..self }
    }

    /// Cuts the channels into so many groups, each with kernels of its own.
    pub fn groups(self, groups: i64) -> Self {
        Self { groups, ..self }
    }

    /// Leaves out the bias, as before a BatchNorm.
    pub fn without_bias(self) -> Self {
        Self { has_bias: false, ..self }
    }

    /// Sets the weight's initial values, in the place of those of the [`Convention`].
    pub fn init(self, weight: Init) -> Self {
        Self { init: Some(weight), ..self }
    }

    /// Declares the layer's parameters.
    pub fn build(self, vars: Vars) -> Result<Conv2d> {
        let Self { inputs, outputs, kernel, stride, padding, dilation, groups, .. } = self;
        let name = vars.name();
        if [inputs, outputs, kernel, stride, dilation, groups].iter().any(|&size| size < 1)
            || padding < 0
            || inputs % groups != 0
            || outputs % groups != 0
        {
            return Err(Error::settings(format!(
                "layer {name:?} is {self:?}; choose sizes from 1 up, and groups that divide both counts of channels"
            )));
        }
        let bound = ((inputs / groups * kernel * kernel) as f64).sqrt().recip();
        let (weight, bias) = match vars.convention {
            Convention::PyTorch => (Init::Uniform(bound), Init::Uniform(bound)),
            Convention::Keras => (Init::GlorotUniform, Init::Constant(0.0)),
        };
        Ok(Conv2d {
            name,
            weight: vars.parameter(
                "weight",
                &[outputs, inputs / groups, kernel, kernel],
                self.init.unwrap_or(weight),
            ),
            bias: self.has_bias.then(|| vars.parameter("bias", &[outputs], bias)),
            settings: self,
        })
    }
}
