//! One worker's part of a step.

use std::sync::Arc;

use crate::Samples;
use crate::step::summary::{StepInfo, Votes};

pub(crate) struct StepInput {
    pub(crate) info: StepInfo,
    pub(crate) micro_batches: Vec<LocalMicroBatch>,
    /// The rank of the worker that has each of the step's micro-batches.
    pub(crate) ranks: Vec<usize>,
    /// This worker's micro-batches of the next step, if that is sure to follow unless a worker votes to pause.
    pub(crate) next: Option<Vec<Samples>>,
    /// Gives this worker's votes. It is called when the backward passes are over, so that a signal during them counts.
    pub(crate) vote: Arc<dyn Fn() -> Votes + Send + Sync>,
}

#[derive(Clone)]
pub(crate) struct LocalMicroBatch {
    /// The micro-batch's index among all of the step's.
    pub(crate) index: usize,
    /// The rows of the micro-batches before it.
    pub(crate) offset: u64,
    pub(crate) samples: Samples,
}
