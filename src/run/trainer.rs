//! A pipeline with its model: the settings of the run, and its result.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Evaluation, Flags, Pipeline, applying, wiring};
use crate::nn::{Model, Vars, Weights};
use crate::operators::{Epoch, Flow, ForwardBackward, Gradients, Plan, Purpose, SampleStream, Settings};
use crate::optim::Recipe;
use crate::optim::schedule::Length;
use crate::{Error, Result, Source};

type WireModel = dyn for<'scope> Fn(SampleStream<'scope>, &Flow<'scope>) -> Gradients<'scope> + Send + Sync;

/// A pipeline that is ready to run. It comes from [`Pipeline::train`].
#[must_use = "a trainer does nothing until it is run"]
pub struct Trainer {
    pub(super) pipeline: Pipeline,
    pub(super) model: Box<WireModel>,
    held_out: Option<Source>,
    pub(super) recipe: Recipe,
    pub(super) checkpoints: Checkpoints,
    pub(super) out: Option<PathBuf>,
    pub(super) quiet: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Checkpoints {
    pub(super) resume: bool,
    pub(super) every_steps: Option<u64>,
    pub(super) every_minutes: Option<f64>,
    pub(super) keep: usize,
}

/// The result of a run. It is the same on every process, but for the times.
#[derive(Debug)]
#[non_exhaustive]
pub struct Report {
    /// Every epoch since the start or the resume, with one that a step limit cut short.
    pub epochs: Vec<Epoch>,
    /// Every evaluation since the start or the resume. The last is that of the trained model.
    pub evaluations: Vec<Evaluation>,
    /// The trained model.
    pub weights: Weights,
    /// The warnings that the run printed.
    pub warnings: Vec<String>,
}

impl Trainer {
    pub(super) fn new<M: Model>(
        pipeline: Pipeline,
        build: impl Fn(&Vars) -> Result<M> + Send + Sync + 'static,
        recipe: Recipe,
    ) -> Self {
        let build = Arc::new(build);
        let model: Box<WireModel> = Box::new(move |stream, flow| {
            let build = build.clone();
            stream.forward_backward(flow, move |vars| build(vars))
        });
        let checkpoints = Checkpoints { resume: false, every_steps: None, every_minutes: None, keep: 2 };
        Self { pipeline, model, held_out: None, recipe, checkpoints, out: None, quiet: false }
    }

    /// Passes over the data. The default is 1.
    pub fn epochs(mut self, epochs: u64) -> Self {
        self.pipeline.settings.epochs = epochs;
        self
    }

    /// Stops after this many steps, if the epochs have not ended before.
    pub fn max_steps(mut self, steps: u64) -> Self {
        self.pipeline.settings.max_steps = Some(steps);
        self
    }

    /// Decides the order of the samples, the initial weights and all other draws. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.pipeline.settings.seed = seed;
        self
    }

    /// Cuts each batch into this many parts, instead of one for each worker.
    ///
    /// The weights are then equal bit for bit on any number of workers. Workers beyond the count get
    /// no rows. A worker runs its parts one after another, so this is also gradient accumulation; but
    /// parts that wait for a global sum, as in `BatchNorm` or `Loss::counted`, all hold their activations.
    pub fn micro_batches(mut self, count: u64) -> Self {
        self.pipeline.settings.micro_batches = Some(count);
        self
    }

    /// The threads for each worker's kernels. The default is the host's cores divided among its
    /// workers, or 1 with [`micro_batches`](Self::micro_batches), since the count changes rounding.
    pub fn threads_per_worker(mut self, threads: usize) -> Self {
        self.pipeline.settings.threads_per_worker = Some(threads);
        self
    }

    /// Starts from a safetensors file, which only process 0 needs to have.
    ///
    /// Tensors are matched by name. A missing or misshapen one is an error, unless it matches one
    /// of the names or patterns in `new`; those start afresh. Others in the file are ignored.
    pub fn init_weights(mut self, file: impl Into<PathBuf>, new: &[&str]) -> Self {
        self.pipeline.settings.start_from(file.into(), new);
        self
    }

    /// Evaluates on `source` after every epoch, and when the run ends.
    pub fn evaluate_on(mut self, source: impl Into<Source>) -> Self {
        self.pipeline.settings.validation_split = None;
        Self { held_out: Some(source.into()), ..self }
    }

    /// Evaluates on about `fraction` of the training data instead, and trains on the rest.
    /// Which rows those are depends only on the seed and their ids.
    pub fn validation_split(mut self, fraction: f64) -> Self {
        self.pipeline.settings.validation_split = Some(fraction);
        Self { held_out: None, ..self }
    }

    /// Evaluates every so many steps or epochs, instead of after every epoch.
    pub fn evaluate_every(mut self, interval: Length) -> Self {
        let settings = &mut self.pipeline.settings;
        (settings.eval_every, settings.eval_epochs) = match interval {
            Length::Steps(steps) => (Some(steps), None),
            Length::Epochs(epochs) => (None, Some(epochs)),
        };
        self
    }

    /// The run directory, where process 0 writes the logs, the checkpoints and the model.
    ///
    /// It must not hold a run, unless that is to be [resumed](Self::resume). A checkpoint is saved
    /// at each epoch's end, at the step limit, and on SIGINT or SIGTERM.
    pub fn out(self, directory: impl Into<PathBuf>) -> Self {
        Self { out: Some(directory.into()), ..self }
    }

    /// Goes on from the run directory's newest whole checkpoint, on any number of workers. If it
    /// has none, the run starts afresh, so one program serves the first start and every restart.
    pub fn resume(mut self) -> Self {
        self.checkpoints.resume = true;
        self
    }

    /// Also saves a checkpoint after every so many steps.
    pub fn checkpoint_every(mut self, steps: u64) -> Self {
        self.checkpoints.every_steps = Some(steps);
        self
    }

    /// Also saves a checkpoint whenever the last is this old.
    pub fn checkpoint_minutes(mut self, minutes: f64) -> Self {
        self.checkpoints.every_minutes = Some(minutes);
        self
    }

    /// How many of the newest checkpoints to keep. The default is 2.
    pub fn keep_checkpoints(mut self, count: usize) -> Self {
        self.checkpoints.keep = count;
        self
    }

    /// Records in the run directory which sample was in which step.
    pub fn log_samples(mut self) -> Self {
        self.pipeline.settings.log_samples = true;
        self
    }

    /// Declares a setting of your own that shapes the model or a stage. It is recorded in
    /// `run.json`, processes that differ in it are refused, and a resume warns if it has changed.
    pub fn setting(mut self, name: &str, value: impl Display) -> Self {
        self.pipeline.settings.own.insert(name.to_owned(), value.to_string());
        self
    }

    /// Prints nothing. Otherwise process 0 shows progress and warnings on standard error.
    pub fn quiet(self) -> Self {
        Self { quiet: true, ..self }
    }

    /// Trains on a [`Cluster`](crate::Cluster), or as the command line's [`Flags`] say.
    pub fn run(mut self, flags: impl Into<Flags>) -> Result<Report> {
        let flags = flags.into();
        let settings = &mut self.pipeline.settings;
        settings.epochs = flags.epochs.unwrap_or(settings.epochs);
        settings.seed = flags.seed.unwrap_or(settings.seed);
        settings.batch_size = flags.batch_size.unwrap_or(settings.batch_size);
        settings.max_steps = flags.max_steps.or(settings.max_steps);
        settings.lr = flags.lr.or(settings.lr);
        settings.shuffle_buffer = flags.shuffle_buffer.or(settings.shuffle_buffer);
        settings.micro_batches = flags.micro_batches.or(settings.micro_batches);
        settings.threads_per_worker = flags.threads_per_worker.or(settings.threads_per_worker);
        settings.init_weights = flags.init_weights.or(settings.init_weights.take());
        settings.new_weights.extend(flags.new_weights);
        settings.log_samples |= flags.log_samples;
        let checkpoints = &mut self.checkpoints;
        checkpoints.resume |= flags.resume;
        checkpoints.every_steps = flags.checkpoint_every.or(checkpoints.every_steps);
        checkpoints.every_minutes = flags.checkpoint_minutes.or(checkpoints.every_minutes);
        checkpoints.keep = flags.keep_checkpoints.unwrap_or(checkpoints.keep);
        self.out = flags.out.or(self.out);
        if !flags.train.is_empty() {
            (self.pipeline.source, self.held_out) = (self.pipeline.source.relocated(&flags.train), None);
        }
        if !flags.eval.is_empty() {
            let files = self.pipeline.source.clone().relocated(&flags.eval);
            self = self.evaluate_on(files);
        } else if let Some(fraction) = flags.validation_split {
            self = self.validation_split(fraction);
        }
        if flags.eval_every.is_some() || flags.eval_epochs.is_some() {
            (self.pipeline.settings.eval_every, self.pipeline.settings.eval_epochs) =
                (flags.eval_every, flags.eval_epochs);
        }
        match (flags.evaluate, flags.predict) {
            (true, _) => applying::run(self, Purpose::Evaluate, &flags.cluster),
            (_, true) => applying::run(self, Purpose::Predict { keys: flags.keys }, &flags.cluster),
            _ => wiring::run(self, &flags.cluster),
        }
    }

    /// One pass in file order over the evaluation data, if there is any.
    pub(super) fn held_out(&self, purpose: Purpose) -> Result<Option<Plan>> {
        let Settings { seed, batch_size, micro_batches, threads_per_worker, validation_split, .. } =
            self.pipeline.settings;
        let mut source = match (&self.held_out, validation_split) {
            (Some(source), _) => source.clone(),
            (None, Some(_)) => self.pipeline.source.clone(),
            (None, None) => return Ok(None),
        };
        source.held_out = self.held_out.is_some();
        let keys = if let Purpose::Predict { keys } = &purpose { &keys[..] } else { &[] };
        let plan = Plan::new(source.widened(keys))?;
        if plan.rows() == 0 {
            return Err(Error::data("the evaluation data has no rows; check the path"));
        }
        let settings = Settings {
            seed,
            batch_size,
            micro_batches,
            threads_per_worker,
            validation_split,
            shuffle_buffer: Some(0),
            ..Settings::default()
        };
        Ok(Some(Plan { settings, purpose, ..plan }))
    }
}
