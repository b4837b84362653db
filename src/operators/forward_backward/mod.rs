//! Runs the model on this worker's micro-batches, one step at a time, on compute threads.
//!
//! Each run of samples at a timestamp is a micro-batch, and its rank is its place among them. A
//! step starts when `allreduce` has reported the one before, so no weight changes under a pass.
//! Every worker emits one gradient for every step, with or without rows of its own.

mod lane;
mod rounds;
mod step;
mod stepper;

use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::core::feedback::Handle;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::operators::{ConnectLoop, Feedback};
use timely::progress::operate::FrontierInterest;

use self::lane::Lanes;
use self::step::Addressed;
pub(super) use self::step::{Gradient, Summary};
pub(super) use self::stepper::Control;
use self::stepper::Stepper;
use super::census::{Census, census};
use super::flow::Link;
use super::offload::Helper;
use super::stash::{earliest, time_of};
use super::{Flow, SampleStream, Time, refusal};

use crate::nn::{Factory, Model, Vars, Weights, name_matches};
use crate::{Error, Result};

/// The model, on a stream from `batch`.
pub trait ForwardBackward<'scope> {
    /// Computes each micro-batch's gradient with the model that `build` makes.
    ///
    /// `build` is called several times, and must declare the same parameters each time.
    fn forward_backward<M: Model>(
        self,
        flow: &Flow<'scope>,
        build: impl Fn(&Vars) -> Result<M> + Send + Sync + 'static,
    ) -> Gradients<'scope>;
}

/// The stream of gradients, and the way back for the weights.
#[must_use = "gradients must go on to `allreduce`"]
pub struct Gradients<'scope> {
    pub(super) stream: StreamVec<'scope, Time, Gradient>,
    pub(crate) weights: Weights,
    /// Takes what follows each step, once this process has the step's weights.
    pub(super) updated: Handle<'scope, Time, Vec<Control>>,
    /// Idle while weights are updated, and has libtorch's team of threads.
    pub(super) compute: Helper,
}

impl<'scope> ForwardBackward<'scope> for SampleStream<'scope> {
    fn forward_backward<M: Model>(
        self,
        flow: &Flow<'scope>,
        build: impl Fn(&Vars) -> Result<M> + Send + Sync + 'static,
    ) -> Gradients<'scope> {
        flow.link(Link::ForwardBackward, &[Link::Batch]);
        let factory = Factory::new(build, flow.plan.key(), flow.plan.fitted.clone());
        let weights = flow.process.share(&flow.topic("model"), || initial_weights(flow, &factory));
        let weights = flow.or_abort(weights.map_err(|error| error.within("building the model")));
        let _ = flow.weights.set(weights.clone());
        operator(census(self), flow, factory, weights)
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
    if process.layout.process == 0 {
        let is_new = |name: &str| settings.new_weights.iter().any(|pattern| name_matches(pattern, name));
        weights.draw_tables(|name| settings.init_weights.is_none() || is_new(name));
        match &settings.init_weights {
            Some(file) if settings.takes_whole_model => weights.load_trained(file)?,
            Some(file) => weights.load(file, &settings.new_weights)?,
            None => {}
        }
    }
    if process.layout.processes > 1 {
        let shapes = weights.shapes().enumerate();
        let shapes =
            shapes.map(|(at, (name, shape))| (format!("tensor {at}"), format!("{name:?} {shape:?}")));
        process.agree(&flow.topic("shapes"), &shapes.collect::<Vec<_>>())?;
        let own = if process.layout.process == 0 { weights.encode()?.concat() } else { Vec::new() };
        weights.load_safetensors(
            &process.all_gather(&flow.topic("weights"), own.into())?[0],
            &[],
            Error::data,
        )?;
    }
    Ok(weights)
}

fn operator<'scope>(
    steps: StreamVec<'scope, Time, Census>,
    flow: &Flow<'scope>,
    factory: Factory,
    weights: Weights,
) -> Gradients<'scope> {
    // The two loops lead to inputs that no output depends on, so they need not advance the time.
    let (updated, updates) = flow.scope.feedback::<Vec<Control>>((0, 0));
    let (called, calls) = flow.scope.feedback::<Vec<Addressed>>((0, 0));
    let mut builder = OperatorBuilder::new("ForwardBackward".to_owned(), flow.scope);
    let (mut gradients_out, stream) = builder.new_output();
    let (mut calls_out, calls_sent) = builder.new_output();
    let mut steps = builder.new_input(steps, Pipeline);
    let mut updates = builder.new_input_connection(updates, Pipeline, []);
    let to_peer = Exchange::new(|(peer, ..): &Addressed| *peer as u64);
    let mut calls = builder.new_input_connection(calls, to_peer, []);
    for input in [1, 2] {
        builder.set_notify_for(input, FrontierInterest::Never);
    }

    let waker = flow.scope.worker().sync_activator_for(builder.operator_info().address.to_vec());
    let lanes = Lanes::new(flow, factory, weights.clone(), waker);
    let (compute, process) = (lanes.first(), flow.process.clone());
    let mut stepper = Stepper::new(flow, lanes, flow.scope.activator_for(builder.operator_info().address));
    builder.build(move |_| {
        move |frontiers| {
            steps.for_each(|message, steps| {
                let rights = || [0, 1].map(|port| message.delayed(&time_of(&message), port));
                stepper.waiting.extend(steps.drain(..).map(|step| (step, rights())));
            });
            calls.for_each(|message, calls| {
                let rounds = stepper.rounds.entry(time_of(&message)).or_default();
                calls.drain(..).for_each(|(_, rank, call)| rounds.push(rank, call));
            });
            updates.for_each(|_, updates| updates.drain(..).for_each(|control| stepper.finish(control)));

            process.or_abort(stepper.advance(
                earliest(&frontiers[0]),
                |[gradient_time, call_time], mut calls, gradient| {
                    calls_out.activate().give(call_time, &mut calls);
                    gradients_out.activate().give(gradient_time, &mut Vec::from_iter(gradient));
                },
            ));
        }
    });
    calls_sent.connect_loop(called);
    Gradients { stream, weights, updated, compute }
}
