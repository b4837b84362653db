//! How far training has come, and lengths in the same units.

use serde::{Deserialize, Serialize};

/// Where training stands at the start of a step, counted from the start of its
/// [phase](crate::Trainer::then). It does not depend on the number of workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The steps before this one.
    pub steps: u64,
    /// The rows of those steps.
    pub samples: u64,
    /// The epochs before this step: `e + b/S` for batch `b` of `S` in epoch `e`. Where stages may
    /// change the number of rows, the fraction is that of the data's rows that have been used up.
    pub epochs: f64,
    /// The epochs after this step, counted in the same way.
    pub epochs_after: f64,
    /// The rows of a full batch.
    pub batch_size: u64,
}

/// An amount of training.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Length {
    /// This many steps.
    Steps(u64),
    /// This many epochs, fractions included.
    Epochs(f64),
}

impl Length {
    pub(super) fn amount(self) -> f64 {
        match self {
            Self::Steps(steps) => steps as f64,
            Self::Epochs(epochs) => epochs,
        }
    }

    /// Returns the progress before and after the step, in this length's unit.
    pub(super) fn measure(self, progress: &Progress) -> (f64, f64) {
        match self {
            Self::Steps(_) => (progress.steps as f64, progress.steps as f64 + 1.0),
            Self::Epochs(_) => (progress.epochs, progress.epochs_after),
        }
    }
}
