//! Dropout whose masks follow the samples rather than the workers.

use tch::Tensor;

use crate::device::dropout;
use crate::nn::micro_batch::MicroBatch;
use crate::nn::vars::Vars;
use crate::{Error, Result, Rng};

/// Zeroes each element with a given probability, and scales the others to keep the mean.
///
/// A row's mask depends only on the seed, the epoch, the sample's id, the layer's name and how
/// often the layer has run on the micro-batch.
#[derive(Debug)]
pub struct Dropout {
    name: String,
    pub(super) probability: f64,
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
        dropout(input, self.probability, self.rngs(batch).collect())
    }

    /// Returns each row's generator for this use of the layer.
    pub(super) fn rngs<'a>(&self, batch: &'a MicroBatch) -> impl ExactSizeIterator<Item = Rng> + use<'a> {
        batch.rngs(&format!("dropout {} {}", self.name, batch.count_use(&self.name)))
    }
}
