//! Code that runs between steps: early stopping, the best checkpoint, lower rates, and your own.
//!
//! A callback runs on worker 0 alone, while training is paused. It sees values of the whole batch or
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

mod callback;
mod early_stopping;
mod goal;
mod keep_best;
mod list;
mod plateau;
mod run;

pub use callback::{Callback, Setup};
pub use early_stopping::EarlyStopping;
pub use goal::Goal;
pub use keep_best::KeepBest;
pub(super) use list::{CallbackList, Hook};
pub use plateau::ReduceOnPlateau;
pub use run::Run;
