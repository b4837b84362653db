//! The bookkeeping behind the audit and the epoch's record. It knows no Timely; `operators::audit` is its dataflow.

mod findings;
mod ledger;
mod tracker;

pub(crate) use findings::Findings;
pub use ledger::Ledger;
pub(crate) use tracker::EpochTracker;
