//! A whole step on one worker: the passes, then the update, and both again if the gradient is of no use.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use crossbeam_channel::bounded;

use super::input::StepInput;
use super::scheduler::{Attempt, Reports, Resources, Retries, RoundMessage};
use super::threads::ComputeThreads;
use crate::audit::Ledger;
use crate::data::DeviceBatch;
use crate::nn::{MicroBatch, Position, Replica};
use crate::panics::catch;
use crate::plan::DataflowSpec;
use crate::step::context::StepContext;
use crate::step::reduce::{Updater, Verdict};
use crate::step::summary::{Outcome, Summary};
use crate::timeline::span;
use crate::{Result, Samples};

#[derive(Clone)]
pub(crate) struct Engine(Arc<Resources>);

pub(crate) struct StepOutput {
    pub(crate) outcome: Outcome,
    pub(crate) compute: Duration,
    pub(crate) communication: Duration,
    /// What this worker's micro-batches have reported. It is empty if there were none.
    pub(crate) reports: Reports,
    last_round: Arc<Vec<RoundMessage>>,
}

impl StepOutput {
    /// Every worker's summary, in the order of the ranks.
    pub(crate) fn summaries(&self) -> Vec<&Summary> {
        RoundMessage::summaries(&self.last_round)
    }
}

impl Engine {
    /// Without an `updater`, the model is only applied. Steps hand on the model's reports of the `wanted` names.
    pub(crate) fn new(
        context: StepContext,
        spec: &DataflowSpec,
        ledger: Ledger,
        updater: Option<Arc<Mutex<Updater>>>,
        wanted_reports: BTreeSet<String>,
    ) -> Result<Self> {
        let context = Arc::new(context);
        let intra_op_threads = spec.plan.settings.threads(context.group.topology.workers_on_host);
        Ok(Self(Arc::new(Resources {
            threads: ComputeThreads::new(context.clone(), intra_op_threads)?,
            activity: context.worker.activity("the model"),
            id_prefetcher: context.weights.sharded_tables().map(|_| context.worker.executor("prefetch ids")),
            context,
            incoming: updater.as_ref().and_then(|updater| updater.lock().unwrap().incoming.clone()),
            stages: updater.as_ref().map(|updater| updater.lock().unwrap().stages.clone()),
            updater,
            wanted_reports,
            reports: Mutex::default(),
            purpose: spec.purpose.clone(),
            logs_samples: spec.plan.settings.log_samples,
            is_count_fixed: spec.plan.settings.micro_batches.is_some(),
            manifest: spec.plan.manifest.clone(),
            ledger,
        })))
    }

    /// Starts a step and returns at once. A compute thread calls `done`, unless the run fails.
    ///
    /// Every worker must start every step, with or without micro-batches, once its step before is done.
    pub(crate) fn start(&self, input: StepInput, done: impl FnOnce(StepOutput) + Send + 'static) {
        let resources = self.0.clone();
        self.0.threads.run_on_first(move |replica| run_step(&resources, input, replica), done);
    }

    /// Returns the model's predictions for samples that are a batch by themselves. No step may be running.
    pub(crate) fn predict(&self, mut samples: Samples, position: Position) -> Result<RecordBatch> {
        let context = &self.0.context;
        samples.training = false;
        let device = context.placement.device;
        let samples = samples.with_device_batch(device.is_cuda().then(|| DeviceBatch::new(device)));
        let (done, outcome) = bounded(1);
        let predict = move |replica: &mut Replica| {
            Ok(catch(|| replica.predict(&MicroBatch::alone(samples, position), &[])))
        };
        self.0.threads.run_on_first(predict, move |outcome| drop(done.send(outcome)));
        let mut records = context
            .worker
            .supervisor
            .wait_for(&outcome)?
            .map_err(|error| error.within("the model"))?
            .records()
            .clone();
        // The first column has the samples' ids.
        records.remove_column(0);
        Ok(records)
    }
}

/// Asks for the rows of sharded tables that this step still lacks, and for those of the next step.
fn prefetch_rows(resources: &Resources, input: &StepInput) {
    let Some((tables, thread)) =
        resources.context.weights.sharded_tables().zip(resources.id_prefetcher.as_ref())
    else {
        return;
    };
    tables.prefetch(&input.micro_batches.iter().map(|one| one.samples.clone()).collect::<Vec<_>>());
    if let Some(next) = &input.next {
        let prefetch = tables.prefetch_next(next.clone(), resources.updater.is_some());
        thread.submit(move || {
            prefetch();
            Ok(())
        });
    }
}

fn run_step(resources: &Arc<Resources>, mut input: StepInput, replica: &mut Replica) -> Result<StepOutput> {
    let _span = span("step");
    let started = Instant::now();
    let first_scale = input.info.after.loss_scale;
    let mut retries = Retries::default();
    prefetch_rows(resources, &input);
    let (mut outcome, last_round) = loop {
        if let Some(updater) = &resources.updater {
            updater.lock().unwrap().begin(&input.ranks)?;
        }
        resources.reports.lock().unwrap().clear();
        let last_round = Attempt::run(resources, &input, retries, replica)?;
        let summaries = RoundMessage::summaries(&last_round);
        let Some(updater) = &resources.updater else {
            break (Outcome::before_update(&summaries)?, last_round);
        };
        match updater.lock().unwrap().update(&summaries, first_scale)? {
            Verdict::Done(outcome) => break (*outcome, last_round),
            Verdict::Overflow(lower) => {
                input.info.after.loss_scale = lower;
                retries.has_overflowed = true;
            }
            Verdict::NeedsCounts => retries.needs_counts = true,
        }
    };
    let group = &resources.context.group;
    if let Some(tables) = resources.context.weights.sharded_tables() {
        group.local_barrier((), |_, _| {
            tables.end_step(resources.updater.is_some());
            Ok(())
        })?;
    }
    // Only a step waits for each weight as it reads it, so all must have arrived before a pause or the end.
    if input.next.is_none() || outcome.votes.pause || outcome.votes.interrupted {
        resources.wait_for_weights()?;
    }
    if group.rank > 0 {
        outcome.step.sample_ids = Vec::new();
        outcome.step.source_rows = Vec::new();
    }
    let communication = group.take_wait_time();
    Ok(StepOutput {
        outcome,
        compute: started.elapsed().saturating_sub(communication),
        communication,
        reports: std::mem::take(&mut resources.reports.lock().unwrap()),
        last_round,
    })
}
