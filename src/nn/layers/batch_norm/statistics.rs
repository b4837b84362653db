//! Normalises by the statistics of a batch, on whichever workers its rows are.
//!
//! The forward pass sums each channel's count, values and squares over the micro-batches. The
//! backward pass sums `dy` and `dy · x̂`, and then
//! `dx = (dy − mean(dy) − x̂ · mean(dy · x̂)) · weight / deviation`.

use tch::{Device, Tensor};

use crate::Result;
use crate::device::{Saved, attach_backward, batch_norm_backward, upload};
use crate::metrics::doubles;
use crate::nn::micro_batch::GlobalSum;

/// Each channel's mean and biased variance over `count` values, on the input's device.
pub(super) struct Statistics {
    pub(super) count: f64,
    pub(super) mean: Tensor,
    pub(super) variance: Tensor,
}

impl Statistics {
    /// Blends these into a layer's running mean and variance.
    pub(super) fn update(&self, [mean, variance]: [&Tensor; 2], momentum: f64, unbiased: bool) -> Result<()> {
        if self.count == 0.0 {
            return Ok(());
        }
        let correction = if unbiased { self.count / (self.count - 1.0) } else { 1.0 };
        let _ = mean.shallow_clone().f_lerp_(&self.mean, momentum)?;
        // One value says nothing about an unbiased variance.
        if correction.is_finite() {
            let _ = variance.shallow_clone().f_lerp_(&self.variance.f_mul_scalar(correction)?, momentum)?;
        }
        Ok(())
    }
}

/// Normalises an `f32` input of `[rows, channels, ...]`. Without a `global_sum`, the statistics are its own.
pub(super) fn normalise(
    [input, weight, bias]: [&Tensor; 3],
    epsilon: f64,
    global_sum: Option<GlobalSum>,
) -> Result<(Tensor, Statistics)> {
    let saved = Saved::new(input)?;
    let moments = Moments::of(saved.get()?, global_sum.as_ref())?;
    let mean = floats(moments.mean.iter().copied(), input.device())?;
    let variance = floats(moments.variance.iter().copied(), input.device())?;
    let statistics =
        Statistics { count: moments.count, mean: mean.shallow_clone(), variance: variance.shallow_clone() };
    let pass = ForwardPass {
        input: saved,
        weight: weight.f_detach()?,
        mean,
        variance,
        epsilon,
        moments,
        global_sum,
    };
    let output = pass.normalise(&bias.f_detach()?)?;
    Ok((attach_backward(output, &[input, weight, bias], move |dy| pass.backward(dy))?, statistics))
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
