//! The sequence of steps on one worker: where each stands in the run.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use timely::dataflow::operators::Capability;
use timely::scheduling::Activator;

use super::lane::Lanes;
use super::rounds::Rounds;
use super::step::{Addressed, Gradient, Running, Summary};
use crate::Result;
use crate::operators::census::Census;
use crate::operators::checkpoint::Cursor;
use crate::operators::credit::{Credit, Gates};
use crate::operators::{Flow, Ledger, Origin, Pause, Settings, Standing, Time};
use crate::optim::schedule::Progress;

/// What is to happen after a step. Each worker's wishes travel with its gradient, and all act on
/// the union, so all act alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Control {
    /// The step's batch, counted within the epoch.
    pub(crate) batch: u64,
    pub(crate) after: Standing,
    pub(crate) meets: bool,
    pub(crate) interrupted: bool,
    /// Some parameter has a gradient.
    pub(crate) has_gradient: bool,
}

impl Control {
    pub(crate) fn join(self, other: Self) -> Self {
        Self {
            meets: self.meets || other.meets,
            interrupted: self.interrupted || other.interrupted,
            has_gradient: self.has_gradient || other.has_gradient,
            ..self
        }
    }

    /// Counted over the whole run.
    pub(crate) fn step(&self) -> u64 {
        self.after.steps - 1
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
    origin: Origin,
    settings: Settings,
    source_rows: u64,
    /// Only a driver can act on a signal.
    driven: bool,
    credit: Rc<Credit>,
    gates: Rc<Gates>,
    pause: Rc<Pause>,
    ledger: Ledger,
}

impl Stepper {
    pub(super) fn new(flow: &Flow, lanes: Lanes, activator: Activator) -> Self {
        flow.pause.wake(activator);
        flow.pause.stop_at_limit();
        Self {
            waiting: VecDeque::new(),
            rounds: BTreeMap::new(),
            running: None,
            lanes,
            origin: flow.plan.origin,
            settings: flow.plan.settings.clone(),
            source_rows: flow.plan.rows(),
            driven: flow.plan.driven,
            credit: flow.gates.upstream(),
            gates: flow.gates.clone(),
            pause: flow.pause.clone(),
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
            && self.waiting.front().is_some_and(|(step, _)| self.pause.allows(step.time.0))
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
            control.interrupted = self.driven && crate::device::interrupted();
            control.has_gradient = !subtrees.is_empty();
            control.meets = self.pause.wants_to_meet(&control.after);
        }
        send(rights, calls, gradient);
        Ok(())
    }

    /// The rights are held until now, so that no epoch closes before a stop in it is known.
    pub(super) fn finish(&mut self, control: Control) {
        self.pause.stepped(control);
        self.running = None;
    }

    fn start(&self, step: Census) -> Running {
        let ((epoch, batch), mark, batch_size) =
            (step.time, self.credit.mark(step.time), self.settings.batch_size);
        let (before, after) = if self.gates.rows_may_change() {
            (mark.source.0 / self.source_rows as f64, mark.source.1 / self.source_rows as f64)
        } else {
            let batches = self.source_rows.div_ceil(batch_size) as f64;
            (batch as f64 / batches, (batch + 1) as f64 / batches)
        };
        let (now, whole) = (self.pause.standing(), (epoch - self.origin.epoch) as f64);
        let progress = Progress {
            steps: now.steps - self.origin.steps,
            samples: now.samples - self.origin.samples,
            epochs: whole + before,
            epochs_after: whole + if mark.cursor.ends_epoch { 1.0 } else { after },
            batch_size,
        };
        let position = if now.cursor.epoch == epoch { now.position } else { 0 };
        let after = Standing {
            steps: now.steps + 1,
            samples: now.samples + step.rows,
            epochs: progress.epochs_after,
            position: position + step.rows,
            cursor: Cursor { epoch, ..mark.cursor },
        };
        let summary = Summary {
            phase: self.origin.phase,
            progress,
            rate_factor: self.pause.rate_factor(),
            rows: step.rows,
            control: Control { batch, after, ..Control::default() },
            ..Summary::default()
        };
        Running::new(step, summary, self.settings.log_samples)
    }
}
