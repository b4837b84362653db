//! Lower rates when training stalls.

use super::goal::{RECORD, Record, watches_its_goal};
use super::{Callback, Goal, Run, Setup};
use crate::Result;
use crate::optim::{check_fraction, check_learning_rate, check_positive};

/// Keras's `ReduceLROnPlateau`. It multiplies what the schedules give, so it goes with a warmup.
///
/// PyTorch counts otherwise: add 1 to its `patience` and to its `cooldown`.
#[derive(Clone, Debug)]
pub struct ReduceOnPlateau {
    goal: Goal,
    factor: f64,
    patience: u64,
    cooldown: u64,
    min_rate: f64,
}

impl ReduceOnPlateau {
    /// Multiplies the rates by `factor` whenever `patience` values in a row have not been the best.
    pub fn new(goal: Goal, factor: f64, patience: u64) -> Self {
        Self { goal, factor, patience, cooldown: 0, min_rate: 0.0 }
    }

    /// After a reduction, starts counting again this many values later.
    pub fn cooldown(self, values: u64) -> Self {
        Self { cooldown: values, ..self }
    }

    /// Takes the main optimizer's rate no lower than this: Keras's `min_lr`.
    pub fn min_rate(self, rate: f64) -> Self {
        Self { min_rate: rate, ..self }
    }

    fn judge(&self, value: f64, run: &mut Run) -> Result<()> {
        let (mut record, mut cooling): (Record, u64) = run.recall(RECORD)?.unwrap_or_default();
        self.goal.improves(&mut record, value);
        cooling = cooling.saturating_sub(1);
        if cooling > 0 {
            record.waited = 0;
        }
        // The margin keeps a rate that was rounded to just above the least from being lowered again.
        if record.waited >= self.patience && run.learning_rate() > self.min_rate * (1.0 + 1e-9) {
            run.scale_learning_rate(self.factor.max(self.min_rate / run.learning_rate()))?;
            run.say(format!("{} has stalled, so the rate falls to {:.3e}", self.goal, run.learning_rate()));
            record.waited = 0;
            cooling = self.cooldown;
        }
        run.remember(RECORD, &(record, cooling))
    }
}

impl Callback for ReduceOnPlateau {
    watches_its_goal!("the plateau rule");

    fn check(&self, setup: &Setup) -> Result<()> {
        check_positive("the factor", self.factor).and(check_fraction("the factor", self.factor))?;
        check_positive("the patience", self.patience as f64).and(check_learning_rate(self.min_rate))?;
        self.goal.check(setup)
    }
}
