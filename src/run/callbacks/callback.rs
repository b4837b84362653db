//! The trait that a callback implements.

use std::any::{Any, TypeId, type_name};

use super::run::Run;
use crate::Result;
use crate::state::{Epoch, Evaluation, Step};

/// What a phase has, for a callback to check before training starts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// There is held-out data.
    pub evaluates: bool,
    /// There is a run directory.
    pub saves: bool,
    /// The names of the model's metrics, and of those that [`Evaluation::metric`] has with a prefix.
    pub metrics: Vec<String>,
}

/// What to do at some points of a [phase](crate::Trainer::then). Each method does nothing by default.
///
/// After a step they come in the order in which they stand here. An error ends the run. A resume
/// restores what a callback has passed to [`Run::remember`], but not the callback's own fields.
#[allow(unused_variables)]
pub trait Callback: Any + Send {
    /// Names the callback in messages, and as the owner of what it remembers. The default is the name of the type.
    ///
    /// A resume with no callback of this name forgets what it remembered, its stop and its kept weights.
    fn name(&self) -> String {
        let path = type_name::<Self>().split('<').next().unwrap_or_default();
        path.rsplit("::").next().unwrap_or_default().to_owned()
    }

    /// Refuses settings that make no sense, before the first phase starts.
    fn check(&self, setup: &Setup) -> Result<()> {
        Ok(())
    }

    /// Called before the phase's first step, and again on each resume in it.
    fn on_start(&mut self, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// Called after each update. Training pauses after every step only for a callback that implements this.
    fn on_step(&mut self, step: &Step, run: &mut Run) -> Result<()> {
        run.default_on_step = Some(TypeId::of::<Self>());
        Ok(())
    }

    /// Called after each evaluation at the interval, and after the one at the end of the phase.
    fn on_evaluation(&mut self, evaluation: &Evaluation, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// Called when a whole epoch has passed its audit.
    fn on_epoch(&mut self, epoch: &Epoch, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// Called when a checkpoint has been taken. [`Run::last_checkpoint`] waits until it is on the disk.
    ///
    /// Of what is decided here, only a stop and the choice of the best are in that checkpoint. The
    /// rest is in the next.
    fn on_checkpoint(&mut self, run: &mut Run) -> Result<()> {
        Ok(())
    }
}
