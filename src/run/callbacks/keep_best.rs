//! The checkpoint that is never pruned.

use super::goal::{RECORD, Record, watches_its_goal};
use super::{Callback, Goal, Run, Setup};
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

    fn judge(&self, value: f64, run: &mut Run) -> Result<()> {
        let mut record: Record = run.recall(RECORD)?.unwrap_or_default();
        if self.goal.improves(&mut record, value) {
            run.checkpoint_as_best()?;
        }
        run.remember(RECORD, &record)
    }
}

impl Callback for KeepBest {
    watches_its_goal!("the best checkpoint");

    fn check(&self, setup: &Setup) -> Result<()> {
        if setup.saves { self.goal.check(setup) } else { Err(super::run::needs_out()) }
    }
}
