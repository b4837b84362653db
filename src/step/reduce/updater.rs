//! What a step does with its gradients: skip, retry, clip and update. All workers decide alike, from the same summaries.

use std::sync::Arc;

use tch::Device;

use super::gpu::GpuReducer;
use super::host::{HostReducer, IncomingWeights};
use super::initial_state::InitialState;
use super::reducer::{Reducer, SliceState, UpdateRule};
use super::split::SplitReducer;
use super::stages::GradientStages;
use crate::cluster::{Activity, CommThread, ProcessGroup};
use crate::data::Manifest;
use crate::nn::{Gradient, Weights};
use crate::optim::{Assignment, EMA, Recipe, StageKind};
use crate::panics::catch;
use crate::plan::DataflowSpec;
use crate::state::{LossScale, StateDestination, StateSlice};
use crate::step::context::StepContext;
use crate::step::summary::{Outcome, Summary};
use crate::timeline::span;
use crate::{Error, ErrorKind, Result, WireFormat};

pub(in crate::step) enum Verdict {
    Done(Box<Outcome>),
    /// A gradient has overflowed, and nothing has changed. Running the batch again at this scale loses no row.
    Overflow(LossScale),
    /// The gradient has no [correction](Outcome::correction), and nothing has changed.
    NeedsCounts,
}

pub(crate) struct Updater {
    reducer: Box<dyn Reducer>,
    pub(crate) comm: Option<Arc<CommThread>>,
    pub(in crate::step) stages: Arc<GradientStages>,
    /// This is set if a step may end before the weights of other processes have come.
    pub(in crate::step) incoming: Option<Arc<IncomingWeights>>,
    group: Arc<ProcessGroup>,
    recipe: Recipe,
    assignment: Assignment,
    /// How often each parameter has been updated.
    counts: Vec<u64>,
    /// For each parameter, whether this worker has a gradient for it in this step.
    used: Vec<bool>,
    /// The rate of `--lr`, which replaces the main optimizer's.
    learning_rate: Option<f64>,
    weights: Weights,
    /// A process's workers share their buffers, so only the first writes them.
    sets_buffers: bool,
    manifest: Arc<Manifest>,
    activity: Arc<Activity>,
}

impl Updater {
    /// Also freezes the parameters that `recipe` says to. All workers must call it.
    pub(crate) fn new(context: &StepContext, spec: &DataflowSpec, recipe: Recipe) -> Result<Self> {
        let StepContext { worker, weights, .. } = context;
        recipe.check()?;
        worker.group.check_equal(|| {
            let norms = recipe.log_norms.map(|steps| ("--log-norms".to_owned(), steps.to_string()));
            [("the optimizer".to_owned(), recipe.describe())].into_iter().chain(norms).collect()
        })?;
        let mut assignment = recipe.assign(weights)?;
        let first_table = weights.dense_parameters().len();
        if context.wire == WireFormat::Bf16 {
            assignment.keep_residuals(first_table);
        }
        if worker.group.rank == 0 && spec.plan.settings.lr.is_some() && assignment.logged_group > 0 {
            worker.warnings.raise("--lr changes nothing, since no parameter uses the main optimizer; use Recipe::unfreeze in place of a group".to_owned());
        }
        let table = weights.parameters().iter().find(|parameter| parameter.table.is_some());
        if let Some(table) = table.filter(|_| worker.group.rank == 0 && recipe.ema.is_some()) {
            worker.warnings.raise(format!("the average leaves out sparse tables such as {:?}; Embedding::dense makes one that it covers", table.name));
        }
        let initial = InitialState::new(&worker.group, spec, weights, &assignment);
        weights.freeze(assignment.optimizers.iter().map(Option::is_none).collect());
        weights.set_batch_norm_modes(assignment.batch_norm_modes.clone());
        let comm = match context.placement.device {
            Device::Cuda(gpu) if worker.group.world_size() > 1 => {
                Some(spec.comm.clone().unwrap_or_else(|| Arc::new(CommThread::start(worker, gpu))))
            }
            _ => None,
        };
        let on_device = weights.on_device(context.placement)?;
        let on_gpu =
            on_device.map(|copy| GpuReducer::new(context, copy, &initial, comm.clone())).transpose()?;
        let mut incoming = None;
        let reducer: Box<dyn Reducer> = match on_gpu {
            Some(dense) if weights.sharded_tables().is_some() => {
                Box::new(SplitReducer { dense, tables: HostReducer::new(context, &initial)?, first_table })
            }
            Some(reducer) => Box::new(reducer),
            None => {
                let reducer = HostReducer::new(context, &initial)?;
                incoming = (worker.group.topology.processes > 1).then(|| reducer.incoming.clone());
                Box::new(reducer)
            }
        };
        Ok(Self {
            reducer,
            incoming,
            comm,
            counts: initial.counts,
            stages: Arc::new(GradientStages::new(
                assignment.stages.clone(),
                weights.clone(),
                spec.plan.key(),
            )),
            group: context.group.clone(),
            recipe,
            assignment,
            used: vec![false; weights.parameters().len()],
            learning_rate: spec.plan.settings.lr,
            weights: weights.clone(),
            sets_buffers: worker.group.local_rank() == 0,
            manifest: spec.plan.manifest.clone(),
            activity: worker.activity("the optimizer"),
        })
    }

    /// Returns a copy of this worker's optimizer state. No step may be running.
    pub(crate) fn state(&self, destination: StateDestination) -> Result<Vec<StateSlice>> {
        let named = |SliceState { parameter, offset, entries }| {
            let names = self.assignment.state(parameter).into_iter();
            StateSlice {
                parameter: self.weights.parameters()[parameter].name.clone(),
                offset,
                count: self.counts[parameter],
                entries: names.map(|(name, _)| name.to_owned()).zip(entries).collect(),
            }
        };
        Ok(self.reducer.state(destination)?.into_iter().map(named).collect())
    }

    /// Returns a copy of this worker's part of the averaged weights. No step may be running.
    pub(crate) fn averages(&self) -> Result<Vec<StateSlice>> {
        let mut slices = self.state(StateDestination::Checkpoint)?;
        slices.iter_mut().for_each(|slice| slice.entries.retain(|(name, _)| name == EMA));
        slices.retain(|slice| slice.count > 0 && !slice.entries.is_empty());
        Ok(slices)
    }

    pub(in crate::step) fn begin(&mut self, ranks: &[usize]) -> Result<()> {
        self.used.fill(false);
        self.stages.forget_scalars();
        self.reducer.begin(ranks)
    }

    pub(in crate::step) fn add(
        &mut self,
        micro_batch: usize,
        parameter: usize,
        gradient: Option<Gradient>,
    ) -> Result<()> {
        self.used[parameter] |= gradient.is_some();
        self.reducer.add(micro_batch, parameter, gradient)
    }

    pub(in crate::step) fn used(&self) -> &[bool] {
        &self.used
    }

    pub(in crate::step) fn note_backward_sum(&mut self) {
        self.reducer.note_backward_sum();
    }

    /// Ends an attempt whose backward passes are over. `first_scale` is the loss scale of the step's first attempt.
    pub(in crate::step) fn update(
        &mut self,
        summaries: &[&Summary],
        first_scale: LossScale,
    ) -> Result<Verdict> {
        let _span = span("allreduce and update");
        let step = summaries[0].info.step();
        let outcome = Outcome::before_update(summaries)
            .map_err(|error| error.within(format!("the model, step {step}")))?;
        let epoch = outcome.step.epoch;
        let mut verdict = catch(|| self.decide(outcome, summaries, first_scale))
            .map_err(|error| self.explain(error, summaries).within(format!("step {step} (epoch {epoch})")))?;
        self.reducer.finish()?;
        if let Verdict::Done(outcome) = &mut verdict
            && self.stages.is_any_due_after_sum(step)
        {
            outcome.step.scalars = self.stages.gather_scalars(&self.group, summaries)?;
        }
        Ok(verdict)
    }

    fn decide(
        &mut self,
        mut outcome: Outcome,
        summaries: &[&Summary],
        first_scale: LossScale,
    ) -> Result<Verdict> {
        let Recipe { clip_norm, skip_non_finite, .. } = self.recipe;
        let step = &mut outcome.step;
        let loss_scale = &mut outcome.after.loss_scale;
        let info = &summaries[0].info;
        let mut rates = self.recipe.rates(self.learning_rate, &info.progress)?;
        rates.iter_mut().for_each(|rate| *rate *= info.rate_factor);
        step.learning_rate = rates[self.assignment.logged_group];
        if !step.loss.is_finite() && !skip_non_finite {
            let head = step.heads.iter().find(|(_, value)| !value.is_finite()).unwrap_or(&step.heads[0]);
            return Err(Error::non_finite(format!("the loss {:?}", head.0)));
        }

        let used: Vec<_> = summaries.iter().map(|summary| &summary.used[..]).collect();
        self.reducer.end_backward(&used)?;
        let Some(correction) = outcome.correction else {
            // Taking the norm receives the gradients that are on their way.
            return self.reducer.norm().map(|_| Verdict::NeedsCounts);
        };
        let unscale = step.loss_scale.map_or(1.0, f64::recip) * correction;
        if outcome.has_gradient && self.stages.is_any_due_after_sum(step.step) {
            let call = |at| {
                self.stages.call(StageKind::Summed, at, info, unscale).filter(|_| is_used(summaries, at))
            };
            let calls: Vec<_> = (0..self.used.len()).map(call).collect();
            self.activity.during(|| self.reducer.run_stages(&calls))?;
        }
        if clip_norm.is_some() || skip_non_finite || info.scales_loss {
            let norm = self.reducer.norm()?;
            step.gradient_norm = Some(if outcome.has_gradient { norm * unscale } else { 0.0 });
        }
        let gradient_is_finite = step.gradient_norm.is_none_or(f64::is_finite);
        if info.scales_loss
            && step.loss.is_finite()
            && !gradient_is_finite
            && let Some(lower) = loss_scale.after_overflow()
        {
            return Ok(Verdict::Overflow(lower));
        }
        step.skipped = skip_non_finite && !(gradient_is_finite && step.loss.is_finite());
        if step.skipped {
            *loss_scale = first_scale;
            return Ok(Verdict::Done(Box::new(outcome)));
        }
        if info.scales_loss {
            *loss_scale = loss_scale.after_step();
        }

        let clipping =
            clip_norm.zip(step.gradient_norm).map_or(1.0, |(most, norm)| (most / (norm + 1e-6)).min(1.0));
        self.apply(summaries, &rates, outcome.has_gradient.then_some((clipping * unscale) as f32))?;
        Ok(Verdict::Done(Box::new(outcome)))
    }

    /// Changes the buffers, and each parameter that has a gradient, with its group's rate and its gradient times `scale`.
    /// With no `scale`, the step has no gradient.
    fn apply(&mut self, summaries: &[&Summary], rates: &[f64], scale: Option<f32>) -> Result<()> {
        let parameters =
            self.weights.parameters().iter().zip(&self.assignment.groups).zip(&mut self.counts).enumerate();
        let rules = parameters.map(|(at, ((parameter, &group), count))| {
            let optimizer = self.assignment.optimizers[at].as_deref()?;
            let scale = scale?;
            if !is_used(summaries, at) {
                return None;
            }
            *count += 1;
            Some(UpdateRule {
                name: &parameter.name,
                shape: &parameter.shape,
                ema: self.assignment.ema[at].map(|decay| if *count == 1 { 1.0 } else { 1.0 - decay }),
                optimizer,
                count: *count,
                learning_rate: rates[group],
                scale,
                after_update: self.stages.call(StageKind::AfterUpdate, at, &summaries[0].info, 1.0),
            })
        });
        self.activity.during(|| self.reducer.update(&rules.collect::<Vec<_>>()))?;
        if self.sets_buffers {
            for (index, value) in summaries.iter().flat_map(|summary| &summary.buffers) {
                self.weights.set_buffer(*index, value.clone());
            }
        }
        Ok(())
    }

    /// Adds the likely cause to an error.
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

/// Whether any worker has a gradient for a parameter.
fn is_used(summaries: &[&Summary], parameter: usize) -> bool {
    summaries.iter().any(|summary| summary.used[parameter])
}
