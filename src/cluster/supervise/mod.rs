//! Ends every thread of every process on the first error, and warns of threads that take long.

mod control;
mod diagnostics;
mod executor;
mod frame;
mod stalls;
mod supervisor;
mod tracing;

pub(super) use control::ControlLink;
pub(super) use diagnostics::Diagnostics;
pub(crate) use executor::Executor;
pub(super) use frame::Outboxes;
pub(super) use stalls::Activities;
pub(crate) use stalls::Activity;
pub(crate) use supervisor::Supervisor;
pub(super) use tracing::Tracing;
