//! Stopping when training no longer helps.

use super::goal::{Record, watches_its_goal};
use super::{Goal, Run};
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

    fn check(&self, _: &Run) -> Result<()> {
        check_positive("the patience", self.patience as f64)
    }

    fn judge(&self, value: f64, run: &mut Run) -> Result<()> {
        let key = format!("early stopping on {}", self.goal);
        let mut record: Record = run.recall(&key)?.unwrap_or_default();
        if self.goal.improves(&mut record, value) && self.restores {
            run.keep_weights()?;
        }
        if record.waited >= self.patience {
            run.say(format!(
                "stopping early: {} has not improved {} times in a row",
                self.goal, record.waited
            ));
            run.stop();
        }
        run.remember(&key, &record)
    }
}

watches_its_goal!(EarlyStopping);
