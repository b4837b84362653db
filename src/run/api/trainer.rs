//! A pipeline with its model, and the settings of the run.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::RecordBatch;

use super::phase::{Intervals, Phase};
use super::pipeline::Pipeline;
use super::wiring::Wiring;
use crate::nn::{Model, Vars};
use crate::operators::{Flow, Gradients};
use crate::optim::Recipe;
use crate::optim::schedule::Length;
use crate::plan::{Plan, Settings};
use crate::run::callbacks::{Callback, CallbackList};
use crate::run::output::Reshape;
use crate::{DeviceKind, Error, Precision, Result, Samples, Source, WireFormat};

/// A pipeline that is ready to run. It comes from [`Pipeline::train`] or [`Plan::train`].
///
/// Most settings have a [flag](crate::Flags) of the same name, which overrides them.
///
/// ```
/// # use epochflow::prelude::*;
/// # fn model(vars: &Vars) -> Result<impl Model + use<>> {
/// #     let guess = vars.parameter("guess", &[1], Init::Constant(0.0));
/// #     Ok(move |batch: &MicroBatch| Loss::per_row(&(batch.floats("label", 1)? - &guess).square()))
/// # }
/// # let directory = tempfile::tempdir()?;
/// let trainer = || {
///     let data = Pipeline::read("pipelines/data/*.parquet").batch(500);
///     data.train(model, Sgd::new(0.1)).epochs(2).out(directory.path()).resume()
/// };
/// trainer().max_steps(5).run(Cluster::workers(3))?;
/// let report = trainer().run(Cluster::workers(2))?;
/// assert_eq!((report.steps, report.epochs[0].rows), (24, 6000));
/// # Ok::<(), Error>(())
/// ```
#[must_use = "a trainer does nothing until it is run"]
pub struct Trainer {
    /// There is always a phase. The settings of the whole run are in the last.
    pub(in crate::run) phases: Vec<Phase>,
    /// Each phase's callbacks, until worker 0 takes them.
    pub(in crate::run) callbacks: Mutex<Vec<CallbackList>>,
    pub(in crate::run) wiring: Wiring,
    pub(in crate::run) checkpoints: CheckpointSettings,
    pub(in crate::run) out: Option<PathBuf>,
    pub(in crate::run) checkpoint_store: Option<String>,
    pub(in crate::run) refit: Vec<String>,
    pub(in crate::run) quiet: bool,
    pub(in crate::run) reshape: Option<Reshape>,
}

#[derive(Clone, Copy)]
pub(in crate::run) struct CheckpointSettings {
    pub(in crate::run) resume: bool,
    pub(in crate::run) every_steps: Option<u64>,
    pub(in crate::run) every_minutes: Option<f64>,
    pub(in crate::run) keep: Option<usize>,
}

impl Pipeline {
    /// Trains the model that `build` makes with an optimizer, or with a whole [`Recipe`].
    ///
    /// `build` is called several times, and must declare the same parameters each time.
    pub fn train<M: Model>(
        self,
        build: impl Fn(&Vars) -> Result<M> + Send + Sync + 'static,
        recipe: impl Into<Recipe>,
    ) -> Trainer {
        Trainer::new(self, Wiring::of_model(build), recipe.into())
    }
}

impl Plan {
    /// Trains a dataflow that you wire by hand, with all that a [`Trainer`] does: flags, logs, checkpoints, resumes,
    /// evaluation and callbacks. It opens the plan's source again, as those flags and a resume need.
    ///
    /// `wire` connects the operators from [`partition`](Flow::partition) to `forward_backward`. It is called on each
    /// worker, for training and for every evaluation. The trainer adds `allreduce`, or the scoring.
    ///
    /// ```
    /// use epochflow::operators::*;
    /// use epochflow::prelude::*;
    /// # fn model(vars: &Vars) -> Result<impl Model + use<>> {
    /// #     let guess = vars.parameter("guess", &[1], Init::Constant(0.0));
    /// #     Ok(move |batch: &MicroBatch| Loss::per_row(&(batch.floats("label", 1)? - &guess).square()))
    /// # }
    ///
    /// fn wire<'scope>(flow: &Flow<'scope>) -> Gradients<'scope> {
    ///     flow.partition().shuffle_buffer(flow).batch(flow).forward_backward(flow, model)
    /// }
    ///
    /// let plan = Plan::new("pipelines/data/*.parquet")?.batch_size(500);
    /// let report = plan.train(wire, Sgd::new(0.1)).validation_split(0.1).run(Cluster::workers(2))?;
    /// assert_eq!(report.epochs[0].rows + report.evaluations[0].rows, 6000);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn train(
        self,
        wire: impl for<'scope> Fn(&Flow<'scope>) -> Gradients<'scope> + Send + Sync + 'static,
        recipe: impl Into<Recipe>,
    ) -> Trainer {
        let mut pipeline = Pipeline::read(self.manifest.source.clone());
        pipeline.settings = self.settings;
        Trainer::new(pipeline, Wiring::ByHand(Box::new(wire)), recipe.into())
    }
}

impl Trainer {
    fn new(pipeline: Pipeline, wiring: Wiring, recipe: Recipe) -> Self {
        let checkpoints =
            CheckpointSettings { resume: false, every_steps: None, every_minutes: None, keep: None };
        Self {
            phases: vec![Phase::new(pipeline, recipe)],
            callbacks: Mutex::new(vec![CallbackList::default()]),
            wiring,
            checkpoints,
            out: None,
            checkpoint_store: None,
            refit: Vec::new(),
            quiet: false,
            reshape: None,
        }
    }

    /// Sets the number of passes over the data. The default is 1.
    pub fn epochs(mut self, epochs: u64) -> Self {
        self.settings_mut().epochs = epochs;
        self.settings_mut().steps = None;
        self
    }

    /// Trains for this many steps instead, over as many epochs as that takes.
    pub fn steps(mut self, steps: u64) -> Self {
        self.settings_mut().steps = Some(steps);
        self
    }

    /// Adds a phase, which trains the same model on other data with a fresh optimizer.
    ///
    /// The calls that follow set the new phase's length, evaluation and callbacks. All other
    /// settings hold for the whole run, wherever they stand. Schedules count from the start of
    /// their phase, and the logs' steps and epochs from that of the run.
    ///
    /// ```
    /// # use epochflow::prelude::*;
    /// # fn model(_: &Vars) -> Result<fn(&MicroBatch) -> Result<Loss>> { unimplemented!() }
    /// let trainer = Pipeline::read("simulated").train(model, Adam::new(5e-3)).steps(200)
    ///     .then(Pipeline::read("observed"), Adam::new(1e-2)).epochs(50).validation_split(0.1);
    /// ```
    pub fn then(mut self, mut pipeline: Pipeline, recipe: impl Into<Recipe>) -> Self {
        pipeline.settings = pipeline.settings.with_run_settings(self.settings());
        self.phases.push(Phase::new(pipeline, recipe.into()));
        self.callbacks.get_mut().unwrap_or_else(PoisonError::into_inner).push(CallbackList::default());
        self
    }

    /// Adds a [callback](crate::callbacks). They are called in the order in which they were added.
    pub fn callback(mut self, callback: impl Callback) -> Self {
        self.last_callbacks().add(callback);
        self
    }

    /// Stops once the run has taken this many steps in all, if it has not ended before.
    pub fn max_steps(mut self, steps: u64) -> Self {
        self.settings_mut().max_steps = Some(steps);
        self
    }

    /// Decides the order of the samples, the initial weights and all other draws. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings_mut().seed = seed;
        self
    }

    /// Cuts each batch into this many parts, instead of one for each worker.
    ///
    /// On the CPU the weights are then equal bit for bit on any number of workers. Workers beyond the count
    /// get no rows. A worker runs its parts one after another, so this is also gradient accumulation; but
    /// parts that wait for a global sum, as in `BatchNorm`, all hold their activations.
    #[doc(alias = "gradient_accumulation")]
    pub fn micro_batches(mut self, count: u64) -> Self {
        self.settings_mut().micro_batches = Some(count);
        self
    }

    /// Sets the threads for each worker's kernels. The default is the host's cores divided among its
    /// workers, or 1 with [`micro_batches`](Self::micro_batches), since the count changes rounding.
    pub fn threads_per_worker(mut self, threads: usize) -> Self {
        self.settings_mut().threads_per_worker = Some(threads);
        self
    }

    /// Chooses what the workers compute on. The default is the CPU, and a GPU that is not there is an error.
    pub fn device(mut self, device: DeviceKind) -> Self {
        self.settings_mut().device = device;
        self
    }

    /// Chooses the type of the numbers in the model's products and convolutions, in evaluations too. The default is `f32`.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.settings_mut().precision = precision;
        self
    }

    /// Chooses the type in which gradients and updates travel between processes, as `--wire` does. The default is
    /// `f32`, or in a resume that of the checkpoint.
    #[doc(alias("wire", "compression"))]
    pub fn wire_format(mut self, format: WireFormat) -> Self {
        self.settings_mut().wire = Some(format);
        self
    }

    /// Has each process hold only its own rows of every [`Embedding`](crate::nn::Embedding) table, and fetch the others
    /// as a step needs them. The result is the same, and is in the [run directory](Self::out).
    ///
    /// The tables stay on the host, even with GPUs. Training waits while a checkpoint is written.
    #[doc(alias("model_parallel", "parameter_server", "torchrec"))]
    pub fn shard_tables(mut self) -> Self {
        self.settings_mut().shard_tables = true;
        self
    }

    /// Starts from a safetensors file, an index of shards, or a folder with either. Only process 0 needs to have it.
    ///
    /// Tensors are matched by name. A missing or misshapen one is an error, unless it is among the
    /// [`new_weights`](Self::new_weights). Others in the file get a warning. The prefixes that DDP and
    /// `torch.compile` add to names are taken off.
    pub fn init_weights(mut self, file: impl Into<PathBuf>) -> Self {
        self.settings_mut().init_weights = Some(file.into());
        self
    }

    /// Reinitialises the tensors of a name, or of a pattern such as `head.*`, instead of loading them from
    /// [`init_weights`](Self::init_weights). It may be called several times.
    pub fn new_weights(mut self, pattern: &str) -> Self {
        self.settings_mut().new_weights.push(pattern.to_owned());
        self
    }

    /// Replaces the first `from` by `to` in each name of the [`init_weights`](Self::init_weights). An empty `from`
    /// adds a prefix. Several calls act in their order.
    pub fn rename_weights(mut self, from: &str, to: &str) -> Self {
        self.settings_mut().conversion.renames.push((from.to_owned(), to.to_owned()));
        self
    }

    /// Transposes the matrices of a name or a pattern as they are loaded from the
    /// [`init_weights`](Self::init_weights). The names are the model's. It may be called several times.
    pub fn transpose_weights(mut self, pattern: &str) -> Self {
        self.settings_mut().conversion.transposed.push(pattern.to_owned());
        self
    }

    /// Makes the [fit pass](Pipeline::fit) learn these columns afresh instead of taking their vocabulary or
    /// statistics from [`init_weights`](Self::init_weights), as new labels need.
    /// Name the tensors that depend on them in [`new_weights`](Self::new_weights). It may be called several times.
    pub fn refit(mut self, columns: &str) -> Self {
        self.refit.push(columns.to_owned());
        self
    }

    /// Evaluates on `source` after every epoch, and when the run ends.
    ///
    /// Files are read as the training data is, with its columns, CSV settings and rules for nulls and bad
    /// rows, except for what `source` sets itself.
    pub fn eval_on(mut self, source: impl Into<Source>) -> Self {
        self.settings_mut().validation_split = None;
        self.last_mut().held_out = Some(source.into().read_like(&self.last().pipeline.source));
        self
    }

    /// Also evaluates on `source`, and reports that [apart](crate::reports::Evaluation::sets) under `name`. It is read
    /// as that of [`eval_on`](Self::eval_on) is. With no other held-out data, the first set also gives the main result.
    #[doc(alias = "eval_dataset")]
    pub fn eval_set(mut self, name: &str, source: impl Into<Source>) -> Self {
        let phase = self.last_mut();
        phase.sets.retain(|(known, _)| known != name);
        phase.sets.push((name.to_owned(), source.into().read_like(&phase.pipeline.source)));
        self
    }

    /// Evaluates on about `fraction` of the training data instead, and trains on the rest.
    /// Which rows those are depends only on the seed and their ids.
    pub fn validation_split(mut self, fraction: f64) -> Self {
        self.settings_mut().validation_split = Some(fraction);
        self.last_mut().held_out = None;
        self
    }

    /// Evaluates on `source` once, when the run ends, so that nothing in training depends on it. That
    /// result is then the one in `eval.json`, and `--evaluate` and `--predict` take this data. It is read
    /// as that of [`eval_on`](Self::eval_on) is.
    pub fn test_on(mut self, source: impl Into<Source>) -> Self {
        self.last_mut().test = Some(source.into().read_like(&self.last().pipeline.source));
        self
    }

    /// Sets the rows of a batch outside training, over all workers. The default is training's.
    pub fn eval_batch_size(mut self, rows: u64) -> Self {
        self.settings_mut().eval_batch_size = Some(rows);
        self
    }

    /// Evaluates and predicts only the first so many batches, with a warning if that leaves rows out.
    pub fn eval_batches(mut self, batches: u64) -> Self {
        self.settings_mut().eval_batches = Some(batches);
        self
    }

    /// Writes what `reshape` makes of the predictions, which may be any number of rows. It is called on
    /// process 0 for each micro-batch, in the order of the data, and must give the same columns each time.
    pub fn map_predictions(
        self,
        reshape: impl Fn(&Samples) -> Result<RecordBatch> + Send + Sync + 'static,
    ) -> Self {
        Self { reshape: Some(Arc::new(reshape)), ..self }
    }

    /// Sets how many batches are made ready ahead of the one in the model. The default is 3.
    pub fn prefetch(mut self, batches: u64) -> Self {
        self.settings_mut().prefetch = batches;
        self
    }

    /// Evaluates every so many steps or epochs, instead of after every epoch.
    pub fn eval_every(mut self, interval: Length) -> Self {
        self.last_mut().intervals = match interval {
            Length::Steps(steps) => Intervals { steps: Some(steps), epochs: None },
            Length::Epochs(epochs) => Intervals { steps: None, epochs: Some(epochs) },
        };
        self
    }

    /// Sets the run directory, where process 0 writes the logs, the checkpoints and the model.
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

    /// Copies the checkpoints and the logs to a folder in an object store, such as `s3://bucket/runs/first`.
    /// A resume takes them from there if they are newer than its own, so process 0 may be on any host.
    pub fn checkpoint_store(self, url: &str) -> Self {
        Self { checkpoint_store: Some(url.to_owned()), ..self }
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

    /// Sets how many of the newest checkpoints to keep, besides the [best](crate::callbacks::KeepBest).
    /// The default is 2.
    pub fn keep_checkpoints(mut self, count: usize) -> Self {
        self.checkpoints.keep = Some(count);
        self
    }

    /// Records in the run directory which sample was in which step.
    pub fn log_samples(mut self) -> Self {
        self.settings_mut().log_samples = true;
        self
    }

    /// Declares a setting of your own that shapes the model or a stage. It is recorded in
    /// `run.json`, processes that differ in it are refused, and a resume warns if it has changed.
    pub fn setting(mut self, name: &str, value: impl Display) -> Self {
        self.settings_mut().own.insert(name.to_owned(), value.to_string());
        self
    }

    /// Prints nothing. Otherwise process 0 shows progress and warnings on standard error.
    pub fn quiet(self) -> Self {
        Self { quiet: true, ..self }
    }

    /// Connects a phase's operators, up to the model.
    pub(in crate::run) fn wire<'scope>(&self, phase: usize, flow: &Flow<'scope>) -> Gradients<'scope> {
        self.wiring.wire(&self.phases[phase].pipeline, flow)
    }

    pub(in crate::run) fn last(&self) -> &Phase {
        self.phases.last().expect("a run has a phase")
    }

    pub(in crate::run) fn last_mut(&mut self) -> &mut Phase {
        self.phases.last_mut().expect("a run has a phase")
    }

    pub(in crate::run) fn last_callbacks(&mut self) -> &mut CallbackList {
        self.callbacks
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .last_mut()
            .expect("a run has a phase")
    }

    pub(in crate::run) fn settings(&self) -> &Settings {
        &self.last().pipeline.settings
    }

    pub(in crate::run) fn settings_mut(&mut self) -> &mut Settings {
        &mut self.last_mut().pipeline.settings
    }

    /// Names the phase in an error, if there are several.
    pub(in crate::run) fn in_phase(&self, phase: usize, error: Error) -> Error {
        if self.phases.len() > 1 { error.within(format!("phase {phase}")) } else { error }
    }
}
