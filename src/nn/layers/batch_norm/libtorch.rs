//! Takes over libtorch's `batch_norm`, for `tch::nn`, TorchScript and exported models.

use tch::{Kind, Tensor};

use super::statistics::normalise;
use crate::Result;
use crate::device::BatchNormCall;
use crate::nn::batch_norm_mode::BatchNormMode;
use crate::nn::micro_batch::MicroBatch;

/// Returns `None` where libtorch's own kernel gives the right result, or the right error.
pub(in crate::nn) fn handle_batch_norm(call: &BatchNormCall, batch: &MicroBatch) -> Result<Option<Tensor>> {
    let BatchNormCall { input, weight, bias, running_mean, running_var, momentum, epsilon } = *call;
    let Some(&channels @ 1..) = input.size().get(1) else { return Ok(None) };
    let running = running_mean.zip(running_var);
    let chosen = batch.batch_norm_mode(running_mean).or(batch.libtorch_batch_norm_mode.get());
    if chosen == Some(BatchNormMode::Frozen) && running.is_some() {
        return Ok(Some(input.f_batch_norm(
            weight,
            bias,
            running_mean,
            running_var,
            false,
            0.0,
            epsilon,
            true,
        )?));
    }
    let is_global = chosen.is_some_and(|mode| mode != BatchNormMode::Local) && !batch.is_alone();
    match chosen {
        None if !batch.is_alone() => batch.warn(
            "libtorch's BatchNorm normalises each micro-batch by itself, so a step is not one worker's step on the \
             whole batch; give --batch-norm global, or frozen, or local to keep it so",
        ),
        Some(BatchNormMode::Local) => batch.warn_of_local_batch_norm(),
        _ => {}
    }
    // From one value in each channel, libtorch would make the running variance NaN.
    if !is_global && input.numel() != channels as usize {
        return Ok(None);
    }

    let given_or = |tensor: Option<&Tensor>, value: f64| match tensor {
        Some(tensor) => tensor.f_to_kind(Kind::Float),
        None => Tensor::f_full([channels], value, (Kind::Float, input.device())),
    };
    let tensors = [&input.f_to_kind(Kind::Float)?, &given_or(weight, 1.0)?, &given_or(bias, 0.0)?];
    let (output, statistics) = normalise(tensors, epsilon, None, is_global.then(|| batch.next_global_sum()))?;
    if let Some((mean, variance)) = running {
        statistics.update([mean, variance], momentum, true)?;
    }
    Ok(Some(output.f_to_kind(input.f_kind()?)?))
}
