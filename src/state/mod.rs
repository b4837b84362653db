//! Plain records of a run: where it stands, what it reports and what it saves. It imports none of their producers.
//!
//! Many of them are part of a checkpoint's `index.json`, so their serialized names must not change.

mod checkpoint;
mod driver;
mod epoch;
mod evaluation;
mod ledger;
mod loss_scale;
mod position;
mod step;

pub(crate) use checkpoint::{
    Checkpoint, DataflowState, OptimizerState, Snapshot, StateDestination, StateShard, StateSlice,
    cannot_resume,
};
pub(crate) use driver::DriverState;
pub(crate) use epoch::EpochTotals;
pub use epoch::{Audit, Epoch, Usage};
pub use evaluation::Evaluation;
pub(crate) use ledger::{Account, Balances, LedgerEntry, Tally, add_tallies};
pub(crate) use loss_scale::LossScale;
pub(crate) use position::{Cursor, PhaseStart, TrainState};
pub use step::Step;
