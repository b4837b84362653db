//! Batch normalisation over the whole batch, on whichever workers its rows are.
//!
//! The forward pass sums each channel's count, values and squares over the micro-batches. The
//! backward pass sums `dy` and `dy · x̂`, and then
//! `dx = (dy − mean(dy) − x̂ · mean(dy · x̂)) · weight / deviation`.

use tch::{Device, Kind, Tensor};

use crate::device::{Saved, attach_backward, batch_norm_backward, upload};
use crate::metrics::doubles;
use crate::nn::hardware::widened;
use crate::nn::micro_batch::{GlobalSum, MicroBatch};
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
    /// Whether the statistics are those of the whole batch, rather than of each micro-batch.
    global: bool,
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
            global: true,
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
        Self { global: false, ..self }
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
        if !batch.is_training() {
            let [weight, bias, mean, variance] =
                [&self.weight, &self.bias, &self.running_mean, &self.running_var].map(Some);
            return Ok(input.f_batch_norm(weight, bias, mean, variance, false, 0.0, self.epsilon, false)?);
        }
        // With no sum to wait for, a GPU need not bring the statistics to the host.
        if device.is_cuda() && (!self.global || batch.is_alone()) && input.numel() > channels as usize {
            return self.forward_alone(input);
        }
        let global_sum = self.global.then(|| batch.next_global_sum());
        let saved = Saved::new(input)?;
        let moments = Moments::of(saved.get()?, global_sum.as_ref())?;

        let pass = ForwardPass {
            input: saved,
            weight: self.weight.f_detach()?,
            mean: floats(moments.mean.iter().copied(), device)?,
            variance: floats(moments.variance.iter().copied(), device)?,
            epsilon: self.epsilon,
            moments,
            global_sum,
        };
        self.update_running_statistics(&pass.mean, &pass.variance, pass.moments.count, shape.len())?;
        let output = pass.normalise(&self.bias.f_detach()?)?;
        attach_backward(output, &[input, &self.weight, &self.bias], move |dy| pass.backward(dy))
    }

    /// Uses libtorch's own kernel, for when no other micro-batch takes part in the statistics.
    fn forward_alone(&self, input: &Tensor) -> Result<Tensor> {
        let (mean, variance) = input.f_detach()?.f_batch_norm_update_stats::<Tensor>(None, None, 0.0)?;
        self.update_running_statistics(&mean, &variance, (input.numel() / mean.numel()) as f64, input.dim())?;
        Ok(input.f_batch_norm(
            Some(&self.weight),
            Some(&self.bias),
            None,
            None,
            true,
            0.0,
            self.epsilon,
            true,
        )?)
    }

    /// `variance` must be the biased variance of `count` values.
    fn update_running_statistics(
        &self,
        mean: &Tensor,
        variance: &Tensor,
        count: f64,
        dimensions: usize,
    ) -> Result<()> {
        if count == 0.0 {
            return Ok(());
        }
        let unbiased = self.convention == Convention::PyTorch || dimensions >= 4;
        let correction = if unbiased { count / (count - 1.0) } else { 1.0 };
        let blend = |running: &Tensor, new: &Tensor| running.shallow_clone().f_lerp_(new, self.momentum);
        let _ = blend(&self.running_mean, mean)?;
        // One value says nothing about an unbiased variance.
        if correction.is_finite() {
            let _ = blend(&self.running_var, &variance.f_mul_scalar(correction)?)?;
        }
        let _ = self.batches.shallow_clone().f_add_scalar_(1)?;
        Ok(())
    }
}

/// Each channel's mean and biased variance over `count` values.
struct Moments {
    count: f64,
    mean: Vec<f64>,
    variance: Vec<f64>,
}

impl Moments {
    fn of(input: &Tensor, global_sum: Option<&GlobalSum>) -> Result<Self> {
        let channels = input.size()[1] as usize;
        let count = (input.numel() / channels.max(1)) as f64;
        let mut sums = vec![0.0; 2 * channels + 1];
        if count > 0.0 {
            let (mean, variance) = input.f_batch_norm_update_stats::<Tensor>(None, None, 0.0)?;
            let both = doubles(&Tensor::f_cat(&[mean, variance], 0)?)?;
            for (channel, (mean, variance)) in both.iter().zip(&both[channels..]).enumerate() {
                sums[channel] = count * mean;
                sums[channels + channel] = count * (variance + mean * mean);
            }
            sums[2 * channels] = count;
        }
        if let Some(global_sum) = global_sum {
            sums = global_sum.forward(sums)?;
        }
        let count = sums[2 * channels];
        let mean: Vec<_> = sums[..channels].iter().map(|sum| sum / count.max(1.0)).collect();
        let variance = mean.iter().zip(&sums[channels..]);
        let variance = variance.map(|(mean, squares)| (squares / count.max(1.0) - mean * mean).abs());
        Ok(Self { count, variance: variance.collect(), mean })
    }
}

/// What one forward pass leaves for its backward pass.
struct ForwardPass {
    input: Saved,
    weight: Tensor,
    moments: Moments,
    mean: Tensor,
    variance: Tensor,
    epsilon: f64,
    global_sum: Option<GlobalSum>,
}

impl ForwardPass {
    fn normalise(&self, bias: &Tensor) -> Result<Tensor> {
        let weight = Some(&self.weight);
        let mean = Some(&self.mean);
        let variance = Some(&self.variance);
        Ok(self.input.get()?.f_batch_norm(
            weight,
            Some(bias),
            mean,
            variance,
            false,
            0.0,
            self.epsilon,
            false,
        )?)
    }

    fn backward(&self, dy: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let input = self.input.get()?;
        let channels = self.moments.mean.len();
        // With the statistics held fixed, this gives the first part of dx and the two local sums.
        let (mut dx, dweight, dbias) = if input.numel() == 0 {
            (dy.f_zeros_like()?, self.weight.f_zeros_like()?, self.weight.f_zeros_like()?)
        } else {
            batch_norm_backward(dy, [input, &self.weight, &self.mean, &self.variance], self.epsilon)?
        };
        let mut sums = doubles(&Tensor::f_cat(&[&dweight, &dbias, &self.weight], 0)?)?;
        let weight = sums.split_off(2 * channels);
        if let Some(global_sum) = &self.global_sum {
            sums = global_sum.backward(sums)?;
        }

        // The other two parts of dx are `slope · (x − mean) + shift` in each channel, which is what
        // normalising with a variance of 1 computes.
        let count = self.moments.count.max(1.0);
        let device = input.device();
        let precision = |channel: usize| (self.moments.variance[channel] + self.epsilon).recip();
        let slope = floats((0..channels).map(|c| -weight[c] * precision(c) * sums[c] / count), device)?;
        let shift = floats(
            (0..channels).map(|c| -weight[c] * precision(c).sqrt() * sums[channels + c] / count),
            device,
        )?;
        let mean = Some(&self.mean);
        let ones = self.mean.f_ones_like()?;
        let rest =
            input.f_batch_norm(Some(&slope), Some(&shift), mean, Some(&ones), false, 0.0, 0.0, false)?;
        Ok(vec![Some(dx.f_add_(&rest)?), Some(dweight), Some(dbias)])
    }
}

fn floats(values: impl Iterator<Item = f64>, device: Device) -> Result<Tensor> {
    upload(Tensor::f_from_slice(&values.map(|value| value as f32).collect::<Vec<_>>())?, device)
}
