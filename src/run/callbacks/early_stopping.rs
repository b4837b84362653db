//! Stopping when training no longer helps.

use super::goal::{RECORD, Record, watches_its_goal};
use super::{Callback, Goal, Run, Setup};
use crate::Result;
use crate::optim::check_positive;

/// Keras's `EarlyStopping` with `restore_best_weights`. However the phase ends, it ends with the
/// weights of the best value.
#[derive(Clone, Debug)]
pub struct EarlyStopping {
    goal: Goal,
    patience: u64,
    restores: bool,
}

impl EarlyStopping {
    /// Stops when `patience` values in a row have not been the best.
    pub fn new(goal: Goal, patience: u64) -> Self {
        Self { goal, patience, restores: true }
    }

    /// Ends with the last weights instead.
    pub fn keep_last_weights(self) -> Self {
        Self { restores: false, ..self }
    }

    fn judge(&self, value: f64, run: &mut Run) -> Result<()> {
        let mut record: Record = run.recall(RECORD)?.unwrap_or_default();
        if self.goal.improves(&mut record, value) && self.restores {
            run.keep_weights()?;
        }
        if record.waited >= self.patience {
            run.say(format!(
                "stopping early: {} has not improved, with a patience of {}",
                self.goal, self.patience
            ));
            run.stop();
        }
        run.remember(RECORD, &record)
    }
}

impl Callback for EarlyStopping {
    watches_its_goal!("early stopping");

    fn check(&self, setup: &Setup) -> Result<()> {
        self.goal.check(setup).and(check_positive("the patience", self.patience as f64))
    }

    /// A resume may bring more patience.
    fn on_start(&mut self, run: &mut Run) -> Result<()> {
        if run.recall(RECORD)?.is_some_and(|record: Record| record.waited < self.patience) {
            run.cancel_stop();
        }
        Ok(())
    }
}
