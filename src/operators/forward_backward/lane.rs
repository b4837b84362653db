//! Compute threads. Each has its own replica of the model, and runs one micro-batch at a time.
//!
//! A worker needs a second lane only while a micro-batch waits for a global sum.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use timely::scheduling::SyncActivator;

use super::rounds::Call;
use crate::cluster::{Activity, Process, catch};
use crate::data::{Manifest, Suspect};
use crate::device::prepare_compute_thread;
use crate::nn::{Counts, Factory, HeadShare, MicroBatch, Observation, Peers, Replica, SumTag, Weights};
use crate::operators::allreduce::Subtrees;
use crate::operators::offload::Helper;
use crate::operators::{Flow, Ledger, Purpose};
use crate::{Error, Result, Samples};

/// What the running lane tells the operator before it stops running.
pub(super) enum Event {
    Called {
        call: Call,
        reply: Sender<Call>,
    },
    Finished {
        heads: Vec<HeadShare>,
        buffers: Vec<(usize, Bytes)>,
        suspect: Option<Suspect>,
        observation: Option<Box<Observation>>,
    },
}

/// One micro-batch to run.
pub(super) struct Task {
    pub(super) samples: Samples,
    pub(super) rank: usize,
    pub(super) micro_batches: usize,
    pub(super) epoch: u64,
    pub(super) step: u64,
    pub(super) batch_rows: u64,
    /// Where its gradient goes.
    pub(super) subtrees: Arc<Mutex<Subtrees>>,
}

pub(super) struct Lane {
    thread: Helper,
    replica: Arc<Mutex<Option<Replica>>>,
}

pub(super) struct Lanes {
    idle: Vec<Lane>,
    first: Helper,
    events: Receiver<Event>,
    common: Arc<Common>,
}

struct Common {
    process: Arc<Process>,
    factory: Factory,
    weights: Weights,
    purpose: Purpose,
    threads: usize,
    worker: usize,
    manifest: Arc<Manifest>,
    ledger: Ledger,
    /// One lane runs at a time, so this holds at most one event.
    events: Sender<Event>,
    waker: SyncActivator,
    /// Not while it waits for a global sum.
    activity: Arc<Activity>,
}

impl Lanes {
    pub(super) fn new(flow: &Flow, factory: Factory, weights: Weights, waker: SyncActivator) -> Self {
        let (sender, events) = unbounded();
        let common = Arc::new(Common {
            process: flow.process.clone(),
            factory,
            weights,
            purpose: flow.plan.purpose.clone(),
            threads: flow.plan.threads(flow.process.layout.workers_on_host),
            worker: flow.scope.index(),
            manifest: flow.plan.manifest.clone(),
            ledger: flow.ledger.clone(),
            events: sender,
            activity: flow.process.activities.add(flow.scope.index(), "the model"),
            waker,
        });
        // Built here, while no worker can be running a model that draws from libtorch's generator.
        let lane = Lane::spawn(&common, Some(flow.or_abort(common.replica())));
        Self { first: lane.thread.clone(), idle: vec![lane], events, common }
    }

    pub(super) fn first(&self) -> Helper {
        self.first.clone()
    }

    /// Starts a micro-batch on a lane, which comes back through [`release`](Self::release).
    pub(super) fn start(&mut self, task: Task) -> Lane {
        let lane = self.idle.pop().unwrap_or_else(|| Lane::spawn(&self.common, None));
        let (common, replica) = (self.common.clone(), lane.replica.clone());
        lane.thread.run(move || {
            let place = match common.purpose {
                Purpose::Train => {
                    format!("the model, step {} (epoch {}), worker {}", task.step, task.epoch, common.worker)
                }
                _ => format!("the model, held-out batch {}, worker {}", task.step, common.worker),
            };
            let mut replica = replica.lock().unwrap();
            catch(|| common.run(replica.as_mut().expect("the lane's first job built it"), task))
                .map_err(|error| common.manifest.locate(error).within(place))
        });
        lane
    }

    pub(super) fn release(&mut self, lane: Lane) {
        self.idle.push(lane);
    }

    pub(super) fn event(&self) -> Option<Event> {
        self.events.try_recv().ok()
    }
}

impl Lane {
    fn spawn(common: &Arc<Common>, replica: Option<Replica>) -> Self {
        let lane = Self {
            thread: Helper::spawn(&common.process, "compute"),
            replica: Arc::new(Mutex::new(replica)),
        };
        let (common, replica) = (common.clone(), lane.replica.clone());
        lane.thread.run(move || {
            prepare_compute_thread(common.threads);
            let mut replica = replica.lock().unwrap();
            *replica = Some(replica.take().map_or_else(|| common.replica(), Ok)?);
            Ok(())
        });
        lane
    }
}

impl Common {
    fn replica(&self) -> Result<Replica> {
        catch(|| Replica::new(&self.factory, &self.weights))
            .map_err(|error| error.within("building the model"))
    }

    fn run(self: &Arc<Self>, replica: &mut Replica, task: Task) -> Result<()> {
        self.activity.begin();
        self.factory.seed_libtorch(task.step, task.rank);
        let peers = Arc::new(Others { common: self.clone(), alone: task.micro_batches == 1 });
        let batch = MicroBatch::new(task.samples, task.step, task.batch_rows, peers);
        let outcome = match &self.purpose {
            Purpose::Train => replica.train(&batch),
            Purpose::Evaluate | Purpose::Fit => replica.apply(&batch, None),
            Purpose::Predict { keys } => replica.apply(&batch, Some(keys)),
        }?;
        self.ledger.trained(task.epoch, &batch);
        let buffers =
            if task.rank == 0 && batch.is_training() { replica.changed_buffers()? } else { Vec::new() };
        task.subtrees.lock().unwrap().add(task.rank, outcome.gradients)?;
        self.tell(Event::Finished {
            heads: outcome.heads,
            buffers,
            suspect: if batch.is_training() { batch.suspect() } else { None },
            observation: outcome.observation.map(Box::new),
        });
        Ok(())
    }

    fn tell(&self, event: Event) {
        self.activity.end();
        // Either fails only if the worker has ended.
        let _ = self.events.send(event);
        let _ = self.waker.activate();
    }
}

struct Others {
    common: Arc<Common>,
    alone: bool,
}

impl Others {
    fn call(&self, call: Call) -> Result<Call> {
        if self.alone {
            return Ok(call);
        }
        let (reply, answer) = bounded(1);
        self.common.tell(Event::Called { call, reply });
        answer
            .recv()
            .inspect(|_| self.common.activity.begin())
            .map_err(|_| Error::cluster("the run was abandoned"))
    }
}

impl Peers for Others {
    fn sum(&self, tag: SumTag, values: Vec<f64>) -> Result<Vec<f64>> {
        let Call::Sum(_, total) = self.call(Call::Sum(tag, values))? else {
            unreachable!("a sum answers a sum")
        };
        Ok(total)
    }

    fn count(&self, counts: Counts) -> Result<Counts> {
        let Call::Counts(totals) = self.call(Call::Counts(counts))? else {
            unreachable!("counts answer counts")
        };
        Ok(totals)
    }
}
