//! What all workers decide about a step, each from the same summaries.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::gpu::GpuReducer;
use super::host::HostReducer;
use super::state::{Held, Initial};
use super::{LossScale, Reducer, Rule};
use crate::cluster::Activity;
use crate::data::Manifest;
use crate::nn::{Gradient, Weights};
use crate::operators::checkpoint::{Keeping, StatePart};
use crate::operators::forward_backward::{Control, Summary};
use crate::operators::{Flow, Gradients};
use crate::optim::Recipe;
use crate::panics::catch;
use crate::timeline::span;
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
    /// Before clipping, if the recipe clips or skips, or the loss is scaled.
    pub gradient_norm: Option<f64>,
    /// What the loss was multiplied by for the backward pass, in [`f16`](crate::Precision::F16).
    pub loss_scale: Option<f64>,
    /// Whether the update was left out because the loss or the gradient was not finite.
    pub skipped: bool,
    /// The batch in order, on worker 0 of a plan that [logs samples](crate::operators::Plan::log_samples).
    pub sample_ids: Vec<u64>,
    pub(crate) control: Control,
}

pub(crate) enum Verdict {
    Done(Box<Step>),
    /// A gradient has overflowed, and nothing has changed. Running the batch again loses no row.
    Again(LossScale),
}

pub(crate) struct Updater {
    reducer: Box<dyn Reducer>,
    recipe: Recipe,
    /// For each parameter: its group, its updates so far, and whether this worker has a gradient for it.
    groups: Vec<usize>,
    counts: Vec<u64>,
    pub(crate) used: Vec<bool>,
    /// Replaces the main optimizer's rate.
    learning_rate: Option<f64>,
    weights: Weights,
    /// One worker does that for its process.
    sets_buffers: bool,
    manifest: Arc<Manifest>,
    activity: Arc<Activity>,
}

impl Updater {
    /// Also freezes the parameters that `recipe` says to.
    pub(super) fn new(
        flow: &Flow,
        Gradients { weights, group, placement, .. }: &Gradients,
        recipe: Recipe,
    ) -> Result<Self> {
        recipe.check()?;
        flow.agree("optimizer", || vec![("the optimizer".to_owned(), recipe.describe())]);
        let names: Vec<_> = weights.parameters().iter().map(|parameter| parameter.name.as_str()).collect();
        let groups = recipe.assign(&names)?;
        let initial = Initial::new(&flow.plan, weights, &recipe, &groups)?;
        weights.freeze((0..names.len()).map(|parameter| initial.is_frozen(parameter)).collect());
        let reducer: Box<dyn Reducer> = match weights.on_device(*placement)? {
            Some(resident) => Box::new(GpuReducer::new(flow, group, weights, resident, &initial)?),
            None => Box::new(HostReducer::new(flow, group, weights, &initial)?),
        };
        Ok(Self {
            reducer,
            counts: initial.counts,
            recipe,
            groups,
            used: vec![false; names.len()],
            learning_rate: flow.plan.settings.lr,
            weights: weights.clone(),
            sets_buffers: placement.worker.is_multiple_of(group.topology.workers),
            manifest: flow.plan.manifest.clone(),
            activity: flow.process.activities.add(placement.worker, "the optimizer"),
        })
    }

    pub(crate) fn begin(&mut self, holders: &[usize]) -> Result<()> {
        self.used.fill(false);
        self.reducer.begin(holders)
    }

    pub(crate) fn add(
        &mut self,
        micro_batch: usize,
        parameter: usize,
        gradient: Option<Gradient>,
    ) -> Result<()> {
        self.used[parameter] |= gradient.is_some();
        self.reducer.add(micro_batch, parameter, gradient)
    }

    pub(crate) fn note_backward_sum(&mut self) {
        self.reducer.note_backward_sum();
    }

    /// `first_scale` is that of the step's first attempt.
    pub(crate) fn conclude(&mut self, summaries: &[&Summary], first_scale: LossScale) -> Result<Verdict> {
        let (_span, step) = (span("allreduce and update"), report(summaries));
        check_widths(summaries).map_err(|error| error.within(format!("the model, step {}", step.step)))?;
        let place = format!("step {} (epoch {})", step.step, step.epoch);
        let verdict = catch(|| self.decide(step, summaries, first_scale));
        let verdict = verdict.map_err(|error| self.explain(error, summaries).within(place))?;
        self.reducer.finish().map(|()| verdict)
    }

    fn decide(&mut self, mut step: Step, summaries: &[&Summary], first_scale: LossScale) -> Result<Verdict> {
        let Recipe { clip_norm, skip_non_finite, .. } = self.recipe;
        let mut rates = self.recipe.rates(self.learning_rate, &summaries[0].progress)?;
        rates.iter_mut().for_each(|rate| *rate *= summaries[0].rate_factor);
        step.learning_rate = rates[0];
        if !step.loss.is_finite() && !skip_non_finite {
            let head = step.heads.iter().find(|(_, value)| !value.is_finite()).unwrap_or(&step.heads[0]);
            return Err(Error::non_finite(format!("the loss {:?}", head.0)));
        }

        let used: Vec<_> = summaries.iter().map(|summary| &summary.used[..]).collect();
        self.reducer.gather(&used)?;
        step.control.has_gradient = used.iter().any(|used| used.contains(&true));
        let unscale = step.loss_scale.map_or(1.0, f64::recip);
        if clip_norm.is_some() || skip_non_finite || step.loss_scale.is_some() {
            step.gradient_norm = Some(self.reducer.norm()? * unscale);
        }
        let (is_finite, loss_scale) =
            (step.gradient_norm.is_none_or(f64::is_finite), &mut step.control.after.loss_scale);
        if step.loss_scale.is_some()
            && step.loss.is_finite()
            && !is_finite
            && let Some(lower) = loss_scale.after_overflow()
        {
            return Ok(Verdict::Again(lower));
        }
        step.skipped = skip_non_finite && !(is_finite && step.loss.is_finite());
        if step.skipped {
            *loss_scale = first_scale;
            return Ok(Verdict::Done(Box::new(step)));
        }
        *loss_scale = if step.loss_scale.is_some() { loss_scale.after_step() } else { *loss_scale };

        let clipping =
            clip_norm.zip(step.gradient_norm).map_or(1.0, |(most, norm)| (most / (norm + 1e-6)).min(1.0));
        self.apply(summaries, &rates, (clipping * unscale) as f32)?;
        Ok(Verdict::Done(Box::new(step)))
    }

    /// Changes the buffers, and each parameter that has a gradient, with its group's rate and its gradient times `scale`.
    fn apply(&mut self, summaries: &[&Summary], rates: &[f64], scale: f32) -> Result<()> {
        let parameters = self.weights.parameters().iter().zip(&self.groups).zip(&mut self.counts).enumerate();
        let rules = parameters.map(|(at, ((parameter, &group), count))| {
            let optimizer = &**self
                .recipe
                .optimizer(group)
                .filter(|_| summaries.iter().any(|summary| summary.used[at]))?;
            *count += 1;
            Some(Rule { name: &parameter.name, optimizer, count: *count, learning_rate: rates[group], scale })
        });
        self.activity.during(|| self.reducer.update(&rules.collect::<Vec<_>>()))?;
        for (index, value) in
            summaries.iter().flat_map(|summary| &summary.buffers).filter(|_| self.sets_buffers)
        {
            self.weights.set_buffer(*index, value.clone());
        }
        Ok(())
    }

    pub(super) fn save(&self, keeping: Keeping) -> Result<Vec<StatePart>> {
        let part = |Held { parameter, offset, entries }| {
            let names = self
                .recipe
                .optimizer(self.groups[parameter])
                .into_iter()
                .flat_map(|optimizer| optimizer.state());
            StatePart {
                parameter: self.weights.parameters()[parameter].name.clone(),
                offset,
                count: self.counts[parameter],
                entries: names.map(|(name, _)| name.to_owned()).zip(entries).collect(),
            }
        };
        Ok(self.reducer.state(keeping == Keeping::OnThisWorker)?.into_iter().map(part).collect())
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
pub(crate) fn check_widths(summaries: &[&Summary]) -> Result<()> {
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
pub(crate) fn report(summaries: &[&Summary]) -> Step {
    let (mut loss, mut heads) = (0.0, Vec::<(String, f64)>::new());
    for share in Summary::by_rank(summaries, |summary| &summary.heads).flatten() {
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
        gradient_norm: None,
        loss_scale: summaries[0].loss_scale(),
        skipped: false,
        sample_ids: Summary::by_rank(summaries, |summary| &summary.sample_ids).flatten().copied().collect(),
        control: summaries.iter().map(|summary| summary.control).fold(control, Control::join),
    }
}
