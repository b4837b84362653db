//! What every worker does in a run: it trains, and at each rest it obeys worker 0.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use timely::dataflow::operators::Inspect;
use timely::worker::Worker;

use super::mail::Mail;
use super::phase::Plans;
use super::recorder::Recorder;
use super::scoring::score;
use super::{Evaluation, Report, Trainer};
use crate::cluster::Process;
use crate::data::{FileRecord, Manifest};
use crate::nn::Weights;
use crate::operators::{Allreduce, Epoch, Flow, Keeping, Origin, Pause, Plan, Release, Settings, Share};
use crate::{Error, Result};

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Order {
    /// The model, which is that of so many steps.
    Evaluate(u64),
    /// The same on the test data.
    Test(u64),
    /// Send worker 0 a share of a checkpoint.
    Save,
    Release(Release),
    /// Load the weights that worker 0 has kept.
    Restore,
    /// The phase goes on with these files, and with the first id that has never been issued.
    Revise(Arc<Vec<FileRecord>>, u64),
    /// The next phase.
    Begin(Origin),
    /// With an error that must not cut the last checkpoint short.
    Leave(Option<Error>),
}

pub(super) struct Crew<'a> {
    worker: &'a mut Worker,
    pub(super) process: Arc<Process>,
    pub(super) trainer: &'a Trainer,
    /// For each phase.
    pub(super) plans: Vec<Plans>,
    pub(super) training: Training,
    orders: Mail<Order>,
    shares: Mail<Share>,
    /// Since the start or the resume.
    pub(super) epochs: Rc<RefCell<Vec<Epoch>>>,
    pub(super) evaluations: Vec<Evaluation>,
    warnings: Vec<String>,
    /// Empty on all workers but the first.
    pub(super) recorder: Rc<RefCell<Recorder>>,
    revised: Option<Arc<Manifest>>,
    /// A safetensors file, on worker 0.
    pub(super) kept: Option<Bytes>,
}

/// One phase's dataflow.
pub(super) struct Training {
    pub(super) plan: Plan,
    pub(super) pause: Rc<Pause>,
    pub(super) weights: Weights,
    dataflow: usize,
}

impl Training {
    fn new(
        worker: &mut Worker,
        trainer: &Trainer,
        plan: Plan,
        epochs: Rc<RefCell<Vec<Epoch>>>,
        recorder: Rc<RefCell<Recorder>>,
    ) -> Self {
        let (phase, dataflow) = (&trainer.phases[plan.origin.phase as usize], worker.next_dataflow_index());
        let (weights, pause) = worker.dataflow::<u64, _, _>(|scope| {
            let outputs = Flow::build(scope, &plan, |flow| {
                (trainer.model)(phase.pipeline.wire(flow, plan.settings.validation_split, None), flow)
                    .allreduce(flow, phase.recipe.clone())
            });
            outputs.pause.on_step(move |step| recorder.borrow_mut().step(step));
            outputs.epochs.inspect(move |epoch| epochs.borrow_mut().push(epoch.clone()));
            (outputs.weights, outputs.pause)
        });
        Self { plan, pause, weights, dataflow }
    }
}

impl<'a> Crew<'a> {
    /// Builds the dataflow of `phase`, which then rests.
    pub(super) fn new(worker: &'a mut Worker, trainer: &'a Trainer, plans: Vec<Plans>, phase: usize) -> Self {
        let process = Process::of(worker).expect("the cluster started this worker");
        let (orders, shares) = (Mail::new(worker), Mail::new(worker));
        let (epochs, recorder) = (Rc::default(), Rc::default());
        let plan = plans[phase].training.clone();
        let training = Training::new(worker, trainer, plan, Rc::clone(&epochs), Rc::clone(&recorder));
        let evaluations = Vec::new();
        Self {
            worker,
            process,
            trainer,
            plans,
            training,
            orders,
            shares,
            epochs,
            evaluations,
            recorder,
            kept: None,
            revised: None,
            warnings: Vec::new(),
        }
    }

    pub(super) fn phase(&self) -> usize {
        self.training.plan.origin.phase as usize
    }

    /// Obeys until the order to leave, and returns that order's error.
    pub(super) fn follow(&mut self) -> Result<Option<Error>> {
        loop {
            match self.wait_for(|crew| crew.orders.receive())? {
                Order::Leave(error) => return self.come_to_rest().map(|_| error),
                order => self.obey(order)?,
            }
        }
    }

    /// Has all workers obey. It returns when this one has.
    pub(super) fn command(&mut self, order: Order) -> Result<()> {
        self.orders.send(0..self.worker.peers(), order);
        let own = self.wait_for(|crew| crew.orders.receive())?;
        self.obey(own)
    }

    pub(super) fn gather_shares(&mut self) -> Result<Vec<Share>> {
        self.command(Order::Save)?;
        (0..self.worker.peers()).map(|_| self.wait_for(|crew| crew.shares.receive())).collect()
    }

    /// Trains until the next rest. False means that the phase's dataflow has ended instead.
    pub(super) fn come_to_rest(&mut self) -> Result<bool> {
        self.wait_for(|Self { training, worker, .. }| {
            let rests = training.pause.is_resting();
            (rests || !worker.installed_dataflows().contains(&training.dataflow)).then_some(rests)
        })
    }

    pub(super) fn report(self) -> Report {
        let Self { epochs, evaluations, training, warnings, .. } = self;
        Report {
            epochs: epochs.take(),
            evaluations,
            weights: training.weights,
            warnings,
            steps: training.pause.standing().steps,
        }
    }

    /// Each is given once.
    pub(super) fn warn(&mut self, warning: String) {
        if self.warnings.contains(&warning) {
            return;
        }
        self.recorder.borrow().say(&format!("warning: {warning}"));
        self.warnings.push(warning);
    }

    fn obey(&mut self, order: Order) -> Result<()> {
        self.come_to_rest()?;
        match order {
            Order::Evaluate(steps) => self.evaluate(steps, |plans| &plans.held_out)?,
            Order::Test(steps) => self.evaluate(steps, |plans| &plans.test)?,
            Order::Save => self.shares.send([0], self.training.pause.share(Keeping::InCheckpoint)?),
            Order::Release(release) => self.training.pause.release(release),
            Order::Restore => self.restore()?,
            Order::Begin(origin) => {
                let weights = Some(self.training.weights.clone());
                let plan = Plan { origin, weights, ..self.plans[origin.phase as usize].training.clone() };
                self.begin(plan);
            }
            Order::Revise(records, next_id) => self.revise(&records, next_id)?,
            Order::Leave(_) => {}
        }
        Ok(())
    }

    fn begin(&mut self, plan: Plan) {
        self.training =
            Training::new(self.worker, self.trainer, plan, self.epochs.clone(), self.recorder.clone());
    }

    /// Has all workers go on with `manifest`. The dataflow must have ended between two epochs.
    pub(super) fn announce(&mut self, manifest: Manifest) -> Result<()> {
        let order = Order::Revise(Arc::new(manifest.records()), manifest.next_id);
        self.revised = Some(self.process.share(&self.revision(), || Ok(Arc::new(manifest)))?);
        self.command(order)
    }

    fn revision(&self) -> String {
        format!("files after dataflow {}", self.training.dataflow)
    }

    fn revise(&mut self, records: &[FileRecord], next_id: u64) -> Result<()> {
        let (Training { plan, pause, weights, .. }, revised) = (&self.training, self.revised.take());
        let replay = || {
            Manifest::replay(&plan.manifest.next_source(), Some(&plan.manifest), records, next_id)
                .map(Arc::new)
        };
        let manifest = revised.map_or_else(|| self.process.share(&self.revision(), replay), Ok)?;
        let plan = Plan {
            settings: Settings { shuffle_buffer: Some(plan.buffer_rows()), ..plan.settings.clone() },
            manifest,
            resume: None,
            carried: Some(Arc::new((pause.standing(), pause.share(Keeping::OnThisWorker)?))),
            weights: Some(weights.clone()),
            ..plan.clone()
        };
        let plans = &mut self.plans[plan.origin.phase as usize];
        for held in [&mut plans.training]
            .into_iter()
            .chain(plans.held_out.as_mut().filter(|_| plan.settings.validation_split.is_some()))
        {
            held.manifest = plan.manifest.clone();
        }
        self.begin(plan);
        Ok(())
    }

    fn evaluate(&mut self, steps: u64, data: fn(&Plans) -> &Option<Plan>) -> Result<()> {
        let (started, phase) = (Instant::now(), self.phase());
        let held_out = data(&self.plans[phase]).clone().expect("the processes agreed on the held-out data");
        // A resume may have filled these in.
        let Settings { micro_batches, threads_per_worker, .. } = self.training.plan.settings;
        let settings = Settings { micro_batches, threads_per_worker, ..held_out.settings };
        let plan = Plan { settings, weights: Some(self.training.weights.clone()), ..held_out };
        let (evaluation, _) = score(self.worker, self.trainer, phase, &plan, None)?;
        self.evaluations.push(Evaluation { steps, ..evaluation });
        self.training.pause.exclude(started.elapsed());
        Ok(())
    }

    /// Blocking is safe, since the phase's dataflow has ended and the order has been sent.
    fn restore(&self) -> Result<()> {
        let topic = |name: &str| format!("{name} after phase {}", self.phase());
        if self.worker.index() == 0 {
            self.process.post(&topic("kept weights"), self.kept.clone().unwrap_or_default());
        }
        self.process.share(&topic("restoring"), || {
            self.training.weights.load_safetensors(
                &self.process.receive(&topic("kept weights"), 0)?,
                &[],
                Error::data,
            )
        })
    }

    /// The control links bound the wait: a peer that dies or falls silent ends it.
    fn wait_for<T>(&mut self, found: impl Fn(&Self) -> Option<T>) -> Result<T> {
        loop {
            if let Some(found) = found(self) {
                return Ok(found);
            }
            self.process.check()?;
            self.process.step(self.worker);
            self.recorder.borrow_mut().tick();
        }
    }
}
