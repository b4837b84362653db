//! Normalises by the statistics of a batch, on whichever workers its rows are.
//!
//! The forward pass sums each channel's count, values and squares over the micro-batches. The
//! backward pass sums `dy` and `dy · x̂`, and then
//! `dx = (dy − mean(dy) − x̂ · mean(dy · x̂)) · weight / deviation`.

use tch::{Device, Tensor};

use crate::Result;
use crate::device::{
    Activation, ChannelsLast, Saved, activate, attach_backward, batch_norm_backward, upload,
};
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
    activation: Option<Activation>,
    global_sum: Option<GlobalSum>,
) -> Result<(Tensor, Statistics)> {
    let saved = Saved::new(input)?;
    let kernel = ChannelsLast::new(input)?;
    let moments = Moments::of(saved.get()?, kernel.as_ref(), global_sum.as_ref())?;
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
    let inputs = [input, weight, bias];
    let Some(kernel) = kernel else {
        let output =
            attach_backward(pass.normalise(&bias.f_detach()?)?, &inputs, move |dy| pass.backward(dy))?;
        return Ok((activate(output, activation)?, statistics));
    };
    let has_relu = activation == Some(Activation::Relu);
    let affine = pass.affine(bias)?;
    let output = kernel.normalise(affine.each_ref().map(Vec::as_slice), has_relu)?;
    let output = attach_backward(output, &inputs, move |dy| {
        pass.backward_with_kernel(&kernel, &affine, has_relu, dy)
    })?;
    Ok((activate(output, activation.filter(|_| !has_relu))?, statistics))
}

/// Each channel's mean and biased variance over `count` values.
struct Moments {
    count: f64,
    mean: Vec<f64>,
    variance: Vec<f64>,
}

impl Moments {
    fn of(input: &Tensor, kernel: Option<&ChannelsLast>, global_sum: Option<&GlobalSum>) -> Result<Self> {
        let channels = input.size()[1] as usize;
        let count = (input.numel() / channels.max(1)) as f64;
        let mut sums = vec![0.0; 2 * channels + 1];
        if count > 0.0 {
            let by_libtorch = || {
                let (mean, variance) = input.f_batch_norm_update_stats::<Tensor>(None, None, 0.0)?;
                doubles(&Tensor::f_cat(&[mean, variance], 0)?)
            };
            let both = kernel.map_or_else(by_libtorch, |kernel| Ok(kernel.moments()))?;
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
        // Normalising with a variance of 1 computes `slope · (x − mean) + shift`.
        let [slope, shift] =
            self.corrections(sums, &weight)?.map(|values| floats(values.into_iter(), input.device()));
        let (slope, shift) = (slope?, shift?);
        let mean = Some(&self.mean);
        let ones = self.mean.f_ones_like()?;
        let rest =
            input.f_batch_norm(Some(&slope), Some(&shift), mean, Some(&ones), false, 0.0, 0.0, false)?;
        Ok(vec![Some(dx.f_add_(&rest)?), Some(dweight), Some(dbias)])
    }

    /// Returns one over a channel's deviation.
    fn invstd(&self, channel: usize) -> f64 {
        (self.moments.variance[channel] + self.epsilon).sqrt().recip()
    }

    /// The last two parts of `dx` are `slope · (x − mean) + shift` in each channel. This returns those two, from the
    /// micro-batch's sums of `dy · x̂` and of `dy`.
    fn corrections(&self, mut sums: Vec<f64>, weight: &[f64]) -> Result<[Vec<f64>; 2]> {
        if let Some(global_sum) = &self.global_sum {
            sums = global_sum.backward(sums)?;
        }
        let channels = weight.len();
        let factor = |c: usize| -weight[c] * self.invstd(c) / self.moments.count.max(1.0);
        Ok([
            (0..channels).map(|c| factor(c) * self.invstd(c) * sums[c]).collect(),
            (0..channels).map(|c| factor(c) * sums[channels + c]).collect(),
        ])
    }

    /// Returns each channel's mean, scale and shift, for the kernel.
    fn affine(&self, bias: &Tensor) -> Result<[Vec<f32>; 3]> {
        let scale = doubles(&self.weight)?
            .into_iter()
            .enumerate()
            .map(|(c, weight)| weight * self.invstd(c))
            .collect();
        Ok([self.moments.mean.clone(), scale, doubles(&bias.f_detach()?)?].map(narrowed))
    }

    fn backward_with_kernel(
        &self,
        kernel: &ChannelsLast,
        affine: &[Vec<f32>; 3],
        has_relu: bool,
        dy: &Tensor,
    ) -> Result<Vec<Option<Tensor>>> {
        self.input.get()?;
        let weight = doubles(&self.weight)?;
        let mut own = Vec::new();
        let dx = kernel.backward(dy, affine.each_ref().map(Vec::as_slice), has_relu, |mut sums| {
            sums[..weight.len()].iter_mut().enumerate().for_each(|(c, sum)| *sum *= self.invstd(c));
            own = narrowed(sums.clone());
            Ok(self.corrections(sums, &weight)?.map(narrowed))
        })?;
        let (dweight, dbias) = own.split_at(weight.len());
        Ok(vec![Some(dx), Some(Tensor::f_from_slice(dweight)?), Some(Tensor::f_from_slice(dbias)?)])
    }
}

fn narrowed(values: Vec<f64>) -> Vec<f32> {
    values.into_iter().map(|value| value as f32).collect()
}

fn floats(values: impl Iterator<Item = f64>, device: Device) -> Result<Tensor> {
    upload(Tensor::f_from_slice(&values.map(|value| value as f32).collect::<Vec<_>>())?, device)
}
