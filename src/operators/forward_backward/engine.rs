//! A worker's compute threads, and a whole step on them.
//!
//! Each thread is a lane with its own replica of the model. A worker needs a second lane only while a
//! micro-batch waits for a global sum.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Summary;
use super::turns::{Attempt, Word};
use crate::Result;
use crate::cluster::{Activity, Group, Process};
use crate::data::Manifest;
use crate::device::{prepare_compute_thread, use_device};
use crate::nn::{Factory, Placement, Replica, Weights};
use crate::operators::allreduce::{Updater, Verdict, check_widths, report};
use crate::operators::census::Run;
use crate::operators::offload::Helper;
use crate::operators::{Agenda, Flow, Ledger, Purpose, Step};
use crate::panics::catch;
use crate::timeline::span;

/// One worker's part of a step.
pub(super) struct Task {
    pub(super) summary: Summary,
    pub(super) own: Vec<Run>,
    /// The worker of each micro-batch.
    pub(super) holders: Vec<usize>,
    /// `None` without a driver, which alone can act on it or on a signal.
    pub(super) agenda: Option<Agenda>,
}

pub(crate) struct Stepped {
    pub(super) step: Step,
    words: Arc<Vec<Word>>,
    pub(super) compute: Duration,
    pub(super) communication: Duration,
}

impl Stepped {
    pub(super) fn summaries(&self) -> Vec<&Summary> {
        Word::summaries(&self.words)
    }
}

pub(super) struct Engine {
    pub(super) process: Arc<Process>,
    pub(super) group: Arc<Group>,
    pub(super) placement: Placement,
    pub(super) factory: Factory,
    weights: Weights,
    pub(super) updater: Option<Arc<Mutex<Updater>>>,
    pub(super) purpose: Purpose,
    threads: usize,
    pub(super) manifest: Arc<Manifest>,
    pub(super) ledger: Ledger,
    /// Not while it waits for a global sum.
    pub(super) activity: Arc<Activity>,
    first: Lane,
    spare: Mutex<Vec<Lane>>,
}

#[derive(Clone)]
struct Lane {
    thread: Helper,
    /// Its first job builds it.
    replica: Arc<Mutex<Option<Replica>>>,
}

impl Engine {
    pub(super) fn new(
        flow: &Flow,
        (factory, weights): (Factory, Weights),
        placement: Placement,
        group: Arc<Group>,
        updater: Option<Arc<Mutex<Updater>>>,
    ) -> Result<Arc<Self>> {
        let threads = flow.plan.threads(flow.process.topology.workers_on_host);
        let engine = Arc::new(Self {
            process: flow.process.clone(),
            group,
            placement,
            factory,
            weights,
            updater,
            purpose: flow.plan.purpose.clone(),
            threads,
            manifest: flow.plan.manifest.clone(),
            ledger: flow.ledger.clone(),
            activity: flow.process.activities.add(placement.worker, "the model"),
            first: Lane::spawn(&flow.process, threads, placement),
            spare: Mutex::default(),
        });
        // Built here, while no worker can be running a model that draws from libtorch's generator.
        *engine.first.replica.lock().unwrap() = Some(engine.replica()?);
        Ok(engine)
    }

    /// `done` is called on the first lane, unless the run fails.
    pub(super) fn start(self: &Arc<Self>, task: Task, done: impl FnOnce(Stepped) + Send + 'static) {
        let engine = self.clone();
        self.first.thread.run(move || {
            let stepped = engine.with_replica(&engine.first, |replica| engine.step(task, replica));
            // Its threads are free for the next dataflow as soon as this one has ended.
            drop(engine);
            stepped.map(done)
        });
    }

    /// The lane is spare again when `after` runs.
    pub(super) fn on_spare_lane(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Replica) -> Result<()> + Send + 'static,
        after: impl FnOnce() -> Result<()> + Send + 'static,
    ) {
        let lane = self
            .spare
            .lock()
            .unwrap()
            .pop()
            .unwrap_or_else(|| Lane::spawn(&self.process, self.threads, self.placement));
        let engine = self.clone();
        lane.thread.clone().run(move || {
            engine.with_replica(&lane, work)?;
            engine.spare.lock().unwrap().push(lane);
            after()
        });
    }

    fn step(self: &Arc<Self>, mut task: Task, replica: &mut Replica) -> Result<Stepped> {
        let (_span, started, first_scale) =
            (span("step"), Instant::now(), task.summary.control.after.loss_scale);
        let (mut step, words) = loop {
            self.updater.iter().try_for_each(|updater| updater.lock().unwrap().begin(&task.holders))?;
            let words =
                Attempt::run(self, &task, task.summary.control.after.loss_scale == first_scale, replica)?;
            let summaries = Word::summaries(&words);
            let Some(updater) = &self.updater else {
                break (check_widths(&summaries).map(|()| report(&summaries))?, words);
            };
            match updater.lock().unwrap().conclude(&summaries, first_scale)? {
                Verdict::Done(step) => break (*step, words),
                Verdict::Again(lower) => task.summary.control.after.loss_scale = lower,
            }
        };
        if self.placement.worker > 0 {
            step.sample_ids = Vec::new();
        }
        let communication = self.group.take_waited();
        Ok(Stepped { step, words, compute: started.elapsed().saturating_sub(communication), communication })
    }

    fn with_replica<T>(&self, lane: &Lane, work: impl FnOnce(&mut Replica) -> Result<T>) -> Result<T> {
        let mut replica = lane.replica.lock().unwrap();
        let built = replica.take().map_or_else(|| self.replica(), Ok)?;
        work(replica.insert(built))
    }

    fn replica(&self) -> Result<Replica> {
        catch(|| Replica::new(&self.factory, &self.weights, self.placement))
            .map_err(|error| error.within("building the model"))
    }
}

impl Lane {
    fn spawn(process: &Arc<Process>, threads: usize, placement: Placement) -> Self {
        let thread = Helper::spawn(process, "compute");
        thread.run(move || {
            prepare_compute_thread(threads);
            use_device(placement.device)
        });
        Self { thread, replica: Arc::default() }
    }
}
