//! Runs the model on this worker's micro-batches, one step at a time, on compute threads.
//!
//! Each run of samples at a timestamp is a micro-batch, and its rank is its place among them. A
//! step starts when `allreduce` has reported the one before, so no weight changes under a pass.
//! Every worker emits one gradient for every step, with or without rows of its own.

mod lane;
mod rounds;
mod step;

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::core::feedback::Handle;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::operators::{Capability, ConnectLoop, Feedback};
use timely::progress::operate::FrontierInterest;

use self::lane::Lanes;
use self::rounds::Rounds;
use self::step::{Addressed, Running};
pub(super) use self::step::{Gradient, Summary};
use super::census::{Census, census};
use super::credit::Gates;
use super::flow::Link;
use super::offload::Helper;
use super::stash::{earliest, time_of};
use super::{Flow, Ledger, SampleStream, Time};
use crate::Result;
use crate::nn::{Factory, Model, Vars, Weights};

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
    pub(super) weights: Weights,
    /// Takes each step's time once this process has the step's weights.
    pub(super) updated: Handle<'scope, Time, Vec<()>>,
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
        let factory: Factory = Arc::new(move |vars| Ok(Box::new(build(vars)?)));
        let weights = flow.process.share(&flow.topic("model"), || initial_weights(flow, &factory));
        let weights = flow.or_abort(weights.map_err(|error| error.within("building the model")));
        let _ = flow.weights.set(weights.clone());
        operator(census(self), flow, factory, weights)
    }
}

/// Process 0's initial weights, on every process.
fn initial_weights(flow: &Flow, factory: &Factory) -> Result<Weights> {
    let (process, settings) = (&flow.process, &flow.plan.settings);
    crate::device::keep_freed_memory();
    let weights = Weights::new(factory, flow.plan.key(), process.layout.process, flow.scope.peers())?;
    if let Some(file) = settings.init_weights.as_ref().filter(|_| process.layout.process == 0) {
        weights.load(file, &settings.new_weights)?;
    }
    if process.layout.processes > 1 {
        let shapes = weights.shapes().enumerate();
        let shapes =
            shapes.map(|(at, (name, shape))| (format!("tensor {at}"), format!("{name:?} {shape:?}")));
        process.agree(&flow.topic("shapes"), &shapes.collect::<Vec<_>>())?;
        let own = if process.layout.process == 0 { weights.to_safetensors()? } else { Vec::new() };
        weights.load_safetensors(&process.all_gather(&flow.topic("weights"), own.into())?[0], &[])?;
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
    let (updated, updates) = flow.scope.feedback::<Vec<()>>((0, 0));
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
    let (compute, credit, process) = (lanes.first(), flow.gates.upstream(), flow.process.clone());
    let mut stepper = Stepper::new(flow, lanes);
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
            updates.for_each(|_, updates| updates.drain(..).for_each(|()| stepper.finish()));

            stepper.start();
            if let Some((running, [gradient_time, call_time])) = &mut stepper.running {
                let time = **gradient_time;
                let rounds = stepper.rounds.entry(time).or_default();
                let (mut calls, gradient) = process.or_abort(running.advance(&mut stepper.lanes, rounds));
                calls_out.activate().give(&*call_time, &mut calls);
                gradients_out.activate().give(&*gradient_time, &mut Vec::from_iter(gradient));
            }
            credit.grant(stepper.oldest().unwrap_or(earliest(&frontiers[0])));
        }
    });
    calls_sent.connect_loop(called);
    Gradients { stream, weights, updated, compute }
}

/// The right to send a step's gradient, and its calls.
type Rights = [Capability<Time>; 2];

struct Stepper {
    lanes: Lanes,
    waiting: VecDeque<(Census, Rights)>,
    running: Option<(Running, Rights)>,
    /// Peers may be a step ahead.
    rounds: BTreeMap<Time, Rounds>,
    /// Steps taken in all.
    steps: u64,
    /// The epoch of the last step, and the position after it.
    next: (u64, u64),
    max_steps: Option<u64>,
    log_samples: bool,
    gates: Rc<Gates>,
    ledger: Ledger,
}

impl Stepper {
    fn new(flow: &Flow, lanes: Lanes) -> Self {
        let settings = &flow.plan.settings;
        if settings.max_steps == Some(0) {
            flow.gates.stop(0);
        }
        Self {
            lanes,
            waiting: VecDeque::new(),
            running: None,
            rounds: BTreeMap::new(),
            steps: 0,
            next: (0, 0),
            max_steps: settings.max_steps,
            log_samples: settings.log_samples,
            gates: flow.gates.clone(),
            ledger: flow.ledger(),
        }
    }

    /// Starts the next step if none is running.
    fn start(&mut self) {
        if self.gates.stopped_after().is_some() {
            let runs = self.waiting.drain(..).flat_map(|(step, _)| step.own);
            runs.for_each(|run| self.ledger.untrained(&run.samples));
        }
        if self.running.is_none()
            && let Some((step, rights)) = self.waiting.pop_front()
        {
            self.rounds = self.rounds.split_off(&step.time);
            let position = if self.next.0 == step.time.0 { self.next.1 } else { 0 };
            self.next = (step.time.0, position + step.rows);
            self.running = Some((Running::new(step, self.steps, position, self.log_samples), rights));
        }
    }

    /// The rights are held until now, so that no epoch closes before a stop in it is known.
    fn finish(&mut self) {
        self.steps += 1;
        if Some(self.steps) == self.max_steps {
            self.gates.stop(self.next.0 + 1);
        }
        self.running = None;
    }

    fn oldest(&self) -> Option<Time> {
        self.running.as_ref().map(|(_, rights)| *rights[0])
    }
}
