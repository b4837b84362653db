//! Dropout whose masks follow the samples rather than the workers.

use tch::Tensor;

use super::{MicroBatch, Vars};
use crate::device::fill_floats;
use crate::{Error, Result};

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
    /// A layer that drops elements with `probability`, which must be at least 0 and below 1.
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

    /// The first dimension of `input` must be the rows of `batch`. Outside training it changes nothing.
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
        let purpose = format!("dropout {} {}", self.name, batch.earlier_uses(&self.name));
        let threshold = (self.probability * 2_f64.powi(32)) as u32;
        let scale = (1.0 / (1.0 - self.probability)) as f32;
        let mask = fill_floats(&shape, |mask| {
            for (row, mut rng) in mask.chunks_mut(input.numel() / batch.len()).zip(batch.rngs(&purpose)) {
                for element in row {
                    *element = if (rng.bits() >> 32) as u32 >= threshold { scale } else { 0.0 };
                }
            }
            Ok(())
        })?;
        Ok(input.f_mul(&mask.f_to_kind(input.f_kind()?)?)?)
    }
}
