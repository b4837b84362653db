//! Plain records of a run: where it stands, what it reports and what it saves. It imports none of their producers.
//!
//! Many of them are part of a checkpoint's `index.json`, so their serialized names must not change.

mod checkpoint;
mod driver;
mod epoch;
mod evaluation;
mod keyed;
mod ledger;
mod loss_scale;
mod operators;
mod position;
mod saved_values;
mod step;
mod tensor_files;
mod untrained;

pub(crate) use checkpoint::{
    Checkpoint, DataflowState, Snapshot, StateDestination, StateShard, StateSlice, cannot_resume,
};
pub(crate) use driver::DriverState;
pub use epoch::{Audit, Epoch, SourceAudit, Usage};
pub(crate) use epoch::{EpochTotals, SavedEpoch};
pub use evaluation::Evaluation;
pub use keyed::KeyedState;
pub(crate) use ledger::{Account, Balances, Finding, LedgerEntry, Tally, Unit, add_tallies};
pub(crate) use loss_scale::LossScale;
pub(crate) use operators::{Checkpointed, OperatorStates, TimeUnit};
pub(crate) use position::{Cursor, PhaseStart, SectionHash, TrainState};
pub(crate) use saved_values::SavedValues;
pub use step::Step;
pub(crate) use tensor_files::TensorFiles;
