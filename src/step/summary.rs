//! What the workers tell each other about a step, besides gradients.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::data::NonFiniteInput;
use crate::nn::{HeadLoss, Observation};
use crate::optim::schedule::Progress;
use crate::state::{Step, TrainState};
use crate::{Error, Result};

/// What is known of a step before it runs. All workers go by worker 0's copy.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct StepInfo {
    pub(crate) phase: u64,
    /// The step's batch, counted within the epoch.
    pub(crate) batch: u64,
    /// The rows of the batch, over all workers.
    pub(crate) rows: u64,
    pub(crate) progress: Progress,
    /// The driver's factor on every learning rate.
    pub(crate) rate_factor: f64,
    pub(crate) scales_loss: bool,
    /// The state after the step. Only its loss scale changes while the step runs.
    pub(crate) after: TrainState,
}

/// A worker's wishes for what follows a step. All workers act on the union, so all act alike.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Votes {
    pub(crate) pause: bool,
    pub(crate) interrupted: bool,
}

/// One worker's summary of a step. The entries of its lists start with the index of their micro-batch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(super) info: StepInfo,
    pub(super) votes: Votes,
    pub(crate) heads: Vec<(usize, Vec<HeadLoss>)>,
    pub(super) sample_ids: Vec<(usize, Vec<u64>)>,
    /// The source rows of each of those samples, if they are not source rows themselves.
    pub(super) source_rows: Vec<(usize, Vec<Vec<[u64; 3]>>)>,
    pub(super) tokens: u64,
    /// What the stages on each micro-batch's gradient have logged.
    pub(super) scalars: Vec<(usize, Vec<(String, f64)>)>,
    pub(crate) observations: Vec<(usize, Observation)>,
    /// Input values that are not finite, which could explain a loss that is not.
    pub(super) suspects: Vec<NonFiniteInput>,
    /// The buffers that micro-batch 0 changed, each with its index among the buffers.
    pub(super) buffers: Vec<(usize, Bytes)>,
    /// For each parameter, whether the worker has a gradient.
    pub(super) used: Vec<bool>,
}

/// What all workers have concluded from the summaries.
pub(crate) struct Outcome {
    pub(crate) step: Step,
    pub(crate) batch: u64,
    pub(crate) after: TrainState,
    pub(crate) votes: Votes,
    pub(crate) has_gradient: bool,
    /// The factor that the gradient still lacks, since the micro-batches have deferred a division. It is `None` if
    /// only some have, or for different heads. No factor can mend that gradient.
    pub(super) correction: Option<f64>,
}

impl StepInfo {
    /// The step's number, counted from 0 over the whole run.
    pub(super) fn step(&self) -> u64 {
        self.after.steps - 1
    }

    pub(super) fn loss_scale(&self) -> Option<f64> {
        self.scales_loss.then(|| self.after.loss_scale.value())
    }
}

impl Summary {
    /// Joins one list of all workers, in the order of the micro-batches.
    pub(crate) fn in_order<'a, T: 'a>(
        summaries: &[&'a Self],
        list: fn(&Self) -> &Vec<(usize, T)>,
    ) -> impl Iterator<Item = &'a T> + use<'a, T> {
        let mut entries: Vec<_> = summaries.iter().copied().flat_map(list).collect();
        entries.sort_by_key(|(micro_batch, _)| *micro_batch);
        entries.into_iter().map(|(_, entry)| entry)
    }

    /// Returns a copy without what only process 0 needs, or `None` if there is nothing of that kind.
    pub(super) fn trimmed(&self) -> Option<Self> {
        let predicts = self.observations.iter().any(|(_, observation)| observation.predictions.is_some());
        (predicts || !self.sample_ids.is_empty()).then(|| {
            let mut copy = self.clone();
            copy.sample_ids.clear();
            copy.source_rows.clear();
            copy.observations.iter_mut().for_each(|(_, observation)| observation.predictions = None);
            copy
        })
    }
}

impl Outcome {
    /// Adds up the losses in the order of the micro-batches, whichever workers had them.
    pub(super) fn before_update(summaries: &[&Summary]) -> Result<Self> {
        check_widths(summaries)?;
        let mut loss = 0.0;
        let mut heads = Vec::<(String, f64)>::new();
        let correction = correction(summaries);
        let has_terms = correction != Some(0.0);
        for head in Summary::in_order(summaries, |summary| &summary.heads).flatten().filter(|_| has_terms) {
            let part = head.value * correction.unwrap_or(1.0);
            loss += head.weight * part;
            match heads.iter_mut().find(|(name, _)| *name == head.name) {
                Some((_, value)) => *value += part,
                None => heads.push((head.name.clone(), part)),
            }
        }
        let info = summaries[0].info;
        let step = Step {
            step: info.step(),
            epoch: info.after.cursor.epoch,
            phase: info.phase,
            position: info.after.position - info.rows,
            rows: info.rows,
            tokens: summaries.iter().map(|summary| summary.tokens).sum(),
            loss,
            heads,
            learning_rate: 0.0,
            gradient_norm: None,
            loss_scale: info.loss_scale(),
            skipped: false,
            sample_ids: Summary::in_order(summaries, |summary| &summary.sample_ids)
                .flatten()
                .copied()
                .collect(),
            source_rows: source_rows(summaries),
            scalars: mean_scalars(Summary::in_order(summaries, |summary| &summary.scalars).flatten()),
            epoch_fraction: info.progress.epochs_after - info.progress.epochs.floor(),
        };
        let votes = Votes {
            pause: summaries.iter().any(|summary| summary.votes.pause),
            interrupted: summaries.iter().any(|summary| summary.votes.interrupted),
        };
        let has_gradient = has_terms && summaries.iter().any(|summary| summary.used.contains(&true));
        Ok(Self { step, batch: info.batch, after: info.after, votes, has_gradient, correction })
    }
}

/// Returns the source rows of every sample, or nothing if all samples are source rows themselves.
fn source_rows(summaries: &[&Summary]) -> Vec<Vec<[u64; 3]>> {
    let mut all: BTreeMap<_, _> = summaries.iter().flat_map(|summary| summary.source_rows.clone()).collect();
    if !all.is_empty() {
        for (index, ids) in summaries.iter().flat_map(|summary| &summary.sample_ids) {
            all.entry(*index).or_insert_with(|| ids.iter().map(|&id| vec![[id, 0, 0]]).collect());
        }
    }
    all.into_values().flatten().collect()
}

/// Returns the mean of each name's values.
pub(super) fn mean_scalars<'a>(scalars: impl Iterator<Item = &'a (String, f64)>) -> Vec<(String, f64)> {
    let mut sums = BTreeMap::<_, (f64, f64)>::new();
    for (name, value) in scalars {
        let (sum, count) = sums.entry(name).or_default();
        *sum += value;
        *count += 1.0;
    }
    sums.into_iter().map(|(name, (sum, count))| (name.clone(), sum / count)).collect()
}

/// Returns an [`Outcome::correction`]. It is 0 if the deferred head has no terms in the whole batch.
fn correction(summaries: &[&Summary]) -> Option<f64> {
    let losses: Vec<_> = Summary::in_order(summaries, |summary| &summary.heads).collect();
    let Some(deferred) = losses.iter().copied().flatten().find(|head| head.deferred_count.is_some()) else {
        return Some(1.0);
    };
    let own_count =
        |heads: &&Vec<HeadLoss>| heads.first().filter(|head| head.name == deferred.name)?.deferred_count;
    let total: f64 = losses.iter().map(own_count).sum::<Option<_>>()?;
    Some(if total == 0.0 { 0.0 } else { deferred.batch_count / total })
}

/// Rows that were padded to different widths would make a head a mean of means.
fn check_widths(summaries: &[&Summary]) -> Result<()> {
    let mut widths = BTreeMap::new();
    for head in summaries.iter().flat_map(|summary| &summary.heads).flat_map(|(_, heads)| heads) {
        if *widths.entry(&head.name).or_insert(head.terms_per_row) != head.terms_per_row {
            return Err(Error::user(format!(
                "the head {:?} has more terms in each row of one micro-batch than of another; \
                 use Loss::counted in all, with the count of real terms",
                head.name
            )));
        }
    }
    Ok(())
}
