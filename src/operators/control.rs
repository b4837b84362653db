//! The interface between a driver and one worker's dataflow: commands go in, and steps and epochs come out.
//!
//! With a driver, training pauses on every worker at the start, when an epoch has passed its audit, and
//! after a step for which any worker has voted to pause. The votes travel with the step's losses, so a
//! step with nothing due costs no message. Without a driver, training never pauses.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use timely::scheduling::Activator;

use super::credit::Gates;
use crate::audit::EpochTracker;
use crate::plan::DataflowSpec;
use crate::state::{Epoch, PhaseStart, Step, TrainState};
use crate::step::{Outcome, Votes};

/// What a paused dataflow is to do. All workers must get the same.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Train until `pause_at`, with every learning rate multiplied by `rate_factor`.
    Resume { rate_factor: f64, pause_at: PauseTrigger },
    /// Declare the rows in flight as untrained, and end.
    Stop,
}

pub(crate) enum Event {
    Step(Step),
    /// Some process got SIGINT or SIGTERM during the last step.
    Interrupted,
    /// An epoch has passed its audit.
    Epoch(Epoch),
}

/// Training pauses after the first step that reaches any of these limits.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct PauseTrigger {
    /// A number of steps, counted over the whole run.
    pub(crate) steps: Option<u64>,
    /// A number of epochs, counted within the phase.
    pub(crate) epochs: Option<f64>,
    /// A time on process 0's clock. The other processes learn of it through that process's votes.
    #[serde(skip)]
    pub(crate) time: Option<Instant>,
}

impl PauseTrigger {
    pub(crate) fn is_due(&self, now: &TrainState) -> bool {
        self.steps.is_some_and(|steps| now.steps >= steps)
            || self.epochs.is_some_and(|epochs| now.epochs >= epochs)
            || self.time.is_some_and(|time| Instant::now() >= time)
    }
}

pub(crate) struct Control {
    has_driver: bool,
    phase_start: PhaseStart,
    /// Without a driver, the dataflow stops itself when the run has taken this many steps.
    step_limit: Option<u64>,
    gates: Rc<Gates>,
    tracker: Rc<RefCell<EpochTracker>>,
    state: Cell<TrainState>,
    /// Whether this dataflow has taken a step in the state's epoch.
    epoch_has_begun: Cell<bool>,
    is_paused: Cell<bool>,
    rate_factor: Cell<f64>,
    pause_at: Cell<PauseTrigger>,
    /// The operators to activate after a command.
    waiters: RefCell<Vec<Activator>>,
    /// The driver empties this queue whenever it has stepped the worker.
    events: RefCell<VecDeque<Event>>,
}

/// The driver's side.
impl Control {
    pub(crate) fn send(&self, command: Command) {
        match command {
            Command::Resume { rate_factor, pause_at } => {
                self.rate_factor.set(rate_factor);
                self.pause_at.set(pause_at);
            }
            Command::Stop => self.stop(),
        }
        self.is_paused.set(false);
        self.waiters.borrow().iter().for_each(Activator::activate);
    }

    pub(crate) fn next_event(&self) -> Option<Event> {
        self.events.borrow_mut().pop_front()
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused.get()
    }

    pub(crate) fn state(&self) -> TrainState {
        self.state.get()
    }

    /// Leaves time that was not spent on training out of the epoch's.
    pub(crate) fn exclude_time(&self, time: Duration) {
        self.tracker.borrow_mut().exclude(time);
    }
}

/// The operators' side.
impl Control {
    pub(super) fn new(spec: &DataflowSpec, gates: Rc<Gates>, tracker: Rc<RefCell<EpochTracker>>) -> Self {
        Self {
            has_driver: spec.has_driver,
            phase_start: spec.phase_start,
            step_limit: spec.plan.settings.last_step(&spec.phase_start),
            gates,
            tracker,
            state: Cell::new(spec.first_state()),
            epoch_has_begun: Cell::new(false),
            is_paused: Cell::new(spec.has_driver),
            rate_factor: Cell::new(1.0),
            pause_at: Cell::default(),
            waiters: RefCell::default(),
            events: RefCell::default(),
        }
    }

    pub(super) fn activate_on_command(&self, operator: Activator) {
        self.waiters.borrow_mut().push(operator);
    }

    /// Whether a step of `epoch` may start, or that epoch may close.
    pub(super) fn allows(&self, epoch: u64) -> bool {
        !self.has_driver || (!self.is_paused() && epoch <= self.state().cursor.epoch)
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.gates.stopped_after().is_some()
    }

    pub(super) fn rate_factor(&self) -> f64 {
        self.rate_factor.get()
    }

    /// Returns how this worker votes at the end of the step that leads to `after`.
    pub(super) fn vote(&self, after: TrainState) -> Arc<dyn Fn() -> Votes + Send + Sync> {
        if !self.has_driver {
            return Arc::new(Votes::default);
        }
        let pause_at = self.pause_at.get();
        Arc::new(move || Votes { pause: pause_at.is_due(&after), interrupted: crate::device::interrupted() })
    }

    pub(super) fn step_ended(&self, outcome: &Outcome) {
        let Votes { pause, interrupted } = outcome.votes;
        self.state.set(outcome.after);
        self.epoch_has_begun.set(true);
        if self.has_driver {
            let mut events = self.events.borrow_mut();
            events.push_back(Event::Step(outcome.step.clone()));
            events.extend(interrupted.then_some(Event::Interrupted));
            self.is_paused.set(pause || interrupted);
        }
        self.stop_at_limit();
    }

    pub(super) fn epoch_ended(&self, epoch: &Epoch) {
        if !self.has_driver {
            return;
        }
        self.events.borrow_mut().push_back(Event::Epoch(epoch.clone()));
        if self.gates.stopped_after().is_none() {
            self.state.set(self.state().at_start_of(epoch.epoch + 1, &self.phase_start));
            self.epoch_has_begun.set(false);
            self.is_paused.set(true);
            self.tracker.borrow_mut().set_waits_for_data(false);
        }
    }

    /// Stops a dataflow without a driver, if it has reached its limit on steps.
    pub(super) fn stop_at_limit(&self) {
        if !self.has_driver && self.is_at_limit(&self.state()) {
            self.stop();
        }
    }

    pub(super) fn is_at_limit(&self, state: &TrainState) -> bool {
        self.step_limit.is_some_and(|limit| state.steps >= limit)
    }

    fn stop(&self) {
        self.gates.stop(self.state().cursor.epoch + u64::from(self.epoch_has_begun.get()));
    }
}
