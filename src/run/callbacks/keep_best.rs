//! The checkpoint that is never pruned.

use super::goal::{Record, watches_its_goal};
use super::{Goal, Run};
use crate::Result;

/// Takes a checkpoint at each best value so far, and keeps the last of those as `checkpoints/best`.
#[derive(Clone, Debug)]
pub struct KeepBest {
    goal: Goal,
}

impl KeepBest {
    /// It needs a [run directory](crate::Trainer::out).
    pub fn new(goal: Goal) -> Self {
        Self { goal }
    }

    fn check(&self, run: &Run) -> Result<()> {
        run.check_saves()
    }

    fn judge(&self, value: f64, run: &mut Run) -> Result<()> {
        let key = format!("the best checkpoint by {}", self.goal);
        let mut record: Record = run.recall(&key)?.unwrap_or_default();
        if self.goal.improves(&mut record, value) {
            run.checkpoint_as_best()?;
        }
        run.remember(&key, &record)
    }
}

watches_its_goal!(KeepBest);
