//! Worker 0's decisions at each rest: callbacks, evaluations, checkpoints and the end of a phase.
//!
//! They come in that order, so a checkpoint holds all that its step has led to, and a resume repeats
//! none of it. What is due after an epoch's last step waits for that epoch's audit.

use std::time::{Duration, Instant};

use differential_dataflow::consolidation::consolidate;

use super::callbacks::{Callback, Roster, Run};
use super::course::Course;
use super::crew::{Crew, Order};
use super::phase::next_multiple;
use super::saver::{Job, Saver};
use super::terms::Terms;

use crate::data::FileRecord;
use crate::operators::{Agenda, Epoch, Plan, Release, Snapshot, Standing, Step};
use crate::wording::counted;
use crate::{Error, ErrorKind, Result};

pub(super) struct Leader<'a, 'b> {
    crew: &'a mut Crew<'b>,
    /// For each phase.
    callbacks: Vec<Roster>,
    course: Course,
    saver: Option<Saver>,
    /// When the next of each is due.
    evaluation: Agenda,
    checkpoint: Agenda,
    checkpoint_wanted: bool,
    /// Something has happened that no checkpoint holds.
    unsaved: bool,
    interrupted: bool,
    /// How many of the crew's epochs have been seen here.
    seen_epochs: usize,
    /// The epoch for which the files were last listed.
    listed: Option<u64>,
}

impl<'a, 'b> Leader<'a, 'b> {
    pub(super) fn new(
        crew: &'a mut Crew<'b>,
        callbacks: Vec<Roster>,
        resumed: Option<Course>,
        saver: Option<Saver>,
    ) -> Self {
        Self {
            unsaved: resumed.is_none(),
            course: resumed.unwrap_or_else(|| Course::after(None, base_rate(crew))),
            crew,
            callbacks,
            saver,
            evaluation: Agenda::default(),
            checkpoint: Agenda::default(),
            checkpoint_wanted: false,
            interrupted: false,
            seen_epochs: 0,
            listed: None,
        }
    }

    /// Leads the run to its end. Returns the error of a signal, once all workers know of it.
    pub(super) fn lead(mut self) -> Result<Option<Error>> {
        let first = self.standing();
        self.plan_checkpoint();
        loop {
            self.train()?;
            let (now, next) = (self.standing(), self.crew.phase() + 1);
            if self.interrupted {
                let error = interruption(now.steps, self.saver.is_some());
                self.crew.command(Order::Leave(Some(error.clone())))?;
                return Ok(Some(error));
            }
            self.restore_kept_weights()?;
            if next == self.crew.plans.len() || self.at_limit() {
                break;
            }
            self.crew.command(Order::Begin(now.origin(next as u64)))?;
            self.course = Course::after(Some(&self.course), base_rate(self.crew));
        }
        self.finish(first)?;
        self.crew.command(Order::Leave(None)).map(|()| None)
    }

    /// The phase that the crew has built.
    fn train(&mut self) -> Result<()> {
        self.crew.recorder.borrow_mut().begin(&self.crew.training.plan, self.crew.plans.len());
        self.plan_evaluation();
        let phase = self.crew.phase();
        let held_out = self.crew.plans[phase]
            .held_out
            .as_ref()
            .map(Plan::describe_data)
            .filter(|_| self.crew.training.plan.settings.validation_split.is_none());
        for warning in self.course.adapt(&self.callbacks[phase].names(), held_out) {
            self.crew.warn(warning);
        }
        self.crew.kept.take_if(|_| self.course.kept.is_none());
        if self.crew.training.plan.resume.is_none() {
            // Only the first phase's files have just been listed.
            self.listed = (phase == 0).then_some(0);
            self.log_files(&[])?;
        }
        self.call(|callback, run| callback.on_start(run))?;
        while self.crew.come_to_rest()? {
            let step = self.crew.recorder.borrow_mut().last_step.take();
            let epoch = self.closed_epoch();
            let release = self.rest(step, epoch)?;
            if matches!(release, Release::Train(_)) && self.follow_files()? {
                continue;
            }
            self.crew.training.pause.set_agenda(self.agenda());
            self.crew.command(Order::Release(release))?;
        }
        // The rest of an epoch that was cut short is shown, but has no line and no callback.
        self.closed_epoch();
        Ok(())
    }

    fn rest(&mut self, step: Option<Step>, epoch: Option<Epoch>) -> Result<Release> {
        let now = self.standing();
        self.unsaved |= step.is_some() || epoch.is_some();
        self.course.evaluates |= self.evaluation.is_due(&now);
        self.checkpoint_wanted |= epoch.is_some() || self.checkpoint.is_due(&now);
        self.plan_evaluation();
        if let Some(step) = step {
            (self.course.learning_rate, self.interrupted) = (step.learning_rate, step.control.interrupted);
            self.call(|callback, run| callback.on_step(&step, run))?;
        }
        if self.interrupted {
            self.save()?;
            return Ok(Release::Stop);
        }
        if now.cursor.ends_epoch {
            return Ok(Release::Train(self.course.rate_factor));
        }
        // The last weights compete for the best too, unless the run only pauses.
        self.course.evaluates |= self.has_run_its_length() && !self.callbacks[self.crew.phase()].is_empty();
        let evaluated = std::mem::take(&mut self.course.evaluates) && self.evaluate_on_schedule()?;
        if let Some(epoch) = epoch {
            let evaluation = self.crew.evaluations.last().filter(|_| evaluated);
            self.crew.recorder.borrow_mut().log_epoch(&epoch, evaluation)?;
            self.call(|callback, run| callback.on_epoch(&epoch, run))?;
        }
        if std::mem::take(&mut self.checkpoint_wanted) || self.phase_is_over() {
            self.save()?;
        }
        Ok(if self.phase_is_over() { Release::Stop } else { Release::Train(self.course.rate_factor) })
    }

    /// Before an epoch's first step, takes in the files that have changed. True if any have.
    fn follow_files(&mut self) -> Result<bool> {
        let (cursor, before) = (self.standing().cursor, self.crew.training.plan.manifest.clone());
        if !before.source.follows
            || cursor.batched > 0
            || self.listed.replace(cursor.epoch) == Some(cursor.epoch)
        {
            return Ok(false);
        }
        let (started, mut warnings) = (Instant::now(), Vec::new());
        let now = before.rescan(&mut warnings)?;
        warnings.into_iter().for_each(|warning| self.crew.warn(warning));
        self.crew.training.pause.exclude(started.elapsed());
        let Some(now) = now else { return Ok(false) };
        if now.rows() == 0 {
            return Err(Error::data("no file with rows is left to train on; add some, and resume"));
        }
        self.crew.command(Order::Release(Release::Stop))?;
        self.crew.come_to_rest()?;
        self.crew.announce(now)?;
        self.crew.recorder.borrow_mut().begin(&self.crew.training.plan, self.crew.plans.len());
        self.log_files(&before.records()).map(|()| true)
    }

    /// The manifest is a collection over epochs, and these are its updates at this one.
    fn log_files(&mut self, before: &[FileRecord]) -> Result<()> {
        let (plan, epoch) = (&self.crew.training.plan, self.standing().cursor.epoch);
        let now = plan.manifest.records().into_iter().map(|file| (file, 1_i64));
        let mut updates: Vec<_> = before.iter().map(|file| (file.clone(), -1)).chain(now).collect();
        consolidate(&mut updates);
        self.course.file_lines += updates.len() as u64;
        let mut recorder = self.crew.recorder.borrow_mut();
        if !before.is_empty() && !updates.is_empty() {
            let added = updates.iter().filter(|(_, change)| *change > 0).count();
            recorder.say(&format!(
                "the files have changed: {added} added and {} removed, which makes {}",
                updates.len() - added,
                counted(plan.rows(), "row")
            ));
        }
        recorder.log_files(plan.origin.phase, epoch, &updates)
    }

    /// The next rest that is needed before the epoch ends.
    fn agenda(&self) -> Agenda {
        let each_step = (!self.callbacks[self.crew.phase()].is_empty()).then_some(0);
        let steps =
            [each_step, self.evaluation.steps, self.checkpoint.steps, self.crew.training.plan.last_step()];
        Agenda {
            steps: steps.into_iter().flatten().min(),
            epochs: self.evaluation.epochs,
            time: self.checkpoint.time,
        }
    }

    fn plan_evaluation(&mut self) {
        let intervals = self.crew.plans[self.crew.phase()].intervals;
        self.evaluation = intervals.next(&self.standing(), self.crew.training.plan.origin.steps);
    }

    fn plan_checkpoint(&mut self) {
        let wishes = self.crew.trainer.checkpoints;
        let wait = wishes.every_minutes.and_then(|minutes| Duration::try_from_secs_f64(60.0 * minutes).ok());
        self.checkpoint = Agenda {
            steps: wishes.every_steps.map(|every| next_multiple(self.standing().steps, every)),
            epochs: None,
            time: wait.and_then(|wait| Instant::now().checked_add(wait)),
        };
    }

    /// False if the resumed run has no evaluation data.
    fn evaluate_on_schedule(&mut self) -> Result<bool> {
        let steps = self.standing().steps;
        let Some(evaluation) = self.evaluate(steps)? else { return Ok(false) };
        // An epoch whose last batch was emptied ends with no further step.
        if self.course.evaluated.replace(steps) != Some(steps) {
            (self.course.evaluations, self.unsaved) = (self.course.evaluations + 1, true);
            self.crew.recorder.borrow_mut().log_evaluation(&evaluation)?;
            self.call(|callback, run| callback.on_evaluation(&evaluation, run))?;
        }
        Ok(true)
    }

    /// Of the model, which is that of so many steps. It is not made twice in a row.
    fn evaluate(&mut self, steps: u64) -> Result<Option<super::Evaluation>> {
        let phase = self.crew.phase();
        if self.crew.plans[phase].held_out.is_none() {
            return Ok(None);
        }
        if self.crew.evaluations.last().is_none_or(|last| (last.phase, last.steps) != (phase as u64, steps)) {
            self.score(Order::Evaluate(steps), "evaluation")?;
        }
        Ok(self.crew.evaluations.last().cloned())
    }

    fn score(&mut self, order: Order, title: &str) -> Result<super::Evaluation> {
        let started = Instant::now();
        self.crew.command(order)?;
        let evaluation = self.crew.evaluations.last().expect("the order adds one").clone();
        self.crew.recorder.borrow_mut().show_evaluation(title, &evaluation, started.elapsed());
        evaluation.warnings().for_each(|warning| self.crew.warn(warning));
        Ok(evaluation)
    }

    fn save(&mut self) -> Result<()> {
        if self.saver.is_none() || !std::mem::take(&mut self.unsaved) {
            return Ok(());
        }
        let decided = (self.course.stopped_by.clone(), self.course.best.clone());
        self.snapshot()?;
        self.call(|callback, run| callback.on_checkpoint(run))?;
        self.checkpoint_wanted = false;
        if (&self.course.stopped_by, &self.course.best) == (&decided.0, &decided.1) {
            Ok(())
        } else {
            self.snapshot()
        }
    }

    fn snapshot(&mut self) -> Result<()> {
        let shares = self.crew.gather_shares()?;
        let Crew { training, trainer, plans, recorder, kept, .. } = &*self.crew;
        let job = Job {
            snapshot: Snapshot::new(training.pause.state(), &training.weights, shares)?,
            terms: Terms::of(&training.plan, plans, trainer),
            course: self.course.clone(),
            kept: kept.clone(),
            logs: recorder.borrow_mut().unsynced()?,
        };
        self.saver.as_mut().map_or(Ok(()), |saver| saver.save(job))?;
        self.plan_checkpoint();
        Ok(())
    }

    fn restore_kept_weights(&mut self) -> Result<()> {
        let Some(steps) = self.kept_steps().filter(|&kept| kept != self.standing().steps) else {
            return Ok(());
        };
        self.crew
            .recorder
            .borrow()
            .say(&format!("going back to the weights after {}", counted(steps, "step")));
        self.crew.command(Order::Restore)
    }

    /// `first` is where this start began.
    fn finish(&mut self, first: Standing) -> Result<()> {
        let now = self.standing();
        self.crew.training.weights.check_finite()?;
        let steps = self.kept_steps().unwrap_or(now.steps);
        let evaluation = match self.crew.plans[self.crew.phase()].test {
            Some(_) => Some(self.score(Order::Test(steps), "test")?),
            None => self.evaluate(steps)?,
        };
        self.saver.as_mut().map(Saver::wait).transpose()?;
        let already = now.steps > 0 && now == first;
        self.crew.recorder.borrow_mut().finish(
            &self.crew.training.weights,
            evaluation.as_ref(),
            now.steps,
            already,
            self.course.stopped_by.as_deref(),
        )
    }

    fn call(&mut self, hook: impl FnMut(&mut dyn Callback, &mut Run) -> Result<()>) -> Result<()> {
        let (phase, steps) = (self.crew.phase(), self.standing().steps);
        let mut run = Run {
            steps,
            phase: phase as u64,
            caller: String::new(),
            course: &mut self.course,
            checkpoint_wanted: &mut self.checkpoint_wanted,
            saver: self.saver.as_mut(),
            weights: &self.crew.training.weights,
            kept: &mut self.crew.kept,
            recorder: &mut self.crew.recorder.borrow_mut(),
        };
        self.callbacks[phase].call(&mut run, hook)
    }

    fn kept_steps(&self) -> Option<u64> {
        self.course.kept.as_ref().map(|(steps, _)| *steps)
    }

    /// The one that has closed since the last call, which is shown too.
    fn closed_epoch(&mut self) -> Option<Epoch> {
        let epoch = self.crew.epochs.borrow().get(self.seen_epochs).cloned()?;
        self.seen_epochs += 1;
        self.crew.recorder.borrow_mut().show_epoch(&epoch);
        if epoch.audit.bad > 0 {
            self.crew.warn(super::display::bad_rows("the training data", epoch.audit.bad, &epoch.bad_places));
        }
        Some(epoch)
    }

    fn standing(&self) -> Standing {
        self.crew.training.pause.standing()
    }

    fn at_limit(&self) -> bool {
        self.crew.training.plan.settings.max_steps.is_some_and(|most| self.standing().steps >= most)
    }

    fn has_run_its_length(&self) -> bool {
        let (now, plan) = (self.standing(), &self.crew.training.plan);
        now.cursor.epoch >= plan.end_epoch()
            || plan.settings.steps.is_some_and(|steps| now.steps - plan.origin.steps >= steps)
    }

    fn phase_is_over(&self) -> bool {
        self.course.stopped_by.is_some() || self.has_run_its_length() || self.at_limit()
    }
}

fn base_rate(crew: &Crew) -> f64 {
    crew.training.plan.settings.lr.unwrap_or(crew.trainer.phases[crew.phase()].recipe.main().learning_rate())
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
