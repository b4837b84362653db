//! Builds a training dataflow: the nested scope, the caller's operators in it, and the audit around them.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use timely::dataflow::operators::vec::Filter;
use timely::dataflow::operators::{Inspect, Leave};
use timely::dataflow::{Scope, StreamVec};

use super::audit::audit;
use super::control::Control;
use super::flow::{Flow, miswired};
use super::state_reader::StateReader;
use super::stream::Time;
use crate::cluster::WorkerContext;
use crate::nn::Weights;
use crate::plan::{DataflowSpec, Plan, Purpose};
use crate::state::{Epoch, Step};

/// What [`Flow::build`] gives back.
#[non_exhaustive]
pub struct Outputs<'scope> {
    /// A record for each epoch, on every worker, once its audit has passed.
    pub epochs: StreamVec<'scope, u64, Epoch>,
    /// This process's copy of the model.
    pub weights: Weights,
}

/// A dataflow as the crate's own callers get it.
pub(crate) struct Dataflow<'scope> {
    pub(crate) epochs: StreamVec<'scope, u64, Epoch>,
    /// A fit pass has no model, and so no weights.
    pub(crate) weights: Option<Weights>,
    pub(crate) control: Rc<Control>,
    pub(crate) state: StateReader,
}

impl<'scope> Flow<'scope> {
    /// Adds a training dataflow to a scope of epochs. `wire` connects the operators, from
    /// [`partition`](Self::partition) to [`allreduce`](super::Allreduce::allreduce), and the audit
    /// is added around them.
    ///
    /// It takes no checkpoints. [`Plan::train`] runs the same operators with those, evaluation and logs.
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
        let spec = DataflowSpec::new(plan.clone(), Purpose::Train, Arc::default());
        let Dataflow { epochs, weights, .. } = build_dataflow(scope, spec, Box::new(wire));
        let weights = WorkerContext::of(scope.worker()).supervisor.or_abort(weights.ok_or_else(miswired));
        Outputs { epochs, weights }
    }
}

type Wire<'a> = Box<dyn for<'inner> FnOnce(&Flow<'inner>) -> StreamVec<'inner, Time, Step> + 'a>;

/// `wire` is boxed so that the nested scope and the audit are compiled only once.
pub(crate) fn build_dataflow<'scope>(
    scope: Scope<'scope, u64>,
    spec: DataflowSpec,
    wire: Wire,
) -> Dataflow<'scope> {
    let owns_weights = spec.weights.is_none();
    let (steps, weights, state, inputs) = scope.scoped::<Time, _, _>("Training", |inner| {
        let flow = Flow::new(inner, spec);
        let DataflowSpec { plan, purpose, .. } = &flow.spec;
        flow.or_abort(plan.check().and_then(|()| plan.check_mixture()));
        flow.or_abort(flow.worker.group.check_equal(|| plan.facts(purpose)));
        // The audit needs only the frontier, and every record that leaves a scope is announced to all workers.
        let steps = wire(&flow).filter(|_| false).leave(scope);
        flow.warn_of_unused_states();
        flow.or_abort(super::join::check_join_count(&flow));
        // The initial weights have just been sent, and are no part of the first epoch's traffic.
        flow.control.exclude_time(Duration::ZERO);
        (steps, flow.weights.get().cloned(), StateReader::new(&flow), super::audit::Inputs::of(&flow))
    });
    let trained = if owns_weights { weights.clone() } else { None };
    let steps = steps.inspect_core(move |event| {
        if let (Err([]), Some(weights)) = (event, &trained) {
            weights.finish();
        }
    });
    let control = inputs.control.clone();
    Dataflow { epochs: audit(steps, inputs), weights, control, state }
}
