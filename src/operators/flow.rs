//! One worker's training scope, and what its operators share.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use timely::dataflow::Scope;

use super::control::Control;
use super::credit::Gates;
use super::epoch_plans::EpochPlans;
use super::feedback_loop::FeedbackLoop;
use super::replay::ReplayCheck;
use super::stream::Time;
use crate::audit::{EpochTracker, Ledger};
use crate::cluster::WorkerContext;
use crate::data::JoinRecord;
use crate::nn::Weights;
use crate::plan::{DataflowSpec, Purpose};
use crate::state::{OperatorStates, TimeUnit};
use crate::step::{Engine, Updater};
use crate::{Error, Result};

const LONGEST_BURST: usize = 16;

/// One worker's part of a training dataflow. Every operator takes it.
#[doc(alias = "context", alias = "scope")]
pub struct Flow<'scope> {
    pub(super) scope: Scope<'scope, Time>,
    pub(super) spec: DataflowSpec,
    pub(super) worker: WorkerContext,
    pub(super) ledger: Ledger,
    pub(super) gates: Rc<Gates>,
    pub(super) tracker: Rc<RefCell<EpochTracker>>,
    pub(super) control: Rc<Control>,
    /// `forward_backward` sets the weights.
    pub(super) weights: OnceCell<Weights>,
    /// `allreduce` sets the updater.
    pub(super) updater: OnceCell<Arc<Mutex<Updater>>>,
    /// The model's operator sets the engine, so that a driver can run the model during a pause.
    pub(super) engine: OnceCell<Engine>,
    pub(super) states: Rc<OperatorStates>,
    pub(super) plans: Rc<EpochPlans>,
    /// The model's operator closes these loops.
    pub(super) loops: RefCell<Vec<FeedbackLoop<'scope>>>,
    pub(super) joins: RefCell<Vec<JoinRecord>>,
    pub(super) replay: Rc<ReplayCheck>,
    pub(super) has_user_code: Cell<bool>,
    last_wired: Cell<Wired>,
    stages: Cell<usize>,
}

/// The operators whose order is fixed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wired {
    Nothing,
    Partition,
    Pack,
    ShuffleBuffer,
    Batch,
    ForwardBackward,
}

impl<'scope> Flow<'scope> {
    pub(super) fn new(scope: Scope<'scope, Time>, spec: DataflowSpec) -> Self {
        let worker = WorkerContext::of(scope.worker());
        let ledger = Ledger::new(spec.plan.manifest.clone(), spec.has_driver);
        if let Some(checkpoint) = spec.checkpoint()
            && scope.index() == 0
        {
            ledger.restore(spec.first_state().cursor.epoch, checkpoint.state.ledger.clone());
        }
        let gates = Rc::new(Gates::default());
        let tracker = Rc::new(RefCell::new(EpochTracker::new(&spec, &worker.group)));
        let control = Rc::new(Control::new(&spec, gates.clone(), tracker.clone()));
        Self {
            plans: Rc::new(EpochPlans::new(spec.plan.clone())),
            replay: Rc::new(ReplayCheck::new(&spec, &worker, control.clone())),
            loops: RefCell::default(),
            joins: RefCell::default(),
            has_user_code: Cell::new(false),
            control,
            scope,
            spec,
            worker,
            ledger,
            gates,
            tracker,
            weights: OnceCell::new(),
            updater: OnceCell::new(),
            engine: OnceCell::new(),
            states: Rc::default(),
            last_wired: Cell::new(Wired::Nothing),
            stages: Cell::new(0),
        }
    }

    /// Returns the ledger, in which your own operator declares the rows that it drops or adds.
    ///
    /// Calling this also tells the flow that the number of rows may change. Schedules then measure an
    /// epoch's [progress](crate::optim::schedule::Progress::epochs) in source rows rather than in batches.
    pub fn ledger(&self) -> Ledger {
        self.gates.note_row_changer();
        self.ledger.clone()
    }

    /// Returns false in a dataflow that evaluates, predicts or fits.
    pub fn is_training(&self) -> bool {
        self.spec.purpose == Purpose::Train
    }

    pub(super) fn or_abort<T>(&self, result: Result<T>) -> T {
        self.worker.supervisor.or_abort(result)
    }

    /// Records that `operator` is wired. The run fails unless it comes straight after one of `after`.
    pub(super) fn check_order(&self, operator: Wired, after: &[Wired]) {
        if !after.contains(&self.last_wired.replace(operator)) {
            self.or_abort(Err(miswired()))
        }
    }

    /// Whether the chunks here are whole blocks, and so the same in every epoch.
    pub(super) fn carries_blocks(&self) -> bool {
        self.last_wired.get() == Wired::Partition && self.spec.plan.settings.sampler.is_none()
    }

    /// Returns what the second part of the timestamps counts here.
    pub(super) fn time_unit(&self) -> TimeUnit {
        match self.last_wired.get() {
            Wired::Nothing | Wired::Partition | Wired::Pack => TimeUnit::Windows,
            Wired::ShuffleBuffer => TimeUnit::Sections,
            Wired::Batch | Wired::ForwardBackward => TimeUnit::Steps,
        }
    }

    /// Whether the model has been wired, after which no stage can follow.
    pub(super) fn has_model(&self) -> bool {
        self.last_wired.get() == Wired::ForwardBackward
    }

    /// Notes that the rows pass through code of the user's, which a resume must not take on trust.
    pub(crate) fn note_user_code(&self) {
        self.has_user_code.set(true);
    }

    /// Has worker 0 show a warning that all workers would give.
    pub(super) fn warn(&self, warning: String) {
        if self.scope.index() == 0 {
            self.worker.warnings.raise(warning);
        }
    }

    /// Returns the most threads for a stage: the worker's share of the cores, or its readers if those are more.
    pub(super) fn stage_threads(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        cores.div_ceil(self.worker.group.topology.workers_on_host).max(self.spec.plan.readers() as usize)
    }

    /// Returns how many sections or batches are sent at once, and how many steps end before Timely hears of them.
    /// Each time costs a few messages to every process, so a larger cluster does it less often.
    pub(super) fn burst(&self) -> usize {
        (self.worker.group.topology.processes / 2).clamp(1, LONGEST_BURST)
    }

    /// Returns the number of a new stage, counted from 0.
    pub(super) fn next_stage(&self) -> usize {
        self.stages.replace(self.stages.get() + 1)
    }
}

pub(super) fn miswired() -> Error {
    Error::settings(
        "wire partition, shuffle_buffer, batch, forward_backward and allreduce in that order, once each, and any pack before the shuffle",
    )
}
