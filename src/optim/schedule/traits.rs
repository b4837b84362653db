//! The trait that a schedule implements.

use std::fmt::Debug;

use super::progress::Progress;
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
#[doc(alias("LRScheduler", "LearningRateSchedule", "LambdaLR"))]
pub trait Schedule: Debug + Send + Sync + 'static {
    /// Returns the rate at `progress`. `base` is the optimizer's own rate, or what `--lr` has made of it.
    fn rate(&self, base: f64, progress: &Progress) -> f64;

    /// Returns false if `base` plays no part, so that `--lr` is refused rather than ignored.
    fn uses_base_rate(&self) -> bool {
        true
    }

    /// Refuses settings that make no sense, before training starts.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}
