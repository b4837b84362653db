//! The BatchNorm layer.

use tch::{Device, Kind, Tensor};

use super::statistics::{Statistics, normalise};
use crate::device::{Activation, activate, widened, without_batch_norm_handler};
use crate::nn::batch_norm_mode::BatchNormMode;
use crate::nn::micro_batch::MicroBatch;
use crate::nn::vars::{Convention, Init, Vars};
use crate::{Error, Result};

/// Normalises each channel of `[rows, channels, ...]` by its mean and variance over the batch.
///
/// Its tensors are named as in `torch.nn.BatchNorm1d`. A batch of one row gives the bias.
#[derive(Debug)]
#[doc(alias("BatchNorm1d", "BatchNorm2d", "SyncBatchNorm", "BatchNormalization"))]
pub struct BatchNorm {
    name: String,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor,
    convention: Convention,
    momentum: f64,
    epsilon: f64,
    /// The mode unless the recipe chooses one.
    mode: BatchNormMode,
    activation: Option<Activation>,
}

impl BatchNorm {
    /// Creates a layer with the momentum and epsilon of the [`Convention`] of `vars`.
    pub fn new(vars: Vars, channels: i64) -> Result<Self> {
        let name = vars.name();
        if channels < 1 {
            return Err(Error::settings(format!("layer {name:?} has {channels} channels; choose 1 or more")));
        }
        let (momentum, epsilon) = match vars.convention {
            Convention::PyTorch => (0.1, 1e-5),
            Convention::Keras => (0.01, 1e-3),
        };
        let floats = (Kind::Float, Device::Cpu);
        Ok(Self {
            name,
            weight: vars.parameter("weight", &[channels], Init::Constant(1.0)),
            bias: vars.parameter("bias", &[channels], Init::Constant(0.0)),
            running_mean: vars.buffer("running_mean", Tensor::zeros([channels], floats)),
            running_var: vars.buffer("running_var", Tensor::ones([channels], floats)),
            batches: vars.buffer("num_batches_tracked", Tensor::from(0_i64)),
            convention: vars.convention,
            momentum,
            epsilon,
            mode: BatchNormMode::Global,
            activation: None,
        })
    }

    /// Sets the weight of each batch in the running statistics, which is 1 minus Keras's momentum.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Sets the number that is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Normalises each micro-batch by itself, which saves two round trips a step.
    ///
    /// The model then depends on the number of micro-batches, so fix that number. The running
    /// statistics follow each batch's first micro-batch.
    pub fn per_micro_batch(self) -> Self {
        Self { mode: BatchNormMode::Local, ..self }
    }

    /// Ends the layer with an activation.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// Keeps the shape of `input`, and works in `f32`. Outside training it uses the running statistics.
    pub fn forward(&self, input: &Tensor, batch: &MicroBatch) -> Result<Tensor> {
        let input = &widened(input)?;
        let device = input.device();
        let shape = input.size();
        let channels = self.weight.size()[0];
        if shape.get(1) != Some(&channels) {
            return Err(Error::user(format!(
                "layer {:?} takes [rows, {channels}, ...], and got {shape:?}",
                self.name
            )));
        }
        let mode = batch.batch_norm_mode(Some(&self.running_mean)).unwrap_or(self.mode);
        if !batch.is_training() || mode == BatchNormMode::Frozen {
            let [weight, bias, mean, variance] =
                [&self.weight, &self.bias, &self.running_mean, &self.running_var].map(Some);
            return activate(
                input.f_batch_norm(weight, bias, mean, variance, false, 0.0, self.epsilon, false)?,
                self.activation,
            );
        }
        let is_global = mode == BatchNormMode::Global;
        if !is_global {
            batch.warn_of_local_batch_norm();
        }
        // With no sum to wait for, a GPU need not bring the statistics to the host.
        let (output, statistics) =
            if device.is_cuda() && (!is_global || batch.is_alone()) && input.numel() > channels as usize {
                self.forward_alone(input)?
            } else {
                normalise(
                    [input, &self.weight, &self.bias],
                    self.epsilon,
                    self.activation,
                    is_global.then(|| batch.next_global_sum()),
                )?
            };
        let unbiased = self.convention == Convention::PyTorch || shape.len() >= 4;
        statistics.update([&self.running_mean, &self.running_var], self.momentum, unbiased)?;
        if statistics.count > 0.0 {
            let _ = self.batches.shallow_clone().f_add_scalar_(1)?;
        }
        Ok(output)
    }

    /// Uses libtorch's own kernel, for when no other micro-batch takes part in the statistics.
    fn forward_alone(&self, input: &Tensor) -> Result<(Tensor, Statistics)> {
        let (mean, variance) = input.f_detach()?.f_batch_norm_update_stats::<Tensor>(None, None, 0.0)?;
        let output = without_batch_norm_handler(|| {
            input.f_batch_norm(
                Some(&self.weight),
                Some(&self.bias),
                None,
                None,
                true,
                0.0,
                self.epsilon,
                true,
            )
        })?;
        Ok((
            activate(output, self.activation)?,
            Statistics { count: (input.numel() / mean.numel()) as f64, mean, variance },
        ))
    }
}
