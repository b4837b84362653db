//! Reads what a checkpoint needs out of one worker's operators, while training is paused.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use super::control::Control;
use super::flow::Flow;
use crate::Result;
use crate::audit::{EpochTracker, Ledger};
use crate::cluster::CommThread;
use crate::plan::Plan;
use crate::state::{DataflowState, PhaseStart, StateDestination, StateShard};
use crate::step::Updater;

pub(crate) struct StateReader {
    plan: Plan,
    phase_start: PhaseStart,
    control: Rc<Control>,
    ledger: Ledger,
    tracker: Rc<RefCell<EpochTracker>>,
    updater: Option<Arc<Mutex<Updater>>>,
}

impl StateReader {
    /// All of the flow's operators must be wired.
    pub(super) fn new(flow: &Flow) -> Self {
        Self {
            plan: flow.spec.plan.clone(),
            phase_start: flow.spec.phase_start,
            control: flow.control.clone(),
            ledger: flow.ledger.clone(),
            tracker: flow.tracker.clone(),
            updater: flow.updater.get().cloned(),
        }
    }

    /// Returns the state that only this worker has.
    pub(crate) fn shard(&self, destination: StateDestination) -> Result<StateShard> {
        let cursor = self.control.state().cursor;
        let finished_blocks: BTreeSet<_> = match cursor.window as usize {
            0 => BTreeSet::new(),
            count => self.plan.windows(cursor.epoch).into_iter().take(count).flatten().collect(),
        };
        let optimizer = match &self.updater {
            Some(updater) => updater.lock().unwrap().state(destination)?,
            None => Vec::new(),
        };
        Ok(StateShard { optimizer, ledger: self.ledger.save(cursor.epoch, &finished_blocks) })
    }

    /// Frees the gradients and the optimizer's state of a dataflow that has ended, so that the next one's do
    /// not come on top. Returns what the next one takes over.
    pub(crate) fn release(&mut self) -> Option<Arc<CommThread>> {
        self.updater.take()?.lock().unwrap().comm.clone()
    }

    /// Returns the state that all workers have in common.
    pub(crate) fn common(&self) -> DataflowState {
        let train = self.control.state();
        let totals = self.tracker.borrow().so_far(train.cursor.epoch);
        DataflowState { phase_start: self.phase_start, train, totals, ..DataflowState::default() }
    }
}
