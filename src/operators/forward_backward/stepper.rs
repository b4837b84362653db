//! The sequence of steps on one worker: where each stands in the run.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, bounded};
use timely::dataflow::operators::Capability;
use timely::scheduling::{Activator, SyncActivator};

use super::engine::{Engine, Stepped, Task};
use super::feeder::Feeder;
use super::{Control, Summary};
use crate::operators::audit::Tracker;
use crate::operators::census::Census;
use crate::operators::checkpoint::Cursor;
use crate::operators::credit::{Credit, Gates};
use crate::operators::{Flow, Ledger, Origin, Pause, Settings, Standing, Time};
use crate::optim::schedule::Progress;
use crate::{Precision, Result};

pub(super) struct Stepper {
    waiting: VecDeque<(Census, Capability<Time>)>,
    /// It is held until the step has been taken in, so that no epoch closes before a stop in it is known.
    running: Option<Capability<Time>>,
    results: (Sender<Stepped>, Receiver<Stepped>),
    waker: Arc<SyncActivator>,
    engine: Arc<Engine>,
    feeder: Option<Feeder>,
    origin: Origin,
    settings: Settings,
    source_rows: u64,
    credit: Rc<Credit>,
    gates: Rc<Gates>,
    pause: Rc<Pause>,
    tracker: Rc<Tracker>,
    ledger: Ledger,
}

impl Stepper {
    pub(super) fn new(
        flow: &Flow,
        engine: Arc<Engine>,
        waker: SyncActivator,
        activator: Activator,
    ) -> Result<Self> {
        flow.pause.wake(activator);
        flow.pause.stop_at_limit();
        Ok(Self {
            waiting: VecDeque::new(),
            running: None,
            results: bounded(1),
            waker: Arc::new(waker),
            feeder: Feeder::new(flow, engine.placement.device)?,
            engine,
            origin: flow.plan.origin,
            settings: flow.plan.settings.clone(),
            source_rows: flow.plan.rows(),
            credit: flow.gates.upstream(),
            gates: flow.gates.clone(),
            pause: flow.pause.clone(),
            tracker: flow.tracker.clone(),
            ledger: flow.ledger.clone(),
        })
    }

    pub(super) fn push(&mut self, batch: Census, time: Capability<Time>) {
        self.waiting.push_back((batch, time));
    }

    /// Does what has become possible, and returns the step that has ended, if one has. `open` is the
    /// earliest time that may still arrive.
    pub(super) fn advance(&mut self, open: Time) -> Option<(Capability<Time>, Stepped)> {
        let ended = self
            .results
            .1
            .try_recv()
            .ok()
            .map(|stepped| (self.running.take().expect("a result has a step"), stepped));
        if let Some((_, Stepped { step, compute, communication, .. })) = &ended {
            self.tracker.add(step, *compute, *communication);
            self.ledger.settle(step.epoch, step.control.batch, step.skipped);
            self.pause.stepped(step.control);
        }
        if self.gates.stopped_after().is_some() {
            let runs = self.waiting.drain(..).flat_map(|(step, _)| step.own);
            runs.for_each(|run| self.ledger.untrained(&run.samples));
        }
        if self.running.is_none()
            && self.waiting.front().is_some_and(|(step, _)| self.pause.allows(step.time.0))
            && let Some((step, time)) = self.waiting.pop_front()
        {
            self.tracker.starve(false);
            let (task, results, waker) = (self.task(step), self.results.0.clone(), self.waker.clone());
            // Either fails only if the worker has ended.
            self.engine.start(task, move |stepped| drop((results.send(stepped), waker.activate())));
            self.running = Some(time);
        }
        if let Some((feeder, (next, _))) = self.feeder.as_mut().zip(self.waiting.front()) {
            feeder.anticipate(&next.own);
        }
        self.tracker.starve(self.running.is_none() && self.waiting.is_empty() && !self.pause.is_resting());
        self.credit.grant(
            self.running.as_ref().or(self.waiting.front().map(|(_, time)| time)).map_or(open, |time| **time),
        );
        ended
    }

    fn task(&mut self, mut step: Census) -> Task {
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
            loss_scale: now.loss_scale,
        };
        let logged = step.own.iter().filter(|_| self.settings.log_samples);
        let summary = Summary {
            phase: self.origin.phase,
            progress,
            rate_factor: self.pause.rate_factor(),
            scales_loss: self.engine.updater.is_some() && self.settings.precision == Precision::F16,
            rows: step.rows,
            sample_ids: logged.map(|run| (run.rank, run.samples.ids().to_vec())).collect(),
            control: Control { batch, after, ..Control::default() },
            ..Summary::default()
        };
        self.feeder.iter_mut().for_each(|feeder| feeder.hand_over(&mut step.own));
        Task { summary, own: step.own, holders: step.holders, agenda: self.pause.agenda() }
    }
}
