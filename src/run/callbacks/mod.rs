//! Code that runs between steps: early stopping, the best checkpoint, lower rates, and your own.
//!
//! A callback runs on worker 0 alone, while all workers rest. It sees values of the whole batch or
//! the whole evaluation set, and what it decides holds on all workers from the next step on.
//!
//! ```
//! use epochflow::callbacks::{Callback, Run};
//! use epochflow::reports::Step;
//! use epochflow::prelude::*;
//!
//! /// Stops after ten steps in a row with a small loss.
//! struct GoodEnough;
//!
//! impl Callback for GoodEnough {
//!     fn on_step(&mut self, step: &Step, run: &mut Run) -> Result<()> {
//!         let streak = if step.loss < 0.01 { run.recall("streak")?.unwrap_or(0) + 1 } else { 0 };
//!         if streak == 10 {
//!             run.stop();
//!         }
//!         run.remember("streak", &streak)
//!     }
//! }
//! ```

mod early_stopping;
mod goal;
mod keep_best;
mod plateau;
mod roster;
mod run;

use std::any::{Any, type_name};

pub use early_stopping::EarlyStopping;
pub use goal::Goal;
pub use keep_best::KeepBest;
pub use plateau::ReduceOnPlateau;
pub(super) use roster::Roster;
pub use run::Run;

use super::Evaluation;
use crate::Result;
use crate::operators::{Epoch, Step};

/// What a phase has, for a callback to check before training starts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// There is held-out data.
    pub evaluates: bool,
    /// There is a run directory.
    pub saves: bool,
    /// The names of the model's metrics.
    pub metrics: Vec<String>,
}

/// What to do at some points of a [phase](crate::Trainer::then). Each method does nothing by default.
///
/// After a step they come in the order in which they stand here. An error ends the run. A resume does
/// not bring back a callback's fields, but it does what the callback had the run [remember](Run::remember).
#[allow(unused_variables)]
pub trait Callback: Any + Send {
    /// In messages, and as the owner of what it remembers. The default is the name of the type.
    ///
    /// A resume with no callback of this name forgets that, and its stop and its kept weights too.
    fn name(&self) -> String {
        let path = type_name::<Self>().split('<').next().unwrap_or_default();
        path.rsplit("::").next().unwrap_or_default().to_owned()
    }

    /// Refuses settings that make no sense, before the first phase starts.
    fn check(&self, setup: &Setup) -> Result<()> {
        Ok(())
    }

    /// Before the phase's first step, and again on each resume in it.
    fn on_start(&mut self, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// After each update.
    fn on_step(&mut self, step: &Step, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// After each evaluation at the interval, and after the one at the end of the phase.
    fn on_evaluation(&mut self, evaluation: &Evaluation, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// When a whole epoch has passed its audit.
    fn on_epoch(&mut self, epoch: &Epoch, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// When a checkpoint has been taken. [`Run::last_checkpoint`] waits until it is on the disk.
    ///
    /// Of what is decided here, only a stop and the choice of the best are in that checkpoint. The
    /// rest is in the next.
    fn on_checkpoint(&mut self, run: &mut Run) -> Result<()> {
        Ok(())
    }
}
