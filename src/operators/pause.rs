//! A driver's hold on training, for what happens between two steps.
//!
//! Training comes to rest on every worker at the start, after a step that any worker asked to meet
//! after, and when an epoch has passed its audit. Without a driver it never rests.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use timely::scheduling::Activator;

use super::audit::Tracker;
use super::checkpoint::{Keeping, Share, Standing, StatePart};
use super::credit::Gates;
use super::forward_backward::Control;
use super::{Ledger, Plan, State, Step};
use crate::Result;

/// A worker asks to meet after the step that reaches any of these.
#[derive(Clone, Copy, Default)]
pub(crate) struct Agenda {
    /// Over the whole run.
    pub(crate) steps: Option<u64>,
    /// Within the phase.
    pub(crate) epochs: Option<f64>,
    pub(crate) time: Option<Instant>,
}

impl Agenda {
    pub(crate) fn is_due(&self, now: &Standing) -> bool {
        self.steps.is_some_and(|steps| now.steps >= steps)
            || self.epochs.is_some_and(|epochs| now.epochs >= epochs)
            || self.time.is_some_and(|time| Instant::now() >= time)
    }
}

/// How training goes on. It must be the same on all workers.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Release {
    /// With every learning rate multiplied by this.
    Train(f64),
    Stop,
}

pub(crate) struct Pause {
    plan: Plan,
    gates: Rc<Gates>,
    ledger: Ledger,
    tracker: Rc<Tracker>,
    resting: Cell<bool>,
    standing: Cell<Standing>,
    /// Whether the standing's epoch has been worked on since the start.
    begun: Cell<bool>,
    rate_factor: Cell<f64>,
    agenda: Cell<Agenda>,
    /// The operators that wait for a release.
    waiters: RefCell<Vec<Activator>>,
    pub(super) optimizer_state: OnceCell<Box<SaveState>>,
    observer: OnceCell<Box<Observer>>,
}

type SaveState = dyn Fn(Keeping) -> Result<Vec<StatePart>>;
type Observer = dyn Fn(&Step) -> Result<()>;

impl Pause {
    pub(super) fn new(plan: &Plan, gates: Rc<Gates>, ledger: Ledger, tracker: Rc<Tracker>) -> Self {
        Self {
            plan: plan.clone(),
            gates,
            ledger,
            tracker,
            resting: Cell::new(plan.driven),
            standing: Cell::new(plan.standing()),
            begun: Cell::new(false),
            rate_factor: Cell::new(1.0),
            agenda: Cell::default(),
            waiters: RefCell::default(),
            optimizer_state: OnceCell::new(),
            observer: OnceCell::new(),
        }
    }

    pub(crate) fn is_resting(&self) -> bool {
        self.resting.get()
    }

    pub(crate) fn standing(&self) -> Standing {
        self.standing.get()
    }

    pub(crate) fn set_agenda(&self, agenda: Agenda) {
        self.agenda.set(agenda);
    }

    /// Has `observer` see each step before any rest that follows it.
    pub(crate) fn on_step(&self, observer: impl Fn(&Step) -> Result<()> + 'static) {
        let _ = self.observer.set(Box::new(observer));
    }

    /// Takes time that was not spent on training out of the epoch's.
    pub(crate) fn exclude(&self, time: Duration) {
        self.tracker.exclude(time);
    }

    pub(crate) fn release(&self, release: Release) {
        match release {
            Release::Train(factor) => self.rate_factor.set(factor),
            Release::Stop => self.stop(),
        }
        self.resting.set(false);
        self.waiters.borrow().iter().for_each(Activator::activate);
    }

    /// This worker's part of a checkpoint of this moment.
    pub(crate) fn share(&self, keeping: Keeping) -> Result<Share> {
        let cursor = self.standing().cursor;
        let passed: BTreeSet<_> = match cursor.window as usize {
            0 => BTreeSet::new(),
            count => {
                let windows = self.plan.order().windows(&self.plan.manifest.block_rows(), cursor.epoch);
                windows.into_iter().take(count).flatten().collect()
            }
        };
        let parts = self.optimizer_state.get().map_or(Ok(Vec::new()), |state| state(keeping))?;
        Ok(Share { parts, ledger: self.ledger.save(cursor.epoch, &passed) })
    }

    /// What all workers have in common at this moment.
    pub(crate) fn state(&self) -> State {
        let standing = self.standing();
        let totals = self.tracker.so_far(standing.cursor.epoch);
        State { origin: self.plan.origin, standing, totals, ..State::default() }
    }

    pub(super) fn wake(&self, operator: Activator) {
        self.waiters.borrow_mut().push(operator);
    }

    /// Whether a step of `epoch` may start, or the epoch close.
    pub(super) fn allows(&self, epoch: u64) -> bool {
        !self.plan.driven || (!self.is_resting() && epoch <= self.standing().cursor.epoch)
    }

    pub(super) fn rate_factor(&self) -> f64 {
        self.rate_factor.get()
    }

    /// `None` without a driver.
    pub(super) fn agenda(&self) -> Option<Agenda> {
        self.plan.driven.then(|| self.agenda.get())
    }

    pub(super) fn observe(&self, step: &Step) -> Result<()> {
        self.observer.get().map_or(Ok(()), |observer| observer(step))
    }

    pub(super) fn stepped(&self, control: Control) {
        self.standing.set(control.after);
        self.begun.set(true);
        self.resting.set(self.plan.driven && (control.meets || control.interrupted));
        self.stop_at_limit();
    }

    /// A driver does this itself.
    pub(super) fn stop_at_limit(&self) {
        if !self.plan.driven && self.plan.last_step().is_some_and(|last| self.standing().steps >= last) {
            self.stop();
        }
    }

    pub(super) fn audited(&self, epoch: u64) {
        if self.plan.driven && self.gates.stopped_after().is_none() {
            self.standing.set(self.standing().at_start_of(epoch + 1, &self.plan.origin));
            self.begun.set(false);
            self.resting.set(true);
            self.tracker.starve(false);
        }
    }

    fn stop(&self) {
        self.gates.stop(self.standing().cursor.epoch + u64::from(self.begun.get()));
    }
}
