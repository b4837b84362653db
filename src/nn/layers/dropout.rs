//! Dropout whose masks follow the samples rather than the workers.

use tch::{Device, Kind, Tensor};

use crate::device::{upload, write_floats};
use crate::nn::micro_batch::MicroBatch;
use crate::nn::vars::Vars;
use crate::order::{GOLDEN_RATIO, MIXING, rng_state};
use crate::{Error, Result, Rng};

/// Zeroes each element with a given probability, and scales the others to keep the mean.
///
/// A row's mask depends only on the seed, the epoch, the sample's id, the layer's name and how
/// often the layer has run on the micro-batch.
#[derive(Debug)]
pub struct Dropout {
    name: String,
    probability: f64,
}

impl Dropout {
    /// Creates a layer that drops elements with `probability`, which must be at least 0 and below 1.
    pub fn new(vars: Vars, probability: f64) -> Result<Self> {
        let name = vars.name();
        if !(0.0..1.0).contains(&probability) {
            return Err(Error::settings(format!(
                "layer {name:?} has a dropout of {probability}; choose one from 0 to below 1"
            )));
        }
        Ok(Self { name, probability })
    }

    pub(super) fn acts_on(&self, batch: &MicroBatch) -> bool {
        batch.is_training() && self.probability > 0.0
    }

    /// Drops elements of `input`, whose first dimension must be the rows of `batch`. Outside training it
    /// changes nothing.
    pub fn forward(&self, input: &Tensor, batch: &MicroBatch) -> Result<Tensor> {
        let shape = input.size();
        if shape.first() != Some(&(batch.len() as i64)) {
            return Err(Error::user(format!(
                "layer {:?} got {shape:?} for {} samples; put the samples in the first dimension",
                self.name,
                batch.len()
            )));
        }
        if !self.acts_on(batch) || input.numel() == 0 {
            return Ok(input.shallow_clone());
        }
        self.drop(input, self.rngs(batch))
    }

    /// Returns each row's generator for this use of the layer.
    pub(super) fn rngs<'a>(&self, batch: &'a MicroBatch) -> impl ExactSizeIterator<Item = Rng> + use<'a> {
        batch.rngs(&format!("dropout {} {}", self.name, batch.count_use(&self.name)))
    }

    /// Drops elements of `input`. Each generator draws for an equal stretch of them, in their order.
    pub(super) fn drop(&self, input: &Tensor, rngs: impl ExactSizeIterator<Item = Rng>) -> Result<Tensor> {
        let shape = input.size();
        let threshold = (self.probability * 2_f64.powi(32)) as u32;
        let scale = (1.0 / (1.0 - self.probability)) as f32;
        let width = input.numel() / rngs.len();
        let mask = match input.device() {
            Device::Cpu => write_floats(&shape, |mask| {
                for mut rng in rngs {
                    let draw = |_| if (rng.bits() >> 32) as u32 >= threshold { scale } else { 0.0 };
                    mask.extend((0..width).map(draw));
                }
                Ok(())
            })?,
            gpu => high_bits(rngs, width, gpu)?
                .f_ge(i64::from(threshold))?
                .f_to_kind(Kind::Float)?
                .f_mul_scalar_(f64::from(scale))?
                .f_view(&shape[..])?,
        };
        Ok(input.f_mul(&mask.f_to_kind(input.f_kind()?)?)?)
    }
}

/// Returns the high halves of each generator's first `count` draws, computed on `device`.
fn high_bits(rngs: impl Iterator<Item = Rng>, count: usize, device: Device) -> Result<Tensor> {
    // libtorch's integers wrap as ours do, but its shift keeps the sign.
    let shifted = |bits: &Tensor, by: u32| {
        bits.f_bitwise_right_shift_tensor_scalar(i64::from(by))?.f_bitwise_and_((u64::MAX >> by) as i64)
    };
    let states = Tensor::f_from_slice(&rngs.map(|rng| rng_state(&rng) as i64).collect::<Vec<_>>())?;
    let steps = Tensor::f_arange_start(1, count as i64 + 1, (Kind::Int64, device))?
        .f_mul_scalar_(GOLDEN_RATIO as i64)?;
    let mut bits = upload(states, device)?.f_unsqueeze(1)?.f_add(&steps)?;
    for (shift, factor) in MIXING {
        bits = bits.f_bitwise_xor_tensor_(&shifted(&bits, shift)?)?;
        if factor != 1 {
            bits = bits.f_mul_scalar_(factor as i64)?;
        }
    }
    Ok(shifted(&bits, 32)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_draw_what_the_generators_do() {
        let rngs = || (0..5).map(|row| Rng::keyed(&[row]));
        let expected: Vec<_> =
            rngs().flat_map(|mut rng| (0..300).map(move |_| (rng.bits() >> 32) as i64)).collect();
        assert_eq!(
            Vec::<i64>::try_from(high_bits(rngs(), 300, Device::Cpu).unwrap().view([-1])).unwrap(),
            expected
        );
    }
}
