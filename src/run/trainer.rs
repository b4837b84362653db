//! A pipeline with its model: the settings of the run, and its result.

use std::path::PathBuf;
use std::sync::Arc;

use timely::dataflow::StreamVec;

use super::{Flags, Pipeline, wiring};
use crate::Result;
use crate::nn::{Model, Vars, Weights};
use crate::operators::{Allreduce, Epoch, Flow, ForwardBackward, SampleStream, Step, Time};
use crate::optim::Optimizer;

type Learner =
    dyn for<'scope> Fn(SampleStream<'scope>, &Flow<'scope>) -> StreamVec<'scope, Time, Step> + Send + Sync;

/// A pipeline that is ready to run. It comes from [`Pipeline::train`].
#[must_use = "a trainer does nothing until it is run"]
pub struct Trainer {
    pub(super) pipeline: Pipeline,
    pub(super) learner: Box<Learner>,
    pub(super) optimizer: Arc<dyn Optimizer>,
    pub(super) out: Option<PathBuf>,
    pub(super) quiet: bool,
}

/// The result of a run. It is the same on every process, but for the times.
#[derive(Debug)]
#[non_exhaustive]
pub struct Report {
    /// Every epoch, with one that a step limit cut short.
    pub epochs: Vec<Epoch>,
    /// The trained model.
    pub weights: Weights,
    /// The warnings that the run printed.
    pub warnings: Vec<String>,
}

impl Trainer {
    pub(super) fn new<M: Model>(
        pipeline: Pipeline,
        build: impl Fn(&Vars) -> Result<M> + Send + Sync + 'static,
        optimizer: impl Optimizer,
    ) -> Self {
        let (build, optimizer) = (Arc::new(build), Arc::new(optimizer));
        let shared = optimizer.clone();
        let learner: Box<Learner> = Box::new(move |stream, flow| {
            let build = build.clone();
            stream.forward_backward(flow, move |vars| build(vars)).allreduce(flow, shared.clone())
        });
        Self { pipeline, learner, optimizer, out: None, quiet: false }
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
    /// The weights are then equal bit for bit on any number of workers. A worker runs its parts one
    /// after another, so this is also gradient accumulation. Workers beyond the count get no rows.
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

    /// The run directory, where process 0 writes the logs and the model. It must not hold a run.
    pub fn out(self, directory: impl Into<PathBuf>) -> Self {
        Self { out: Some(directory.into()), ..self }
    }

    /// Records in the run directory which sample was in which step.
    pub fn log_samples(mut self) -> Self {
        self.pipeline.settings.log_samples = true;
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
        self.out = flags.out.or(self.out);
        if !flags.train.is_empty() {
            self.pipeline.source = self.pipeline.source.relocated(&flags.train);
        }
        wiring::run(self, &flags.cluster)
    }
}
