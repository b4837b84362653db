//! Horovod's warmup and schedule callbacks.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use super::progress::Progress;
use super::traits::Schedule;
use crate::optim::checks::check_learning_rate;
use crate::{Error, Result};

/// Multipliers of the base rate over ranges of epochs, like a list of Horovod's callbacks.
///
/// Where ranges overlap, the one added last holds. After a range, its last rate stays until
/// another begins. Before the first, the rate is the base rate.
///
/// ```
/// use epochflow::optim::schedule::{Ranges, Warmup};
///
/// let resnet = Ranges::new().warmup(5, Warmup::FromBatchSize(32)).constant(30..60, 0.1).constant(60.., 0.01);
/// ```
#[derive(Clone, Debug, Default)]
#[doc(alias("LearningRateScheduleCallback", "LearningRateWarmupCallback"))]
pub struct Ranges(Vec<Range>);

/// The rate at which a warmup starts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Warmup {
    /// This rate.
    FromRate(f64),
    /// The base rate, scaled down from the global batch to one of this size. Give the batch size
    /// of one Horovod worker to get Horovod's warmup, on any number of workers.
    FromBatchSize(u64),
}

#[derive(Clone, Debug)]
struct Range {
    start: u64,
    end: u64,
    multiplier: Multiplier,
    smooth: bool,
}

#[derive(Clone, Debug)]
enum Multiplier {
    Warmup(Warmup),
    Constant(f64),
    Exponential(f64),
    Custom(Function),
}

#[derive(Clone)]
struct Function(Arc<dyn Fn(f64) -> f64 + Send + Sync>);

impl fmt::Debug for Function {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("..")
    }
}

impl Ranges {
    /// Creates a schedule with no ranges.
    pub fn new() -> Self {
        Self::default()
    }

    /// Rises in a straight line with every step, to the base rate in the last step of `epochs`.
    pub fn warmup(self, epochs: u64, from: Warmup) -> Self {
        self.with(..epochs, Multiplier::Warmup(from)).smooth()
    }

    /// Multiplies by `factor`. This is what a number meant to Horovod before version 0.23.
    pub fn constant(self, epochs: impl RangeBounds<u64>, factor: f64) -> Self {
        self.with(epochs, Multiplier::Constant(factor))
    }

    /// Multiplies by `factor` to the power of the epochs since the range began. This is what a
    /// number has meant to Horovod since version 0.23.
    #[doc(alias = "ExponentialLR")]
    pub fn exponential(self, epochs: impl RangeBounds<u64>, factor: f64) -> Self {
        self.with(epochs, Multiplier::Exponential(factor))
    }

    /// Multiplies by a function of the epoch, which is counted from the start of the phase.
    pub fn custom(
        self,
        epochs: impl RangeBounds<u64>,
        multiplier: impl Fn(f64) -> f64 + Send + Sync + 'static,
    ) -> Self {
        self.with(epochs, Multiplier::Custom(Function(Arc::new(multiplier))))
    }

    /// Makes the last range's rate change with every step, instead of once an epoch.
    #[doc(alias = "staircase")]
    pub fn smooth(mut self) -> Self {
        if let Some(last) = self.0.last_mut() {
            last.smooth = true;
        }
        self
    }

    fn with(mut self, epochs: impl RangeBounds<u64>, multiplier: Multiplier) -> Self {
        let start = match epochs.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match epochs.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        self.0.push(Range { start, end, multiplier, smooth: false });
        self
    }
}

impl Range {
    fn rate(&self, base: f64, progress: &Progress) -> f64 {
        // Past the end, this is the range's last step.
        let end = self.end as f64;
        let full_step = progress.epochs_after - progress.epochs;
        let at = match (self.smooth, progress.epochs < end) {
            (true, true) => progress.epochs,
            (true, false) => end - full_step,
            (false, _) => progress.epochs.floor().min(end - 1.0),
        };
        match &self.multiplier {
            Multiplier::Constant(factor) => base * factor,
            Multiplier::Exponential(factor) => base * factor.powf(at - self.start as f64),
            Multiplier::Custom(function) => base * function.0(at),
            Multiplier::Warmup(from) => {
                let first = match *from {
                    Warmup::FromRate(rate) => rate,
                    Warmup::FromBatchSize(rows) => base * rows as f64 / progress.batch_size as f64,
                };
                let left = 1.0 - (progress.epochs_after / end).min(1.0);
                base - (base - first) * left
            }
        }
    }
}

impl Schedule for Ranges {
    fn rate(&self, base: f64, progress: &Progress) -> f64 {
        let epoch = progress.epochs as u64;
        let begun = self.0.iter().filter(|range| range.start <= epoch && range.start < range.end);
        // Of equal keys, `max_by_key` gives the last.
        let latest = begun.max_by_key(|range| range.end.min(epoch.saturating_add(1)));
        latest.map_or(base, |range| range.rate(base, progress))
    }

    fn check(&self) -> Result<()> {
        for range in &self.0 {
            if range.start > range.end {
                let Range { start, end, .. } = range;
                return Err(Error::settings(format!(
                    "a schedule has the epochs {start}..{end}; a range must rise"
                )));
            }
            match range.multiplier {
                Multiplier::Constant(value)
                | Multiplier::Exponential(value)
                | Multiplier::Warmup(Warmup::FromRate(value)) => {
                    check_learning_rate(value)?;
                }
                Multiplier::Custom(_) | Multiplier::Warmup(_) => {}
            }
        }
        Ok(())
    }
}
