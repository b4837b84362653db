//! Worker 0's decisions at each pause: callbacks, evaluations, checkpoints and the end of a phase.
//!
//! They come in that order, so a checkpoint holds all that its step has led to, and a resume repeats
//! none of it. What is due after an epoch's last step waits for that epoch's audit. So that a crash in an
//! evaluation costs no work, the checkpoint is first written before it, with what is still due, and then revised.
//!
//! A checkpoint goes like this. `next_pause` names the step or time at which one is due, `worker_loop` hands
//! that to every worker's `operators::control`, and that pauses training. Then `decide` calls `save`.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::following::FileFollower;
use super::plans::{PhasePlans, resume_config};
use super::worker_loop::{HeldOut, Status, WorkerCommand, WorkerLoop};
use crate::nn::KeptWeights;
use crate::operators::{Command, Event, PauseTrigger};
use crate::plan::Plan;
use crate::run::api::Intervals;
use crate::run::callbacks::{CallbackList, Hook, Run};
use crate::run::checkpoint::{SaveJob, Saver};
use crate::run::output::Recorder;
use crate::state::{DriverState, Epoch, Evaluation, SavedEpoch, Step, TrainState};
use crate::timeline::span;
use crate::wording::counted;
use crate::{Error, ErrorKind, Result};

/// This margin keeps 0.3 / 0.1 from counting as less than 3.
const MARGIN: f64 = 1e-9;

pub(super) struct Coordinator<'a, 'b> {
    workers: &'a mut WorkerLoop<'b>,
    recorder: &'a mut Recorder,
    /// The callbacks of each phase.
    callbacks: Vec<CallbackList>,
    saver: Option<Saver>,
    state: DriverState,
    /// The weights that a callback wants the phase to end with.
    kept_weights: Option<KeptWeights>,
    files: FileFollower,
    next_evaluation: PauseTrigger,
    next_checkpoint: PauseTrigger,
    /// The phase has been evaluated in this start.
    has_evaluated: bool,
    /// The last checkpoint has today's tensors, since it was taken in this pause.
    can_revise: bool,
    /// Something has happened that no checkpoint holds.
    has_unsaved_changes: bool,
    interrupted: bool,
}

/// What has ended since the pause before.
#[derive(Default)]
struct Pause {
    last_step: Option<Step>,
    epoch: Option<Epoch>,
}

impl<'a, 'b> Coordinator<'a, 'b> {
    /// `resumed` has the state and the kept weights of the checkpoint that the run goes on from.
    pub(super) fn new(
        workers: &'a mut WorkerLoop<'b>,
        recorder: &'a mut Recorder,
        callbacks: Vec<CallbackList>,
        saver: Option<Saver>,
        resumed: Option<(DriverState, Option<KeptWeights>)>,
    ) -> Self {
        let has_unsaved_changes = resumed.is_none();
        let (state, kept_weights) =
            resumed.unwrap_or_else(|| (DriverState::for_phase(None, base_rate(workers)), None));
        Self {
            workers,
            recorder,
            callbacks,
            saver,
            state,
            kept_weights,
            files: FileFollower::default(),
            next_evaluation: PauseTrigger::default(),
            next_checkpoint: PauseTrigger::default(),
            has_evaluated: false,
            can_revise: false,
            has_unsaved_changes,
            interrupted: false,
        }
    }

    /// Takes the run to its end. Returns the error of a signal, once all workers have been told of it.
    pub(super) fn run(mut self) -> Result<Option<Error>> {
        let first = self.workers.state();
        self.schedule_checkpoint();
        loop {
            self.train_phase()?;
            let now = self.workers.state();
            if self.interrupted {
                let error = interruption(now.steps, self.saver.is_some());
                self.workers.command(WorkerCommand::Exit(Some(error.clone())))?;
                return Ok(Some(error));
            }
            if let Some(untrained) = &self.state.untrained {
                untrained
                    .check()
                    .map_err(|error| self.workers.trainer.in_phase(self.workers.phase(), error))?;
            }
            self.load_kept_weights()?;
            let next = self.workers.phase() + 1;
            if next == self.workers.plans.len() || self.is_at_max_steps() {
                break;
            }
            self.workers.command(WorkerCommand::BeginPhase(now.start_of_phase(next as u64)))?;
            self.state = DriverState::for_phase(Some(&self.state), base_rate(self.workers));
        }
        self.workers.show_warnings(self.recorder);
        self.finish(first)?;
        self.workers.command(WorkerCommand::Exit(None))?;
        Ok(None)
    }

    fn train_phase(&mut self) -> Result<()> {
        self.begin_phase()?;
        while let Some(pause) = self.train_until_pause()? {
            let _span = span("pause");
            if !self.decide(pause)? {
                self.workers.command(WorkerCommand::Dataflow(Command::Stop))?;
            } else if let Some(manifest) = self.files.rescan(self.workers, self.recorder)? {
                self.workers.command(WorkerCommand::Dataflow(Command::Stop))?;
                self.train_until_pause()?;
                self.state.file_lines += FileFollower::switch_to(manifest, self.workers, self.recorder)?;
            } else {
                let resume =
                    Command::Resume { rate_factor: self.state.rate_factor, pause_at: self.next_pause() };
                self.workers.command(WorkerCommand::Dataflow(resume))?;
            }
        }
        Ok(())
    }

    fn begin_phase(&mut self) -> Result<()> {
        let phase = self.workers.phase();
        self.workers.show_start(self.recorder);
        self.has_evaluated = false;
        self.schedule_evaluation();
        let held_out = match self.workers.training.plan.settings.validation_split {
            Some(_) => None,
            None => self.workers.plans[phase].held_out.as_ref().map(Plan::describe_data),
        };
        for warning in self.state.forget_stale(&self.callbacks[phase].names(), held_out) {
            self.recorder.warn(warning);
        }
        if self.state.kept.is_none() {
            self.kept_weights = None;
        }
        if !self.workers.training.is_resumed {
            self.state.file_lines += self.files.begin_phase(self.workers, self.recorder)?;
        }
        self.call(Hook::Start)
    }

    /// Records steps and shows epochs as they end. Returns `None` if the dataflow has ended instead of
    /// pausing, so an epoch that was cut short is shown, but gets no line in the log and no callback.
    fn train_until_pause(&mut self) -> Result<Option<Pause>> {
        let mut pause = Pause::default();
        let mut events = VecDeque::new();
        loop {
            let status = self.workers.step(&mut events);
            self.workers.show_warnings(self.recorder);
            for event in events.drain(..) {
                match event {
                    Event::Step(step) => {
                        self.state.add_step(&step);
                        self.recorder.step(pause.last_step.insert(step))?;
                    }
                    Event::Epoch(epoch) => {
                        self.state.untrained.iter_mut().for_each(|untrained| untrained.add_epoch(&epoch));
                        let share_warning = self.workers.training.plan.share_warning(&epoch);
                        self.recorder.show_epoch(pause.epoch.insert(epoch));
                        share_warning.into_iter().for_each(|warning| self.recorder.warn(warning));
                    }
                    Event::Interrupted => self.interrupted = true,
                }
            }
            match status? {
                Status::Training => self.recorder.warn_if_stalled(),
                Status::Paused => return Ok(Some(pause)),
                Status::Ended => return Ok(None),
            }
        }
    }

    /// Does all that is due at a pause. Returns whether the phase goes on.
    fn decide(&mut self, Pause { last_step, epoch }: Pause) -> Result<bool> {
        let now = self.workers.state();
        self.can_revise = false;
        self.state.epoch_due = epoch.map(SavedEpoch).or(self.state.epoch_due.take());
        self.has_unsaved_changes |= last_step.is_some() || self.state.epoch_due.is_some();
        self.state.evaluation_due |= self.next_evaluation.is_due(&now);
        self.state.checkpoint_due |= self.state.epoch_due.is_some() || self.next_checkpoint.is_due(&now);
        self.schedule_evaluation();
        if let Some(step) = last_step {
            self.state.learning_rate = step.learning_rate;
            self.call(Hook::Step(&step))?;
        }
        if self.interrupted {
            self.save()?;
            return Ok(false);
        }
        if now.cursor.ends_epoch {
            return Ok(true);
        }
        // The last weights compete for the best too, unless the run only stops at --max-steps.
        self.state.evaluation_due |=
            self.has_run_its_length() && !self.callbacks[self.workers.phase()].is_empty();
        let evaluation = if self.state.evaluation_due { self.evaluate_on_schedule()? } else { None };
        if let Some(SavedEpoch(epoch)) = self.state.epoch_due.take() {
            self.has_unsaved_changes = true;
            self.recorder.log_epoch(&epoch, evaluation.as_ref())?;
            self.call(Hook::Epoch(&epoch))?;
        }
        if self.state.checkpoint_due || self.phase_is_over() {
            self.save()?;
        }
        Ok(!self.phase_is_over())
    }

    /// Returns the earliest pause that anything needs before the epoch ends.
    fn next_pause(&self) -> PauseTrigger {
        let training = &self.workers.training;
        let every_step = self.callbacks[self.workers.phase()].needs_steps().then_some(0);
        let last_step = training.plan.settings.last_step(&training.phase_start);
        let steps = [every_step, self.next_evaluation.steps, self.next_checkpoint.steps, last_step];
        PauseTrigger {
            steps: steps.into_iter().flatten().min(),
            epochs: self.next_evaluation.epochs,
            time: self.next_checkpoint.time,
        }
    }

    fn schedule_checkpoint(&mut self) {
        let settings = self.workers.trainer.checkpoints;
        let wait =
            settings.every_minutes.and_then(|minutes| Duration::try_from_secs_f64(60.0 * minutes).ok());
        self.next_checkpoint = PauseTrigger {
            steps: settings.every_steps.map(|every| next_multiple(self.workers.state().steps, every)),
            epochs: None,
            time: wait.and_then(|wait| Instant::now().checked_add(wait)),
        };
    }

    /// Takes a checkpoint, and takes it again if `on_checkpoint` has stopped the phase or chosen the best.
    fn save(&mut self) -> Result<()> {
        self.state.checkpoint_due = false;
        if self.saver.is_none() || !std::mem::take(&mut self.has_unsaved_changes) {
            return Ok(());
        }
        let stopped_by = self.state.stopped_by.clone();
        let best = self.state.best.clone();
        self.take_checkpoint()?;
        self.call(Hook::Checkpoint)?;
        self.state.checkpoint_due = false;
        if self.state.stopped_by != stopped_by || self.state.best != best {
            self.take_checkpoint()?;
        }
        Ok(())
    }

    /// Waits until the work so far is on the disk, if a checkpoint is due anyway or no evaluation has
    /// passed yet. Saving before every one would slow a run that evaluates often.
    fn save_before_evaluation(&mut self) -> Result<()> {
        let is_first = !std::mem::replace(&mut self.has_evaluated, true);
        self.state.checkpoint_due |= self.phase_is_over();
        if self.saver.is_some() && self.has_unsaved_changes && (self.state.checkpoint_due || is_first) {
            let due = self.next_checkpoint;
            self.take_checkpoint()?;
            self.next_checkpoint = due;
            self.wait_for_checkpoint()?;
        }
        Ok(())
    }

    fn wait_for_checkpoint(&mut self) -> Result<Option<PathBuf>> {
        self.saver.as_mut().map_or(Ok(None), Saver::wait)
    }

    fn take_checkpoint(&mut self) -> Result<()> {
        let revises = self.can_revise && self.wait_for_checkpoint()?.is_some_and(|folder| folder.exists());
        let snapshot = if revises { None } else { Some(self.workers.snapshot()?) };
        let steps = self.workers.state().steps;
        let is_best = self.state.best.values().any(|&best| best == steps);
        let averages = if is_best { self.workers.averages()? } else { None };
        let WorkerLoop { training, trainer, plans, .. } = &*self.workers;
        let (logs, unsynced) =
            self.recorder.logs.as_mut().expect("a run that saves has logs").for_checkpoint()?;
        let job = SaveJob {
            snapshot,
            is_best,
            averages,
            config: resume_config(&training.plan, self.workers.phase(), plans, trainer),
            manifest: training.plan.manifest.clone(),
            driver: self.state.clone(),
            kept_weights: self.kept_weights.clone(),
            logs,
            unsynced,
        };
        self.saver.as_mut().expect("only a run with a directory saves").save(job)?;
        if self.workers.training.weights.sharded_tables().is_some() {
            // The writer reads the tables where they are, so no step may change them meanwhile.
            self.wait_for_checkpoint()?;
        }
        self.can_revise = true;
        self.schedule_checkpoint();
        Ok(())
    }

    fn schedule_evaluation(&mut self) {
        let Intervals { steps, epochs } = self.workers.plans[self.workers.phase()].intervals;
        let now = self.workers.state();
        let first_step = self.workers.training.phase_start.steps;
        self.next_evaluation = PauseTrigger {
            steps: steps.map(|every| first_step.saturating_add(next_multiple(now.steps - first_step, every))),
            epochs: epochs.map(|every| ((now.epochs / every + MARGIN).floor() + 1.0 - MARGIN / 2.0) * every),
            time: None,
        };
    }

    /// Returns `None` if a resumed run has no evaluation data.
    fn evaluate_on_schedule(&mut self) -> Result<Option<Evaluation>> {
        let steps = self.workers.state().steps;
        let held_out = self.workers.plans[self.workers.phase()].held_out.as_ref();
        let gone = held_out.and_then(|plan| plan.manifest.first_gone()).map(str::to_owned);
        if held_out.is_some() {
            self.save_before_evaluation()?;
        }
        self.state.evaluation_due = false;
        if let Some(path) = gone {
            self.recorder.warn(format!("an evaluation is left out, since {path:?} is gone"));
            return Ok(None);
        }
        let Some(evaluation) = self.validate(steps)? else { return Ok(None) };
        // An epoch whose last batch was emptied ends with no further step.
        if self.state.evaluated.replace(steps) != Some(steps) {
            self.state.evaluations += 1;
            self.has_unsaved_changes = true;
            self.recorder.log_evaluation(&evaluation)?;
            self.call(Hook::Evaluation(&evaluation))?;
        }
        Ok(Some(evaluation))
    }

    /// Evaluates the model of so many steps on the validation data, unless that was the last evaluation.
    fn validate(&mut self, steps: u64) -> Result<Option<Evaluation>> {
        let phase = self.workers.phase();
        if self.workers.plans[phase].held_out.is_none() {
            return Ok(None);
        }
        match self.workers.evaluations.last() {
            Some(last) if last.phase == phase as u64 && last.steps == steps => Ok(Some(last.clone())),
            _ => self.evaluate(HeldOut::Validation, steps, "evaluation").map(Some),
        }
    }

    fn evaluate(&mut self, data: HeldOut, steps: u64, title: &str) -> Result<Evaluation> {
        let started = Instant::now();
        self.workers.command(WorkerCommand::Evaluate { data, steps })?;
        let evaluation = self.workers.evaluations.last().expect("the command adds one").clone();
        self.workers.show_warnings(self.recorder);
        self.recorder.show_evaluation(title, &evaluation, started.elapsed());
        Ok(evaluation)
    }

    fn load_kept_weights(&mut self) -> Result<()> {
        let Some(steps) = self.kept_steps().filter(|&kept| kept != self.workers.state().steps) else {
            return Ok(());
        };
        self.recorder.say(&format!("going back to the weights after {}", counted(steps, "step")));
        let kept =
            self.kept_weights.as_ref().ok_or_else(|| Error::data("the checkpoint lacks its kept weights"))?;
        self.workers.kept_averages = kept.averages.clone();
        self.workers.command(WorkerCommand::LoadWeights(kept.restore(&self.workers.training.weights)?))
    }

    /// Saves the model, and then makes the final evaluation. `first` is the state at which this start began.
    fn finish(&mut self, first: TrainState) -> Result<()> {
        let now = self.workers.state();
        self.workers.training.weights.check_finite()?;
        self.wait_for_checkpoint()?;
        let averages = self.workers.averages()?;
        self.recorder.save_model(&self.workers.training.weights, averages)?;

        let steps = self.kept_steps().unwrap_or(now.steps);
        let phase = self.workers.phase();
        let evaluation = match self.workers.plans[phase].test {
            Some(_) => Some(self.evaluate(HeldOut::Test, steps, "test")?),
            None => self.validate(steps)?,
        };
        let PhasePlans { test, held_out, .. } = &self.workers.plans[phase];
        if let Some((evaluation, plan)) = evaluation.zip(test.as_ref().or(held_out.as_ref())) {
            self.recorder.save_result(&evaluation, plan)?;
        }
        let had_finished = now.steps > 0 && now == first;
        self.recorder.finish(now.steps, had_finished, self.state.stopped_by.as_deref());
        Ok(())
    }

    fn call(&mut self, hook: Hook) -> Result<()> {
        let phase = self.workers.phase();
        let mut run = Run {
            steps: self.workers.state().steps,
            phase: phase as u64,
            caller: String::new(),
            default_on_step: None,
            state: &mut self.state,
            saver: self.saver.as_mut(),
            weights: &self.workers.training.weights,
            engine: self.workers.training.state.engine(),
            key: self.workers.training.plan.key(),
            predictions: 0,
            kept_weights: &mut self.kept_weights,
            out: self.workers.trainer.out.as_deref(),
            recorder: self.recorder,
        };
        self.callbacks[phase].call(hook, &mut run)?;
        // A callback has only the weights, and their average is spread over the workers.
        if self.kept_steps() == Some(self.workers.state().steps)
            && let Some(kept) = self.kept_weights.as_mut().filter(|kept| kept.averages.is_none())
        {
            kept.averages = self.workers.replicated_averages()?;
        }
        Ok(())
    }

    fn kept_steps(&self) -> Option<u64> {
        self.state.kept.as_ref().map(|(steps, _)| *steps)
    }

    fn is_at_max_steps(&self) -> bool {
        self.workers.training.plan.settings.max_steps.is_some_and(|most| self.workers.state().steps >= most)
    }

    fn has_run_its_length(&self) -> bool {
        let now = self.workers.state();
        let start = &self.workers.training.phase_start;
        let settings = &self.workers.training.plan.settings;
        now.cursor.epoch >= settings.end_epoch(start)
            || settings.steps.is_some_and(|steps| now.steps - start.steps >= steps)
    }

    fn phase_is_over(&self) -> bool {
        self.state.stopped_by.is_some() || self.has_run_its_length() || self.is_at_max_steps()
    }
}

fn next_multiple(after: u64, of: u64) -> u64 {
    (after / of + 1).saturating_mul(of)
}

fn base_rate(workers: &WorkerLoop) -> f64 {
    let recipe = &workers.trainer.phases[workers.phase()].recipe;
    recipe.base_rate(workers.training.plan.settings.lr, &workers.training.weights)
}

fn interruption(steps: u64, saved: bool) -> Error {
    let advice = if saved {
        "a checkpoint is saved, so --resume will go on"
    } else {
        "nothing is saved without --out"
    };
    Error::new(
        ErrorKind::Interrupted,
        format!("stopped by a signal after {}; {advice}", counted(steps, "step")),
    )
}
