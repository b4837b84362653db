//! The sequence of steps on one worker: where each stands in the run, and when to save or stop.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use timely::dataflow::operators::Capability;
use timely::scheduling::Activator;

use super::lane::Lanes;
use super::rounds::Rounds;
use super::step::{Addressed, Gradient, Running, Summary};
use crate::Result;
use crate::operators::census::Census;
use crate::operators::checkpoint::{Cursor, Saving};
use crate::operators::credit::{Credit, Gates};
use crate::operators::{Flow, Ledger, Settings, Time};
use crate::optim::schedule::Progress;

/// What is to happen after a step. Each worker's wishes travel with its gradient, and all act on
/// the union, so all act alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Control {
    /// The step's batch, counted within the epoch.
    pub(crate) batch: u64,
    /// After the step.
    pub(crate) cursor: Cursor,
    pub(crate) samples: u64,
    pub(crate) evaluates: bool,
    /// Worker 0 has somewhere to save.
    saves: bool,
    due: bool,
    pub(crate) interrupted: bool,
    /// Some parameter has a gradient.
    pub(crate) has_gradient: bool,
}

impl Control {
    pub(crate) fn join(self, other: Self) -> Self {
        let interrupted = self.interrupted || other.interrupted;
        Self {
            saves: self.saves || other.saves,
            due: self.due || other.due,
            interrupted,
            has_gradient: self.has_gradient || other.has_gradient,
            ..self
        }
    }

    pub(crate) fn checkpoints(&self) -> bool {
        self.saves && (self.due || self.interrupted)
    }
}

/// The right to send a step's gradient, and its calls.
pub(super) type Rights = [Capability<Time>; 2];

pub(super) struct Stepper {
    pub(super) waiting: VecDeque<(Census, Rights)>,
    /// Peers may be a step ahead.
    pub(super) rounds: BTreeMap<Time, Rounds>,
    running: Option<(Running, Rights)>,
    lanes: Lanes,
    steps: u64,
    samples: u64,
    /// The epoch of the last step, and the position after it.
    next: (u64, u64),
    settings: Settings,
    source_rows: u64,
    /// An evaluation is not cut short, lest its part be taken for the whole.
    trains: bool,
    saving: Option<Saving>,
    saved: Instant,
    credit: Rc<Credit>,
    gates: Rc<Gates>,
    ledger: Ledger,
    activator: Activator,
}

impl Stepper {
    pub(super) fn new(flow: &Flow, lanes: Lanes, activator: Activator) -> Self {
        let (settings, start) = (flow.plan.settings.clone(), flow.plan.start());
        if settings.max_steps.is_some_and(|most| most <= start.steps) {
            flow.gates.stop(start.cursor.epoch);
        }
        flow.gates.last_step.set(Control { evaluates: start.evaluates, ..Control::default() });
        flow.gates.paused.replace(start.evaluates.then(|| activator.clone()));
        Self {
            activator,
            waiting: VecDeque::new(),
            rounds: BTreeMap::new(),
            running: None,
            lanes,
            steps: start.steps,
            samples: start.samples,
            next: (start.cursor.epoch, start.position),
            settings,
            source_rows: flow.plan.rows(),
            trains: flow.trains(),
            saving: flow.plan.saving.clone().filter(|_| flow.scope.index() == 0),
            saved: Instant::now(),
            credit: flow.gates.upstream(),
            gates: flow.gates.clone(),
            ledger: flow.ledger.clone(),
        }
    }

    /// Does what has become possible. `open` is the earliest time that may still arrive.
    pub(super) fn advance(
        &mut self,
        open: Time,
        send: impl FnOnce(&Rights, Vec<Addressed>, Option<Gradient>),
    ) -> Result<()> {
        if self.gates.stopped_after().is_some() {
            let runs = self.waiting.drain(..).flat_map(|(step, _)| step.own);
            runs.for_each(|run| self.ledger.untrained(&run.samples));
        }
        if self.running.is_none()
            && self.gates.paused.borrow().is_none()
            && let Some((step, rights)) = self.waiting.pop_front()
        {
            self.rounds = self.rounds.split_off(&step.time);
            self.running = Some((self.start(step), rights));
        }
        let Some((running, rights)) = &mut self.running else {
            self.credit.grant(self.waiting.front().map_or(open, |(step, _)| step.time));
            return Ok(());
        };
        self.credit.grant(*rights[0]);
        let (calls, mut gradient) =
            running.advance(&mut self.lanes, self.rounds.entry(*rights[0]).or_default())?;
        if let Some(Gradient { summary: Summary { control, .. }, subtrees }) = &mut gradient {
            control.interrupted = self.trains && crate::device::interrupted();
            control.has_gradient = !subtrees.is_empty();
            control.saves = self.saving.is_some();
            control.due = self.saving.as_ref().is_some_and(|saving| {
                control.cursor.ends_epoch
                    || self.settings.max_steps == Some(self.steps + 1)
                    || saving.every_steps.is_some_and(|steps| (self.steps + 1).is_multiple_of(steps))
                    || saving.every.is_some_and(|time| self.saved.elapsed() >= time)
            });
        }
        send(rights, calls, gradient);
        Ok(())
    }

    /// The rights are held until now, so that no epoch closes before a stop in it is known.
    pub(super) fn finish(&mut self, control: Control) {
        self.steps += 1;
        self.gates.last_step.set(control);
        if control.checkpoints() {
            self.saved = Instant::now();
        }
        if control.interrupted || Some(self.steps) == self.settings.max_steps {
            self.gates.stop(self.next.0 + 1);
        }
        if control.evaluates && !control.interrupted {
            self.gates.paused.replace(Some(self.activator.clone()));
        }
        self.running = None;
    }

    fn start(&mut self, step: Census) -> Running {
        let ((epoch, batch), mark, batch_size) =
            (step.time, self.credit.mark(step.time), self.settings.batch_size);
        let (before, after) = if self.gates.rows_may_change() {
            (mark.source.0 / self.source_rows as f64, mark.source.1 / self.source_rows as f64)
        } else {
            let batches = self.source_rows.div_ceil(batch_size) as f64;
            (batch as f64 / batches, (batch + 1) as f64 / batches)
        };
        let (epochs, epochs_after) =
            (epoch as f64 + before, epoch as f64 + if mark.cursor.ends_epoch { 1.0 } else { after });
        let progress =
            Progress { steps: self.steps, samples: self.samples, epochs, epochs_after, batch_size };
        let position = if self.next.0 == epoch { self.next.1 } else { 0 };
        (self.next, self.samples) = ((epoch, position + step.rows), self.samples + step.rows);

        let cursor = Cursor { epoch, ..mark.cursor };
        // The margin keeps 0.3 / 0.1 from counting as less than 3.
        let passes =
            |interval: f64| (epochs / interval + 1e-9).floor() < (epochs_after / interval + 1e-9).floor();
        let evaluates = self.settings.eval_epochs.is_some_and(passes)
            || self.settings.eval_every.is_some_and(|steps| (self.steps + 1).is_multiple_of(steps));
        let control = Control { batch, cursor, evaluates, samples: self.samples, ..Control::default() };
        let summary = Summary { progress, position, rows: step.rows, control, ..Summary::default() };
        Running::new(step, summary, self.settings.log_samples)
    }
}
