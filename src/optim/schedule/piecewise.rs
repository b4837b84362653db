//! A rate for each range of steps.

use super::progress::Progress;
use super::traits::Schedule;
use crate::optim::checks::check_learning_rate;
use crate::{Error, Result};

/// A rate for each range of steps, like Keras's `PiecewiseConstantDecay`. The rates are given outright, so
/// the base rate plays no part.
#[derive(Clone, Debug)]
#[doc(alias("PiecewiseConstantDecay", "MultiStepLR"))]
pub struct Piecewise {
    boundaries: Vec<u64>,
    rates: Vec<f64>,
}

impl Piecewise {
    /// Creates a schedule in which `rates[i]` holds up to and including step `boundaries[i]`, and the last
    /// rate from then on.
    pub fn new(boundaries: &[u64], rates: &[f64]) -> Result<Self> {
        if let Some(pair) = boundaries.windows(2).find(|pair| pair[0] >= pair[1]) {
            return Err(Error::settings(format!(
                "a schedule has the boundary {} after {}; boundaries are steps from the start, not lengths, so they must rise",
                pair[1], pair[0]
            )));
        }
        if rates.len() != boundaries.len() + 1 {
            return Err(Error::settings(format!(
                "a schedule has {} boundaries and {} rates; give one rate more than boundaries",
                boundaries.len(),
                rates.len()
            )));
        }
        rates.iter().copied().try_for_each(check_learning_rate)?;
        Ok(Self { boundaries: boundaries.to_vec(), rates: rates.to_vec() })
    }
}

impl Schedule for Piecewise {
    fn uses_base_rate(&self) -> bool {
        false
    }

    fn rate(&self, _: f64, progress: &Progress) -> f64 {
        self.rates[self.boundaries.partition_point(|&boundary| boundary < progress.steps)]
    }
}
