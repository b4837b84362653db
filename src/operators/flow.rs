//! One worker's training scope, and what its operators share.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;

use timely::dataflow::operators::{Inspect, Leave};
use timely::dataflow::{Scope, StreamVec};

use super::audit::{Books, Tracker};
use super::credit::Gates;

use super::{Epoch, Ledger, Pause, Plan, SampleStream, State, Step, Time, audit, partition};
use crate::cluster::Process;
use crate::nn::Weights;
use crate::{Error, Result};

/// One worker's part of a training dataflow. Every operator takes it.
pub struct Flow<'scope> {
    pub(super) scope: Scope<'scope, Time>,
    pub(super) plan: Plan,
    pub(super) process: Arc<Process>,
    pub(super) ledger: Ledger,
    pub(super) gates: Rc<Gates>,
    pub(super) tracker: Rc<Tracker>,
    pub(super) pause: Rc<Pause>,
    pub(super) weights: OnceCell<Weights>,
    reached: Cell<Link>,
    stages: Cell<usize>,
}

/// What [`Flow::build`] gives back.
#[non_exhaustive]
pub struct Outputs<'scope> {
    /// A record for each epoch, on every worker, once its audit has passed.
    pub epochs: StreamVec<'scope, u64, Epoch>,
    /// This process's copy of the model.
    pub weights: Weights,
    pub(crate) pause: Rc<Pause>,
}

/// The last of the fixed operators that has been wired.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Link {
    Nothing,
    Partition,
    ShuffleBuffer,
    Batch,
    ForwardBackward,
}

impl<'scope> Flow<'scope> {
    /// Adds a training dataflow to a scope of epochs. `wire` connects the operators, from
    /// [`partition`](Self::partition) to [`allreduce`](super::Allreduce::allreduce), and the audit
    /// is added around them.
    ///
    /// An error here or in any operator ends the run, and [`Cluster::execute`] returns it.
    ///
    /// # Panics
    /// If the worker was not started by [`Cluster::execute`], which is what ends the other
    /// workers when one fails.
    ///
    /// [`Cluster::execute`]: crate::Cluster::execute
    pub fn build(
        scope: Scope<'scope, u64>,
        plan: &Plan,
        wire: impl for<'inner> FnOnce(&Flow<'inner>) -> StreamVec<'inner, Time, Step>,
    ) -> Outputs<'scope> {
        let (epochs, weights, pause) = Self::assemble(scope, plan, wire);
        let process = Process::of(scope.worker()).expect("the flow was built");
        Outputs { epochs, weights: process.or_abort(weights.ok_or_else(miswired)), pause }
    }

    /// The same, for a dataflow that may have no model.
    pub(crate) fn assemble(
        scope: Scope<'scope, u64>,
        plan: &Plan,
        wire: impl for<'inner> FnOnce(&Flow<'inner>) -> StreamVec<'inner, Time, Step>,
    ) -> (StreamVec<'scope, u64, Epoch>, Option<Weights>, Rc<Pause>) {
        let process = Process::of(scope.worker()).expect("start the workers with Cluster::execute");
        let (ledger, gates) = (Ledger::new(plan.manifest.clone()), Rc::new(Gates::default()));
        let State { totals, ledger: entries, .. } =
            plan.resume.as_ref().map(|saved| saved.state.clone()).unwrap_or_default();
        let tracker = Rc::new(Tracker::new(plan, totals, &process));
        if scope.index() == 0 {
            ledger.restore(plan.cursor().epoch, entries);
        }
        let pause = Rc::new(Pause::new(plan, gates.clone(), ledger.clone(), tracker.clone()));
        let (steps, weights) = scope.scoped::<Time, _, _>("Training", |inner| {
            let flow = Flow {
                scope: inner,
                plan: plan.clone(),
                process: process.clone(),
                ledger: ledger.clone(),
                gates: gates.clone(),
                tracker: tracker.clone(),
                pause: pause.clone(),
                weights: OnceCell::new(),
                reached: Cell::new(Link::Nothing),
                stages: Cell::new(0),
            };
            flow.or_abort(plan.check());
            flow.agree("plan", || plan.terms());
            let steps = wire(&flow).leave(scope);
            (steps, flow.weights.get().cloned())
        });
        let trained = weights.clone().filter(|_| plan.weights.is_none());
        let steps = steps.inspect_core(move |event| {
            if event.is_err_and(<[u64]>::is_empty) {
                trained.iter().for_each(Weights::finish);
            }
        });
        let books = Books { ledger, gates, tracker, pause: pause.clone() };
        (audit::audit(steps, plan, &process, books), weights, pause)
    }

    /// Reads each epoch's blocks in that epoch's order, as fast as they are trained.
    pub fn partition(&self) -> SampleStream<'scope> {
        partition::partition(self)
    }

    /// Where your own operator declares the rows that it drops or adds.
    pub fn ledger(&self) -> Ledger {
        self.gates.expect_changes();
        self.ledger.clone()
    }

    pub(crate) fn trains(&self) -> bool {
        self.plan.trains()
    }

    pub(super) fn or_abort<T>(&self, result: Result<T>) -> T {
        self.process.or_abort(result)
    }

    /// Records that `link` is wired, which must come straight after one of `after`.
    pub(super) fn link(&self, link: Link, after: &[Link]) {
        if !after.contains(&self.reached.replace(link)) {
            self.or_abort(Err(miswired()))
        }
    }

    /// The number of a new stage, counted from 0.
    pub(super) fn next_stage(&self) -> usize {
        self.stages.replace(self.stages.get() + 1)
    }

    /// A name that all processes have for one thing of this dataflow.
    pub(super) fn topic(&self, name: &str) -> String {
        format!("{name} {:?}", self.scope.addr())
    }

    /// Ends the run unless all processes have the same named values.
    pub(super) fn agree(&self, name: &str, values: impl FnOnce() -> Vec<(String, String)>) {
        let topic = self.topic(name);
        self.or_abort(self.process.share(&topic, || self.process.agree(&topic, &values())));
    }
}

fn miswired() -> Error {
    Error::settings(
        "wire partition, shuffle_buffer, batch, forward_backward and allreduce in that order, once each",
    )
}
