//! The forward and backward passes of a worker's micro-batches, on its compute threads.

mod engine;
mod input;
mod prefetcher;
mod requests;
mod scheduler;
mod threads;

pub(crate) use engine::{Engine, StepOutput};
pub(crate) use input::{LocalMicroBatch, StepInput};
pub(crate) use prefetcher::Prefetcher;
