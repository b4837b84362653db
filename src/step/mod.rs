//! One training step on one worker: the forward and backward passes, the sum of the gradients, and the update.
//!
//! It knows no Timely. An operator hands an [`Engine`] a [`StepInput`] and gets a [`StepOutput`] back, and in
//! between the workers talk through their process group.

mod compute;
mod context;
mod reduce;
mod summary;
#[cfg(test)]
mod tests;

pub(crate) use compute::{Engine, LocalMicroBatch, Prefetcher, StepInput, StepOutput};
pub(crate) use context::StepContext;
pub(crate) use reduce::Updater;
pub(crate) use summary::{Outcome, StepInfo, Summary, Votes};
