//! Linear and cosine decay.

use std::f64::consts::PI;
use std::mem::discriminant;

use super::progress::{Length, Progress};
use super::traits::Schedule;
use crate::{Error, Result};

/// Falls from the base rate to a floor, and stays there.
#[derive(Clone, Debug)]
pub struct Decay {
    cosine: bool,
    end: Length,
    floor: f64,
    warmup: Option<Length>,
}

impl Decay {
    /// Creates a schedule that falls in a straight line, to 0 at `end`.
    #[doc(alias = "LinearLR")]
    pub fn linear(end: Length) -> Self {
        Self { cosine: false, end, floor: 0.0, warmup: None }
    }

    /// Creates a schedule that falls along half a cosine wave, to 0 at `end`.
    #[doc(alias("CosineAnnealingLR", "CosineDecay"))]
    pub fn cosine(end: Length) -> Self {
        Self { cosine: true, ..Self::linear(end) }
    }

    /// Falls to this fraction of the base rate, instead of to 0.
    #[doc(alias("eta_min", "min_lr"))]
    pub fn floor(self, fraction: f64) -> Self {
        Self { floor: fraction, ..self }
    }

    /// First rises in a straight line, to the base rate in the last step of `length`. The end
    /// stays where it was, and must be in the same unit.
    pub fn warmup(self, length: Length) -> Self {
        Self { warmup: Some(length), ..self }
    }

    fn start(&self) -> f64 {
        self.warmup.map_or(0.0, Length::amount)
    }
}

impl Schedule for Decay {
    fn rate(&self, base: f64, progress: &Progress) -> f64 {
        let (before, after) = self.end.measure(progress);
        let start = self.start();
        if before < start {
            return base * (after / start).min(1.0);
        }
        let done = ((before - start) / (self.end.amount() - start)).min(1.0);
        let left = if self.cosine { (1.0 + (PI * done).cos()) / 2.0 } else { 1.0 - done };
        base * (self.floor + (1.0 - self.floor) * left)
    }

    fn check(&self) -> Result<()> {
        let same_unit = self.warmup.is_none_or(|warmup| discriminant(&warmup) == discriminant(&self.end));
        if same_unit && (0.0..self.end.amount()).contains(&self.start()) && (0.0..=1.0).contains(&self.floor)
        {
            return Ok(());
        }
        Err(Error::settings(format!(
            "the schedule {self:?} must end after its warmup, in the same unit, at a floor from 0 to 1"
        )))
    }
}
