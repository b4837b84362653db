//! Learning rates as pure functions of progress, so that they agree on all workers and across a resume.

mod decay;
mod piecewise;
mod ranges;

use std::fmt::Debug;

pub use decay::Decay;
pub use piecewise::Piecewise;
pub use ranges::{Ranges, Warmup};
use serde::{Deserialize, Serialize};

use crate::Result;

/// Gives each step's learning rate. Its `Debug` form is recorded and compared between processes.
///
/// ```
/// use epochflow::optim::schedule::{Progress, Schedule};
///
/// #[derive(Debug)]
/// struct InverseRoot;
///
/// impl Schedule for InverseRoot {
///     fn rate(&self, base: f64, progress: &Progress) -> f64 {
///         base / (1.0 + progress.steps as f64).sqrt()
///     }
/// }
///
/// let mut progress = Progress::default();
/// progress.steps = 3;
/// assert_eq!(InverseRoot.rate(0.1, &progress), 0.05);
/// ```
pub trait Schedule: Debug + Send + Sync + 'static {
    /// The rate at `progress`. `base` is the optimizer's own rate, or what `--lr` has made of it.
    fn rate(&self, base: f64, progress: &Progress) -> f64;

    /// False if `base` plays no part, so that `--lr` is refused rather than ignored.
    fn uses_base_rate(&self) -> bool {
        true
    }

    /// Refuses settings that make no sense, before training starts.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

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
    /// The same after this step.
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
    fn amount(self) -> f64 {
        match self {
            Self::Steps(steps) => steps as f64,
            Self::Epochs(epochs) => epochs,
        }
    }

    /// The progress before and after its step, in the same unit.
    fn measure(self, progress: &Progress) -> (f64, f64) {
        match self {
            Self::Steps(_) => (progress.steps as f64, progress.steps as f64 + 1.0),
            Self::Epochs(_) => (progress.epochs, progress.epochs_after),
        }
    }
}

/// The base rate, always.
#[derive(Clone, Copy, Debug)]
pub struct Constant;

impl Schedule for Constant {
    fn rate(&self, base: f64, _: &Progress) -> f64 {
        base
    }
}
