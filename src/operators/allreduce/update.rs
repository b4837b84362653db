//! What all workers decide about a step from the same slices, and one worker's part of the update.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::parcel::Parcel;
use super::shard::{Changed, Shard};
use super::slice::{Slice, addends};
use crate::cluster::catch;
use crate::data::Manifest;
use crate::nn::Weights;
use crate::operators::forward_backward::{Control, Summary};
use crate::optim::Recipe;
use crate::{Error, ErrorKind, Result};

/// One update of the model. It is the same on every worker, but for `sample_ids`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// Counted from 0 over the whole run.
    pub step: u64,
    /// Counted from 0 over the whole run.
    pub epoch: u64,
    /// Its [phase](crate::Trainer::then), counted from 0.
    pub phase: u64,
    /// The rows of this epoch's earlier steps.
    pub position: u64,
    /// The rows of the batch, over all workers.
    pub rows: u64,
    /// The weighted sum of the heads, before the update.
    pub loss: f64,
    /// Each head that had any terms, with its value before weighting.
    pub heads: Vec<(String, f64)>,
    /// The main optimizer's rate.
    pub learning_rate: f64,
    /// Before clipping, if the recipe clips or skips.
    pub gradient_norm: Option<f64>,
    /// Whether the update was left out because the loss or the gradient was not finite.
    pub skipped: bool,
    /// The batch in order, on worker 0 of a plan that [logs samples](crate::operators::Plan::log_samples).
    pub sample_ids: Vec<u64>,
    pub(crate) control: Control,
}

pub(super) struct Updater {
    pub(super) shard: Shard,
    pub(super) recipe: Recipe,
    /// Replaces the main optimizer's rate.
    pub(super) learning_rate: Option<f64>,
    pub(super) weights: Weights,
    pub(super) manifest: Arc<Manifest>,
}

impl Updater {
    /// `norm` is the whole gradient's, if the recipe needs it.
    pub(super) fn update(&mut self, slices: &[Parcel<Slice>], norm: Option<f64>) -> Result<(Step, Changed)> {
        let summaries: Vec<_> = slices.iter().map(|slice| &slice.header.summary).collect();
        let mut step = report(&summaries, norm);
        check_widths(&summaries).map_err(|error| error.within(format!("the model, step {}", step.step)))?;
        let outcome = catch(|| {
            let mut rates = self.recipe.rates(self.learning_rate, &summaries[0].progress)?;
            rates.iter_mut().for_each(|rate| *rate *= summaries[0].rate_factor);
            step.learning_rate = rates[0];
            let finite = step.loss.is_finite() && norm.is_none_or(f64::is_finite);
            step.skipped = self.recipe.skip_non_finite && !finite;
            if step.skipped {
                return Ok(Changed::new());
            }
            if !step.loss.is_finite() {
                let head = step.heads.iter().find(|(_, value)| !value.is_finite()).unwrap_or(&step.heads[0]);
                return Err(Error::non_finite(format!("the loss {:?}", head.0)));
            }
            let scale =
                self.recipe.clip_norm.zip(norm).map_or(1.0, |(most, norm)| (most / (norm + 1e-6)).min(1.0));
            let changed = self.shard.update(&addends(slices, &self.shard), &rates, scale as f32)?;
            for (index, value) in summaries.iter().flat_map(|summary| &summary.buffers) {
                self.weights.set_buffer(*index, value.clone());
            }
            Ok(changed)
        });
        let changed = outcome.map_err(|error| {
            self.explain(error, &summaries).within(format!("step {} (epoch {})", step.step, step.epoch))
        })?;
        Ok((step, changed))
    }

    fn explain(&self, error: Error, summaries: &[&Summary]) -> Error {
        // A value that is not a number is often a mask, so an infinite one is the better suspect.
        let suspects = summaries.iter().flat_map(|summary| &summary.suspects);
        match (error.kind(), suspects.min_by_key(|suspect| (suspect.value.is_nan(), suspect.row))) {
            (ErrorKind::NonFinite, Some(suspect)) => {
                let row = self.manifest.name_rows(suspect.row..suspect.row + 1);
                error.within(format!("{row} has {} in column {:?}", suspect.value, suspect.column))
            }
            (ErrorKind::User, _) => error.within("the optimizer"),
            _ => error,
        }
    }
}

/// Rows that were padded to different widths would make a head a mean of means.
pub(super) fn check_widths(summaries: &[&Summary]) -> Result<()> {
    let mut widths = BTreeMap::new();
    for share in summaries.iter().flat_map(|summary| &summary.heads).flat_map(|(_, shares)| shares) {
        if *widths.entry(&share.name).or_insert(share.terms_per_row) != share.terms_per_row {
            return Err(Error::user(format!(
                "the head {:?} has more terms in each row of one micro-batch than of another; \
                 use Loss::counted in all, with the count of real terms",
                share.name
            )));
        }
    }
    Ok(())
}

/// Adds up in the order of the micro-batches, whichever workers had them.
pub(super) fn report(summaries: &[&Summary], gradient_norm: Option<f64>) -> Step {
    let mut shares: Vec<_> = summaries.iter().flat_map(|summary| &summary.heads).collect();
    let mut ids: Vec<_> = summaries.iter().flat_map(|summary| &summary.sample_ids).collect();
    shares.sort_by_key(|(rank, _)| *rank);
    ids.sort_by_key(|(rank, _)| *rank);
    let (mut loss, mut heads) = (0.0, Vec::<(String, f64)>::new());
    for share in shares.into_iter().flat_map(|(_, shares)| shares) {
        loss += share.weight * share.value;
        match heads.iter_mut().find(|(name, _)| *name == share.name) {
            Some((_, value)) => *value += share.value,
            None => heads.push((share.name.clone(), share.value)),
        }
    }
    let Summary { phase, rows, control, .. } = *summaries[0];
    Step {
        step: control.step(),
        epoch: control.after.cursor.epoch,
        phase,
        position: control.after.position - rows,
        rows,
        loss,
        heads,
        learning_rate: 0.0,
        gradient_norm,
        skipped: false,
        sample_ids: ids.into_iter().flat_map(|(_, ids)| ids).copied().collect(),
        control: summaries.iter().map(|summary| summary.control).fold(control, Control::join),
    }
}
