//! Runs the model on this worker's micro-batches, one step at a time, on compute threads.
//!
//! Each run of samples at a timestamp is a micro-batch, and its rank is its place among them. A
//! step starts when the one before has changed all weights, so no weight changes under a pass.
//! Every worker takes part in every step, with or without rows of its own.

mod engine;
mod feeder;
mod rounds;
mod score;
mod stepper;
mod summary;
mod turns;

use std::sync::{Arc, Mutex};

use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use self::engine::{Engine, Stepped};
pub(crate) use self::score::Scores;
use self::stepper::Stepper;
pub(super) use self::summary::{Control, Summary};
use super::allreduce::Updater;
use super::census::{Census, census};
use super::flow::Link;
use super::stash::{earliest, time_of};
use super::{Flow, SampleStream, Step, Time, refusal};
use crate::cluster::Group;
use crate::nn::{Factory, Model, Placement, Vars, Weights, name_matches};
use crate::{Error, Result};

/// The model, on a stream from `batch`.
pub trait ForwardBackward<'scope>: super::sealed::Sealed {
    /// Computes each micro-batch's gradient with the model that `build` makes.
    ///
    /// `build` is called several times, and must declare the same parameters each time.
    fn forward_backward<M: Model>(
        self,
        flow: &Flow<'scope>,
        build: impl Fn(&Vars) -> Result<M> + Send + Sync + 'static,
    ) -> Gradients<'scope>;
}

/// The model on its batches, which has yet to be told where its gradients go.
#[must_use = "gradients must go on to `allreduce`"]
pub struct Gradients<'scope> {
    batches: StreamVec<'scope, Time, Census>,
    factory: Factory,
    pub(crate) weights: Weights,
    pub(super) placement: Placement,
    pub(super) group: Arc<Group>,
}

impl<'scope> ForwardBackward<'scope> for SampleStream<'scope> {
    fn forward_backward<M: Model>(
        self,
        flow: &Flow<'scope>,
        build: impl Fn(&Vars) -> Result<M> + Send + Sync + 'static,
    ) -> Gradients<'scope> {
        flow.link(Link::ForwardBackward, &[Link::Batch]);
        let (worker, topology, settings) = (flow.scope.index(), flow.process.topology, &flow.plan.settings);
        let device =
            flow.or_abort(settings.device.device(topology.earlier_on_host + worker % topology.workers));
        let group = Arc::new(flow.or_abort(Group::new(&flow.process, worker, &flow.topic("steps"))));
        let factory = Factory::new(build, flow.plan.key(), flow.plan.fitted.clone());
        let weights = flow.process.share(&flow.topic("model"), || initial_weights(flow, &factory));
        let weights = flow.or_abort(weights.map_err(|error| error.within("building the model")));
        let _ = flow.weights.set(weights.clone());
        Gradients {
            batches: census(self),
            factory,
            weights,
            placement: Placement { worker, device, precision: settings.precision },
            group,
        }
    }
}

/// Process 0's initial weights, on every process.
fn initial_weights(flow: &Flow, factory: &Factory) -> Result<Weights> {
    let (process, settings) = (&flow.process, &flow.plan.settings);
    if let Some(weights) = &flow.plan.weights {
        return Ok(weights.clone());
    }
    crate::device::keep_freed_memory();
    let weights = Weights::new(factory, flow.scope.peers())?;
    if let Some(checkpoint) = &flow.plan.resume {
        weights
            .load_whole(&checkpoint.weights, |problem| refusal(format!("in the checkpoint, {problem}")))?;
        return Ok(weights);
    }
    if process.topology.process == 0 {
        let is_new = |name: &str| settings.new_weights.iter().any(|pattern| name_matches(pattern, name));
        weights.draw_tables(|name| settings.init_weights.is_none() || is_new(name));
        match &settings.init_weights {
            Some(file) if settings.takes_whole_model => weights.load_trained(file)?,
            Some(file) => weights.load(file, &settings.new_weights)?,
            None => {}
        }
    }
    if process.topology.processes > 1 {
        let shapes = weights.shapes().enumerate();
        let shapes =
            shapes.map(|(at, (name, shape))| (format!("tensor {at}"), format!("{name:?} {shape:?}")));
        process.agree(&flow.topic("shapes"), &shapes.collect::<Vec<_>>())?;
        let own = if process.topology.process == 0 { weights.encode()?.concat() } else { Vec::new() };
        weights.load_safetensors(
            &process.all_gather(&flow.topic("weights"), own.into())?[0],
            &[],
            Error::data,
        )?;
    }
    Ok(weights)
}

impl<'scope> Gradients<'scope> {
    /// With no `updater` the model is only applied. `each` sees each step on Timely's thread.
    pub(super) fn steps(
        self,
        flow: &Flow<'scope>,
        updater: Option<Arc<Mutex<Updater>>>,
        mut each: impl FnMut(&Stepped) -> Result<()> + 'static,
    ) -> StreamVec<'scope, Time, Step> {
        let (process, pause) = (flow.process.clone(), flow.pause.clone());
        self.batches.unary_frontier(Pipeline, "ForwardBackward", |_, info| {
            let waker = flow.scope.worker().sync_activator_for(info.address.to_vec());
            let engine = flow.or_abort(Engine::new(
                flow,
                (self.factory, self.weights),
                self.placement,
                self.group,
                updater,
            ));
            let mut stepper =
                flow.or_abort(Stepper::new(flow, engine, waker, flow.scope.activator_for(info.address)));
            move |(input, frontier), output| {
                input.for_each(|message, batches| {
                    batches
                        .drain(..)
                        .for_each(|batch| stepper.push(batch, message.delayed(&time_of(&message), 0)));
                });
                if let Some((time, stepped)) = stepper.advance(earliest(frontier)) {
                    process.or_abort(each(&stepped).and_then(|()| pause.observe(&stepped.step)));
                    output.session(&time).give_container(&mut vec![stepped.step]);
                }
            }
        })
    }
}
