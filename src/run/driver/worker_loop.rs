//! What every worker does in a run: it trains until a pause, and then carries out worker 0's commands.
//!
//! A command is a broadcast in the process group. Blocking for it is safe, since a worker whose dataflow
//! has paused or ended has sent all that the others need to get there too.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use timely::worker::Worker;

use super::plans::PhasePlans;
use super::scoring::{score, score_sets};
use crate::cluster::WorkerContext;
use crate::data::{FileRecord, Fitted, Manifest};
use crate::nn::{Piece, Weights, from_safetensors};
use crate::operators::{Allreduce, Command, Control, Dataflow, Event, StateReader, build_dataflow};
use crate::panics::catch;
use crate::plan::{DataflowSpec, JoinTables, Plan, Purpose, Restore};
use crate::run::api::{Report, Trainer};
use crate::run::output::Recorder;
use crate::state::{Epoch, Evaluation, PhaseStart, Snapshot, StateDestination, StateShard, TrainState};
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
pub(super) enum WorkerCommand {
    /// Pass this on to the training dataflow.
    Dataflow(Command),
    /// Send worker 0 this worker's shard of a checkpoint.
    Save,
    /// Send worker 0 this worker's part of the averaged weights.
    SaveAverages,
    /// Evaluate the model, which is the result of so many steps.
    Evaluate {
        data: HeldOut,
        steps: u64,
    },
    /// Load this safetensors file, which has no sharded table. The phase's dataflow must have ended.
    LoadWeights(Bytes),
    /// Go on with these files. The dataflow must have ended between two epochs.
    ChangeFiles {
        records: Vec<FileRecord>,
        /// The first sample id that has never been issued.
        next_id: u64,
        /// Process 0 has opened the files already.
        #[serde(skip)]
        opened: Option<Arc<Manifest>>,
    },
    BeginPhase(PhaseStart),
    /// End the run. The error comes this way so that it does not cut the last checkpoint short.
    Exit(Option<Error>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum HeldOut {
    Validation,
    Test,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Status {
    Training,
    Paused,
    Ended,
}

pub(super) struct WorkerLoop<'a> {
    worker: &'a mut Worker,
    pub(super) context: WorkerContext,
    pub(super) trainer: &'a Trainer,
    /// The plans of each phase.
    pub(super) plans: Vec<PhasePlans>,
    fitted: Arc<Fitted>,
    pub(super) training: TrainingDataflow,
    /// The epochs since the start or the resume.
    epochs: Vec<Epoch>,
    pub(super) evaluations: Vec<Evaluation>,
    /// On worker 0, the average that goes with the weights to which the phase has gone back.
    pub(super) kept_averages: Option<Bytes>,
}

/// One phase's dataflow.
pub(super) struct TrainingDataflow {
    pub(super) plan: Plan,
    pub(super) phase_start: PhaseStart,
    /// Whether the dataflow started from a checkpoint.
    pub(super) is_resumed: bool,
    pub(super) control: Rc<Control>,
    pub(super) weights: Weights,
    pub(super) state: StateReader,
    join_tables: JoinTables,
    index: usize,
}

impl TrainingDataflow {
    /// Describes a dataflow over the weights that are being trained.
    fn spec(&self, plan: Plan, purpose: Purpose, fitted: &Arc<Fitted>) -> DataflowSpec {
        DataflowSpec {
            weights: Some(self.weights.clone()),
            join_tables: self.join_tables.clone(),
            ..DataflowSpec::new(plan, purpose, fitted.clone())
        }
    }

    /// The dataflow starts paused.
    fn build(worker: &mut Worker, trainer: &Trainer, spec: DataflowSpec) -> Self {
        let plan = spec.plan.clone();
        let phase_start = spec.phase_start;
        let is_resumed = spec.checkpoint().is_some();
        let phase = phase_start.phase as usize;
        let join_tables = spec.join_tables.clone();
        let index = worker.next_dataflow_index();
        worker.dataflow::<u64, _, _>(|scope| {
            let Dataflow { weights, control, state, .. } = build_dataflow(
                scope,
                DataflowSpec { has_driver: true, ..spec },
                Box::new(|flow| {
                    trainer.wire(phase, flow).allreduce(flow, trainer.phases[phase].recipe.clone())
                }),
            );
            let weights = weights.expect("a trainer has a model");
            Self { plan, phase_start, is_resumed, control, weights, state, join_tables, index }
        })
    }
}

impl<'a> WorkerLoop<'a> {
    pub(super) fn new(
        worker: &'a mut Worker,
        trainer: &'a Trainer,
        plans: Vec<PhasePlans>,
        first: DataflowSpec,
    ) -> Self {
        Self {
            context: WorkerContext::of(worker),
            fitted: first.fitted.clone(),
            training: TrainingDataflow::build(worker, trainer, first),
            worker,
            trainer,
            plans,
            epochs: Vec::new(),
            evaluations: Vec::new(),
            kept_averages: None,
        }
    }

    /// The loop of every worker but the first. Returns the error that came with the command to exit.
    pub(super) fn follow(&mut self) -> Result<Option<Error>> {
        let mut events = VecDeque::new();
        loop {
            while self.step(&mut events)? == Status::Training {
                events.clear();
            }
            events.clear();
            let command = self.context.group.broadcast(|| unreachable!("only worker 0 commands"))?;
            match &*command {
                WorkerCommand::Exit(error) => return Ok(error.clone()),
                command => self.handle(command)?,
            }
        }
    }

    /// Sends all workers a command from worker 0, and returns when this one has carried it out.
    pub(super) fn command(&mut self, command: WorkerCommand) -> Result<()> {
        let command = self.context.group.broadcast(|| Ok(command))?;
        self.handle(&command)
    }

    /// Gathers a checkpoint on worker 0.
    pub(super) fn snapshot(&mut self) -> Result<Snapshot> {
        self.context.group.broadcast(|| Ok(WorkerCommand::Save))?;
        Snapshot::new(self.training.state.common(), &self.training.weights, self.gather_shards()?)
    }

    /// Gathers the averaged weights on worker 0, as the pieces of a safetensors file, if the phase has any.
    pub(super) fn averages(&mut self) -> Result<Option<Vec<Piece>>> {
        self.request_averages()?.map(|averages| self.training.weights.encode_with(averages)).transpose()
    }

    /// Works like [`averages`](Self::averages), but gives one piece, without any sharded table.
    pub(super) fn replicated_averages(&mut self) -> Result<Option<Bytes>> {
        self.request_averages()?.map(|averages| self.training.weights.encode_replicated(averages)).transpose()
    }

    fn request_averages(&mut self) -> Result<Option<BTreeMap<String, Vec<Piece>>>> {
        if !self.has_averages() {
            return Ok(None);
        }
        self.context.group.broadcast(|| Ok(WorkerCommand::SaveAverages))?;
        self.gather_averages().map(Some)
    }

    /// Steps Timely once if the dataflow is training, and adds what has happened to `events`.
    /// The events come even with an error, so that the steps before a failure reach the logs.
    pub(super) fn step(&mut self, events: &mut VecDeque<Event>) -> Result<Status> {
        let stepped = match self.status() {
            Status::Training => catch(|| self.context.step_or_park(self.worker)),
            _ => Ok(()),
        };
        while let Some(event) = self.training.control.next_event() {
            if let Event::Epoch(epoch) = &event {
                self.epochs.push(epoch.clone());
            }
            events.push_back(event);
        }
        stepped.map(|()| self.status())
    }

    pub(super) fn phase(&self) -> usize {
        self.training.phase_start.phase as usize
    }

    pub(super) fn state(&self) -> TrainState {
        self.training.control.state()
    }

    /// Tells the display of the dataflow that has just been built.
    pub(super) fn show_start(&self, recorder: &mut Recorder) {
        let TrainingDataflow { plan, phase_start, is_resumed, .. } = &self.training;
        if let Some(display) = &mut recorder.display {
            display.begin(plan, phase_start, self.plans.len(), is_resumed.then(|| self.state()));
        }
    }

    /// Passes on the warnings that this process's models and stages have raised.
    pub(super) fn show_warnings(&self, recorder: &mut Recorder) {
        self.context.warnings.take().into_iter().for_each(|warning| recorder.warn(warning));
    }

    pub(super) fn into_report(self, warnings: Vec<String>) -> Report {
        let steps = self.state().steps;
        Report {
            epochs: self.epochs,
            evaluations: self.evaluations,
            weights: self.training.weights,
            warnings,
            steps,
        }
    }

    fn status(&self) -> Status {
        if self.training.control.is_paused() {
            Status::Paused
        } else if self.worker.installed_dataflows().contains(&self.training.index) {
            Status::Training
        } else {
            Status::Ended
        }
    }

    fn handle(&mut self, command: &WorkerCommand) -> Result<()> {
        match command {
            WorkerCommand::Dataflow(command) => self.training.control.send(*command),
            WorkerCommand::Save => drop(self.gather_shards()?),
            WorkerCommand::SaveAverages => drop(self.gather_averages()?),
            WorkerCommand::Evaluate { data, steps } => self.evaluate(*data, *steps)?,
            WorkerCommand::LoadWeights(file) => {
                self.context.group.once_per_process(|| self.training.weights.load_replicated(file))?;
            }
            WorkerCommand::ChangeFiles { records, next_id, opened } => {
                let before = &self.training.plan.manifest;
                let manifest = self.context.group.once_per_process(|| match opened {
                    Some(manifest) => Ok(manifest.clone()),
                    None => {
                        Manifest::replay(&before.next_source(), Some(before), records, *next_id).map(Arc::new)
                    }
                })?;
                self.change_files(manifest)?;
            }
            WorkerCommand::BeginPhase(start) => {
                self.training.join_tables.lock().unwrap().clear();
                self.kept_averages = None;
                self.rebuild(self.plans[start.phase as usize].training.clone(), *start, None);
            }
            WorkerCommand::Exit(_) => {}
        }
        Ok(())
    }

    fn gather_shards(&self) -> Result<Vec<StateShard>> {
        self.context.group.gather(self.training.state.shard(StateDestination::Checkpoint)?)
    }

    fn rebuild(&mut self, plan: Plan, phase_start: PhaseStart, restore: Option<Restore>) {
        let comm = self.training.state.release();
        let spec = DataflowSpec {
            phase_start,
            restore,
            comm,
            ..self.training.spec(plan, Purpose::Train, &self.fitted)
        };
        self.training = TrainingDataflow::build(self.worker, self.trainer, spec);
    }

    fn change_files(&mut self, manifest: Arc<Manifest>) -> Result<()> {
        let mut plan = self.training.plan.clone();
        // The default size of the buffer follows the data, and must not change within a phase.
        plan.settings.shuffle_buffer = Some(plan.buffer_rows());
        plan.manifest = manifest.clone();
        let phase = self.phase();
        let plans = &mut self.plans[phase];
        if let Some(held_out) = &mut plans.held_out
            && plan.settings.validation_split.is_some()
        {
            held_out.manifest = manifest.clone();
        }
        plans.training.manifest = manifest;
        let shard = self.training.state.shard(StateDestination::SameWorker)?;
        self.rebuild(plan, self.training.phase_start, Some(Restore::EarlierDataflow(self.state(), shard)));
        Ok(())
    }

    fn evaluate(&mut self, data: HeldOut, steps: u64) -> Result<()> {
        let started = Instant::now();
        let mut evaluation = self.score(data, steps)?;
        if self.has_averages() {
            let averages = self.gather_averages()?;
            let group = self.context.group.clone();
            let weights = self.training.weights.clone();
            let averages = group.broadcast(|| weights.encode_replicated(averages))?;
            // The broadcast has shown that all workers are done with the weights.
            let own = group.once_per_process(|| {
                let own = weights.encode_replicated(BTreeMap::new())?;
                weights.load_replicated(&averages).map(|()| own)
            })?;
            drop(averages);
            evaluation.ema = Some(Box::new(self.score(data, steps)?));
            group.local_barrier((), |_, _| weights.load_replicated(&own))?;
        }
        self.evaluations.push(evaluation);
        self.training.control.exclude_time(started.elapsed());
        Ok(())
    }

    fn score(&mut self, data: HeldOut, steps: u64) -> Result<Evaluation> {
        let phase = self.phase();
        let plans = &self.plans[phase];
        let (plan, sets) = match data {
            HeldOut::Validation => (&plans.held_out, &plans.sets[..]),
            HeldOut::Test => (&plans.test, &[][..]),
        };
        let plan = plan.as_ref().expect("the processes agreed on the held-out data");
        let spec = |plan: &Plan| {
            let mut plan = plan.clone();
            // A resume may have filled these in.
            plan.settings.micro_batches = self.training.plan.settings.micro_batches;
            plan.settings.threads_per_worker = self.training.plan.settings.threads_per_worker;
            self.training.spec(plan, Purpose::Evaluate, &self.fitted)
        };
        let (evaluation, _) = score(self.worker, self.trainer, phase, spec(plan), None)?;
        score_sets(self.worker, self.trainer, (Evaluation { steps, ..evaluation }, plan), sets, spec)
    }

    fn has_averages(&self) -> bool {
        self.trainer.phases[self.phase()].recipe.ema.is_some()
    }

    /// Gives worker 0 the pieces of each parameter's average, and the others nothing.
    fn gather_averages(&self) -> Result<BTreeMap<String, Vec<Piece>>> {
        let mut slices = self.context.group.gather(self.training.state.averages()?)?.concat();
        if let Some(kept) = &self.kept_averages {
            return Ok(from_safetensors(kept)?
                .into_iter()
                .map(|(name, entry)| (name, entry.pieces))
                .collect());
        }
        slices.sort_by_key(|slice| slice.offset);
        let mut averages = BTreeMap::<_, Vec<_>>::new();
        for slice in slices {
            averages
                .entry(slice.parameter)
                .or_default()
                .extend(slice.entries.into_iter().map(|(_, bytes)| Piece::Bytes(bytes)));
        }
        Ok(averages)
    }
}
