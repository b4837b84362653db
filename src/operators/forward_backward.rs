//! Runs the model on this worker's micro-batches, one step at a time, on compute threads.
//!
//! Each chunk of samples at a timestamp is a micro-batch. A step starts when the one before has updated this
//! process's shards, and the model waits for the others as it needs them. Every worker takes part in every step, with or without rows of its own.

use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use super::flow::{Flow, Wired};
use super::row_counts::{RowCounts, count_rows};
use super::stash::{earliest, time_of};
use super::stepper::Stepper;
use super::stream::{SampleStream, Sealed, Time};
use crate::Result;
use crate::nn::{Factory, Model, Vars};
use crate::state::Step;
use crate::step::{StepContext, StepOutput};

/// The model, on a stream from `batch`.
pub trait ForwardBackward<'scope>: Sealed {
    /// Computes each micro-batch's gradient with the model that `build` makes.
    ///
    /// `build` is called several times, and must declare the same parameters each time.
    fn forward_backward<M: Model>(
        self,
        flow: &Flow<'scope>,
        build: impl Fn(&Vars) -> Result<M> + Send + Sync + 'static,
    ) -> Gradients<'scope>;
}

/// A model and its batches, which have yet to be given to [`allreduce`](super::Allreduce::allreduce).
///
/// This is no stream. Gradients travel beside Timely, so that they can leave during the backward pass. The
/// [recipe](crate::optim::Recipe::gradient_stage) has the stages that they pass through.
#[doc(alias = "backward")]
#[must_use = "gradients must go on to `allreduce`"]
pub struct Gradients<'scope> {
    batches: StreamVec<'scope, Time, RowCounts>,
    pub(crate) context: StepContext,
}

impl Sealed for Gradients<'_> {}

impl<'scope> ForwardBackward<'scope> for SampleStream<'scope> {
    fn forward_backward<M: Model>(
        self,
        flow: &Flow<'scope>,
        build: impl Fn(&Vars) -> Result<M> + Send + Sync + 'static,
    ) -> Gradients<'scope> {
        Gradients::new(self, flow, Factory::new(build, flow.spec.plan.key(), flow.spec.fitted.clone()))
    }
}

impl<'scope> Gradients<'scope> {
    fn new(batches: SampleStream<'scope>, flow: &Flow<'scope>, factory: Factory) -> Self {
        flow.check_order(Wired::ForwardBackward, &[Wired::Batch]);
        let context = flow.or_abort(StepContext::new(&flow.worker, &flow.spec, factory));
        let _ = flow.weights.set(context.weights.clone());
        Self { batches: count_rows(batches), context }
    }

    /// Builds the one operator that runs whole steps. It updates the weights if the flow has an updater.
    /// `inspect` sees each step on Timely's thread.
    pub(super) fn steps(
        self,
        flow: &Flow<'scope>,
        mut inspect: InspectStep,
    ) -> StreamVec<'scope, Time, Step> {
        let supervisor = flow.worker.supervisor.clone();
        let steps = self.batches.unary_frontier(Pipeline, "ForwardBackward", |_, info| {
            let mut stepper = flow.or_abort(Stepper::new(flow, self.context, info.address));
            move |(input, frontier), output| {
                input.for_each(|message, batches| {
                    for batch in batches.drain(..) {
                        stepper.push(batch, message.delayed(&time_of(&message), 0));
                    }
                });
                if let Some((time, ended)) = stepper.advance(earliest(frontier)) {
                    supervisor.or_abort(inspect(&ended));
                    output.session(&time).give_container(&mut vec![ended.outcome.step]);
                }
            }
        });
        let epochs = flow.spec.first_state().cursor.epoch..flow.spec.end_epoch();
        for open in flow.loops.take() {
            open.close(steps.clone(), epochs.clone(), flow.control.clone());
        }
        steps
    }
}

type InspectStep = Box<dyn FnMut(&StepOutput) -> Result<()>>;
