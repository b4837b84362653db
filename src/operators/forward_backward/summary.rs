//! What the workers tell each other about a step, besides gradients.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::data::Suspect;
use crate::nn::{HeadLoss, Observation};
use crate::operators::Standing;
use crate::optim::schedule::Progress;

/// What is to happen after a step. Each worker's wishes travel in its summary, and all act on the
/// union, so all act alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Control {
    /// The step's batch, counted within the epoch.
    pub(crate) batch: u64,
    pub(crate) after: Standing,
    pub(crate) meets: bool,
    pub(crate) interrupted: bool,
    /// Some parameter has a gradient.
    pub(crate) has_gradient: bool,
}

impl Control {
    pub(crate) fn join(self, other: Self) -> Self {
        Self { meets: self.meets || other.meets, interrupted: self.interrupted || other.interrupted, ..self }
    }

    /// Counted over the whole run.
    pub(crate) fn step(&self) -> u64 {
        self.after.steps - 1
    }
}

/// One worker's. Lists are by the rank of the micro-batch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) phase: u64,
    pub(crate) progress: Progress,
    pub(crate) rate_factor: f64,
    pub(crate) scales_loss: bool,
    pub(crate) control: Control,

    pub(crate) rows: u64,
    pub(crate) heads: Vec<(usize, Vec<HeadLoss>)>,
    pub(crate) sample_ids: Vec<(usize, Vec<u64>)>,
    pub(crate) observations: Vec<(usize, Observation)>,
    pub(crate) suspects: Vec<Suspect>,
    /// The buffers that micro-batch 0 changed.
    pub(crate) buffers: Vec<(usize, Bytes)>,
    /// For each parameter, whether the worker has a gradient.
    pub(crate) used: Vec<bool>,
}

impl Summary {
    pub(crate) fn loss_scale(&self) -> Option<f64> {
        self.scales_loss.then(|| self.control.after.loss_scale.value())
    }

    /// The entries of one of all workers' lists, in the order of the micro-batches.
    pub(crate) fn by_rank<'a, T: 'a>(
        summaries: &[&'a Self],
        list: fn(&Self) -> &Vec<(usize, T)>,
    ) -> impl Iterator<Item = &'a T> + use<'a, T> {
        let mut ranked: Vec<_> = summaries.iter().copied().flat_map(list).collect();
        ranked.sort_by_key(|(rank, _)| *rank);
        ranked.into_iter().map(|(_, entry)| entry)
    }

    /// A copy without what only process 0 has a use for. `None` if it has nothing of the kind.
    pub(super) fn trimmed(&self) -> Option<Self> {
        let predicts = self.observations.iter().any(|(_, observation)| observation.predictions.is_some());
        (predicts || !self.sample_ids.is_empty()).then(|| {
            let mut copy = self.clone();
            copy.sample_ids.clear();
            copy.observations.iter_mut().for_each(|(_, observation)| observation.predictions = None);
            copy
        })
    }
}
