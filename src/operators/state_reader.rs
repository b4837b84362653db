//! Reads what a checkpoint or a callback needs out of one worker's operators, while training is paused.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use super::control::Control;
use super::flow::Flow;
use super::replay::ReplayCheck;
use crate::Result;
use crate::audit::{EpochTracker, Ledger};
use crate::cluster::CommThread;
use crate::data::JoinRecord;
use crate::state::{DataflowState, OperatorStates, PhaseStart, StateDestination, StateShard, StateSlice};
use crate::step::{Engine, Updater};

pub(crate) struct StateReader {
    phase_start: PhaseStart,
    control: Rc<Control>,
    ledger: Ledger,
    tracker: Rc<RefCell<EpochTracker>>,
    states: Rc<OperatorStates>,
    replay: Rc<ReplayCheck>,
    pub(crate) joins: Vec<JoinRecord>,
    updater: Option<Arc<Mutex<Updater>>>,
    engine: Option<Engine>,
}

impl StateReader {
    /// All of the flow's operators must be wired.
    pub(super) fn new(flow: &Flow) -> Self {
        Self {
            phase_start: flow.spec.phase_start,
            control: flow.control.clone(),
            ledger: flow.ledger.clone(),
            tracker: flow.tracker.clone(),
            states: flow.states.clone(),
            replay: flow.replay.clone(),
            joins: flow.joins.borrow().clone(),
            updater: flow.updater.get().cloned(),
            engine: flow.engine.get().cloned(),
        }
    }

    /// Returns the state that only this worker has.
    pub(crate) fn shard(&self, destination: StateDestination) -> Result<StateShard> {
        let cursor = self.control.state().cursor;
        let optimizer = match &self.updater {
            Some(updater) => updater.lock().unwrap().state(destination)?,
            None => Vec::new(),
        };
        Ok(StateShard {
            optimizer,
            ledger: self.ledger.save(cursor.epoch, cursor.window),
            operators: self.states.snapshot(cursor)?,
        })
    }

    /// Returns this worker's part of the averaged weights.
    pub(crate) fn averages(&self) -> Result<Vec<StateSlice>> {
        self.updater.as_ref().map_or(Ok(Vec::new()), |updater| updater.lock().unwrap().averages())
    }

    /// Returns what runs the model on this worker.
    pub(crate) fn engine(&self) -> &Engine {
        self.engine.as_ref().expect("a training dataflow has a model")
    }

    /// Frees the gradients and the optimizer's state of a dataflow that has ended, so that the next one's do
    /// not come on top. Returns what the next one takes over.
    pub(crate) fn release(&mut self) -> Option<Arc<CommThread>> {
        self.engine = None;
        self.updater.take()?.lock().unwrap().comm.clone()
    }

    /// Returns the state that all workers have in common.
    pub(crate) fn common(&self) -> DataflowState {
        let train = self.control.state();
        let totals = self.tracker.borrow().so_far(train.cursor.epoch);
        DataflowState {
            phase_start: self.phase_start,
            train,
            totals,
            section: self.replay.at(train.cursor),
            joins: self.joins.clone(),
            operator_types: self.states.types.borrow().clone(),
            ..DataflowState::default()
        }
    }
}
