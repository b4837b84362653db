//! One attempt at a step on one worker: which of its micro-batches runs next.
//!
//! One runs at a time, until it finishes or waits for a global sum. So a worker keeps to its threads, and
//! without global sums it holds the activations of only one micro-batch. When none can run, the worker holds
//! a round with the others, which is an all-gather of what each waits for. The last round brings the summaries.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};

use crossbeam_channel::{Sender, bounded};
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::input::{LocalMicroBatch, StepInput};
use super::requests::{Reply, Request, reply_to};
use super::threads::ComputeThreads;
use crate::audit::Ledger;
use crate::cluster::{Activity, Executor, HostTensor};
use crate::data::Manifest;
use crate::nn::micro_batch::Reported;
use crate::nn::{Counts, Gradient, MicroBatch, Outcome, Peers, Position, Replica, SumTag};
use crate::panics::catch;
use crate::plan::Purpose;
use crate::step::context::StepContext;
use crate::step::reduce::{GradientStages, IncomingWeights, Updater};
use crate::step::summary::{StepInfo, Summary, Votes};
use crate::{Error, Result};

/// What the model has reported, by name.
pub(crate) type Reports = BTreeMap<String, Vec<Reported>>;

/// What all of a worker's attempts use.
pub(super) struct Resources {
    pub(super) context: Arc<StepContext>,
    pub(super) threads: Arc<ComputeThreads>,
    pub(super) updater: Option<Arc<Mutex<Updater>>>,
    pub(super) stages: Option<Arc<GradientStages>>,
    pub(super) incoming: Option<Arc<IncomingWeights>>,
    /// The thread that works out the next step's ids, if the tables are sharded.
    pub(super) id_prefetcher: Option<Executor>,
    pub(super) wanted_reports: BTreeSet<String>,
    /// The reports of the attempt that is running.
    pub(super) reports: Mutex<Reports>,
    pub(super) purpose: Purpose,
    pub(super) logs_samples: bool,
    /// Whether the number of micro-batches is set.
    pub(super) is_count_fixed: bool,
    pub(super) manifest: Arc<Manifest>,
    pub(super) ledger: Ledger,
    /// The activity is busy while the model runs, but not while it waits for a global sum.
    pub(super) activity: Arc<Activity>,
}

impl Resources {
    /// Waits for all weights of the last update.
    pub(super) fn wait_for_weights(&self) -> Result<()> {
        self.incoming.as_ref().map_or(Ok(()), |incoming| incoming.wait_for_all(&self.context.group))
    }
}

/// What a worker brings to a round.
#[derive(Serialize, Deserialize)]
pub(super) struct RoundMessage {
    /// The request of each of its micro-batches.
    requests: BTreeMap<usize, Request>,
    /// A worker has a summary once all its micro-batches have finished.
    summary: Option<Summary>,
}

impl RoundMessage {
    pub(super) fn summaries(messages: &[Self]) -> Vec<&Summary> {
        messages.iter().flat_map(|message| &message.summary).collect()
    }

    fn trimmed(&self) -> Option<Self> {
        let summary = self.summary.as_ref()?.trimmed()?;
        Some(Self { requests: self.requests.clone(), summary: Some(summary) })
    }
}

/// Why a step is being run again.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Retries {
    pub(super) has_overflowed: bool,
    /// The micro-batches have losses of different heads, so they must add up their counts before the backward pass.
    pub(super) needs_counts: bool,
}

pub(super) struct Attempt {
    resources: Arc<Resources>,
    info: StepInfo,
    /// The number of micro-batches, over all workers.
    micro_batches: usize,
    retries: Retries,
    vote: Arc<dyn Fn() -> Votes + Send + Sync>,
    queues: Mutex<Queues>,
    finished: Sender<Arc<Vec<RoundMessage>>>,
}

struct Queues {
    summary: Summary,
    unstarted: VecDeque<LocalMicroBatch>,
    /// The latest request of each micro-batch that has started.
    requests: BTreeMap<usize, Request>,
    /// The channel that wakes each waiting micro-batch.
    waiting: BTreeMap<usize, Sender<Request>>,
    /// The waiting micro-batches whose replies have come.
    ready: VecDeque<(usize, Request)>,
}

impl Attempt {
    /// Returns the messages of the last round. The first micro-batch runs on this thread, with `replica`.
    pub(super) fn run(
        resources: &Arc<Resources>,
        input: &StepInput,
        retries: Retries,
        replica: &mut Replica,
    ) -> Result<Arc<Vec<RoundMessage>>> {
        let mut summary = Summary { info: input.info, ..Summary::default() };
        if resources.logs_samples {
            summary.sample_ids =
                input.micro_batches.iter().map(|one| (one.index, one.samples.ids().to_vec())).collect();
        }
        for LocalMicroBatch { index, samples, .. } in &input.micro_batches {
            if samples.is_packed() || (resources.logs_samples && !samples.are_source_rows()) {
                let source_rows = samples.source_rows()?;
                summary.tokens += source_rows.iter().flatten().map(|[.., tokens]| tokens).sum::<u64>();
                summary.source_rows.extend(resources.logs_samples.then_some((*index, source_rows)));
            }
        }
        let queues = Queues {
            summary,
            unstarted: input.micro_batches.iter().cloned().collect(),
            requests: BTreeMap::new(),
            waiting: BTreeMap::new(),
            ready: VecDeque::new(),
        };
        let (finished, last_round) = bounded(1);
        let attempt = Arc::new(Self {
            resources: resources.clone(),
            info: input.info,
            micro_batches: input.ranks.len(),
            retries,
            vote: input.vote.clone(),
            queues: Mutex::new(queues),
            finished,
        });
        attempt.run_unstarted(replica)?;
        attempt.schedule_next()?;
        resources.context.worker.supervisor.wait_for(&last_round)
    }

    fn run_unstarted(self: &Arc<Self>, replica: &mut Replica) -> Result<()> {
        let next = || self.queues.lock().unwrap().unstarted.pop_front();
        while let Some(micro_batch) = next() {
            catch(|| self.run_one(replica, micro_batch)).map_err(|error| self.locate(error))?;
        }
        Ok(())
    }

    fn run_one(
        self: &Arc<Self>,
        replica: &mut Replica,
        LocalMicroBatch { index, offset, samples }: LocalMicroBatch,
    ) -> Result<()> {
        let Resources { context, updater, purpose, ledger, activity, is_count_fixed, .. } = &*self.resources;
        activity.begin();
        let peers = Arc::new(OtherMicroBatches { attempt: self.clone(), index });
        let position = Position {
            step: self.info.step(),
            index,
            offset,
            batch_rows: self.info.rows,
            is_count_fixed: *is_count_fixed,
        };
        let batch = MicroBatch::new(samples, position, peers);
        let mut scalars = Vec::new();
        let outcome = match (updater, purpose) {
            (Some(updater), _) => {
                let deliver = |parameter, gradient| updater.lock().unwrap().add(index, parameter, gradient);
                let mut train = || self.train(replica, &batch, &mut scalars, deliver);
                match &self.resources.incoming {
                    Some(incoming) => incoming.run_passes(&context.group, activity, train),
                    None => train(),
                }
            }
            (None, Purpose::Predict { keys }) => replica.apply(&batch, Some(keys)),
            (None, _) => replica.apply(&batch, None),
        }?;
        for name in &self.resources.wanted_reports {
            let reported = batch.reported(name)?;
            if !reported.is_empty() {
                batch.warn_unless_count_is_fixed(
                    "a rounding in its reports can change which rows are trained",
                );
            }
            self.resources.reports.lock().unwrap().entry(name.clone()).or_default().extend(reported);
        }
        if context.group.topology.process == 0 {
            batch.warnings.take().into_iter().for_each(|warning| context.worker.warnings.raise(warning));
        }
        // The audit counts the rows of a step's first attempt only.
        if self.retries == Retries::default() {
            ledger.trained(self.info.after.cursor.epoch, &batch);
        }
        let Queues { summary, requests, .. } = &mut *self.queues.lock().unwrap();
        if batch.is_training() {
            summary.suspects.extend(batch.suspect());
            if index == 0 {
                summary.buffers = replica.changed_buffers()?;
            }
        }
        summary.scalars.extend(Some((index, scalars)).filter(|(_, scalars)| !scalars.is_empty()));
        summary.heads.push((index, outcome.heads));
        summary.observations.extend(outcome.observation.map(|one| (index, one)));
        requests.insert(index, Request::Done);
        activity.end();
        Ok(())
    }

    /// Runs both passes. The gradients leave as they are made, unless a stage needs all of them first.
    fn train(
        &self,
        replica: &mut Replica,
        batch: &MicroBatch,
        scalars: &mut Vec<(String, f64)>,
        mut deliver: impl FnMut(usize, Option<Gradient>) -> Result<()>,
    ) -> Result<Outcome> {
        let loss_scale = self.info.loss_scale().unwrap_or(1.0);
        let Some(stages) = self.resources.stages.as_ref().filter(|stages| stages.has_micro_batch_stage())
        else {
            // Without a set count, each worker has one micro-batch, and deferring would save no memory.
            let may_defer = self.resources.is_count_fixed && !self.retries.needs_counts;
            return replica.train(batch, loss_scale, may_defer, deliver);
        };
        let mut gradients = BTreeMap::new();
        let outcome = replica.train(batch, loss_scale, false, |parameter, gradient| match gradient {
            Some(gradient) => {
                gradients.insert(parameter, gradient);
                Ok(())
            }
            None => deliver(parameter, None),
        })?;
        *scalars = stages.run_on_micro_batch(&mut gradients, batch, &self.info)?;
        gradients
            .into_iter()
            .rev()
            .try_for_each(|(parameter, gradient)| deliver(parameter, Some(gradient)))?;
        Ok(outcome)
    }

    fn locate(&self, error: Error) -> Error {
        let step = self.info.step();
        let epoch = self.info.after.cursor.epoch;
        let worker = self.resources.context.group.rank;
        self.resources.manifest.locate(error).within(match self.resources.purpose {
            Purpose::Train => format!("the model, step {step} (epoch {epoch}), worker {worker}"),
            _ => format!("the model, held-out batch {step}, worker {worker}"),
        })
    }

    /// Lets another micro-batch run, since the one on the calling thread has finished or waits.
    fn schedule_next(self: &Arc<Self>) -> Result<()> {
        let mut queues = self.queues.lock().unwrap();
        if !queues.unstarted.is_empty() {
            let [running, after] = [self.clone(), self.clone()];
            self.resources
                .threads
                .run_on_spare(move |replica| running.run_unstarted(replica), move || after.schedule_next());
            return Ok(());
        }
        if queues.waiting.is_empty() {
            // This round may be the last, after which the peers send newer weights.
            self.resources.wait_for_weights()?;
        }
        while queues.ready.is_empty() {
            let messages = self
                .resources
                .context
                .group
                .all_gather_trimmed(self.message(&queues), RoundMessage::trimmed)?;
            let Some(Reply { result, recipients }) = self.reply_to(&messages)? else {
                // The first thread is gone only if the run has failed.
                let _ = self.finished.send(messages);
                return Ok(());
            };
            let own = recipients.into_iter().filter(|index| queues.waiting.contains_key(index));
            queues.ready = own.map(|index| (index, result.clone())).collect();
        }
        let (index, result) = queues.ready.pop_front().expect("the loop ends when one is ready");
        let _ = queues.waiting.remove(&index).expect("only a waiting micro-batch gets ready").send(result);
        Ok(())
    }

    fn reply_to(&self, messages: &[RoundMessage]) -> Result<Option<Reply>> {
        let requests: BTreeMap<_, _> = messages.iter().flat_map(|message| &message.requests).collect();
        // The run fails here, since the model might hide the error that its call returns.
        let reply = reply_to(&requests.into_values().collect::<Vec<_>>()).inspect_err(|error| {
            let error = error.clone().within(format!("the model, step {}", self.info.step()));
            self.resources.context.worker.supervisor.fail(error);
        })?;
        if let Some(Reply { result: Request::Sum(SumTag { backward: true, .. }, _), .. }) = &reply
            && let Some(updater) = &self.resources.updater
        {
            updater.lock().unwrap().note_backward_sum();
        }
        Ok(reply)
    }

    /// A worker that has finished cannot know which round is the last, so it brings its summary to each.
    fn message(&self, queues: &Queues) -> RoundMessage {
        let summary = queues.waiting.is_empty().then(|| {
            let updater = self.resources.updater.as_ref();
            let used = updater.map(|updater| updater.lock().unwrap().used().to_vec()).unwrap_or_default();
            Summary { used, votes: (self.vote)(), ..queues.summary.clone() }
        });
        RoundMessage { requests: queues.requests.clone(), summary }
    }
}

/// The way from the micro-batch of this index to the others of its step.
struct OtherMicroBatches {
    attempt: Arc<Attempt>,
    index: usize,
}

impl OtherMicroBatches {
    /// Blocks this thread until the reply has come and it is this micro-batch's turn again.
    fn request(&self, request: Request) -> Result<Request> {
        let Resources { context, activity, .. } = &*self.attempt.resources;
        let (wake, reply) = bounded(1);
        activity.end();
        {
            let mut queues = self.attempt.queues.lock().unwrap();
            queues.requests.insert(self.index, request);
            queues.waiting.insert(self.index, wake);
        }
        self.attempt.schedule_next()?;
        let result = context.worker.supervisor.wait_for(&reply)?;
        activity.begin();
        Ok(result)
    }

    fn request_tensor(&self, request: Request) -> Result<Tensor> {
        match self.request(request)? {
            Request::Sum(_, tensor) | Request::Gather(_, tensor) => tensor.to_tensor(),
            Request::Counts(_) | Request::Done => unreachable!("a reply has the form of its request"),
        }
    }
}

impl Peers for OtherMicroBatches {
    fn sum_tensors(&self, tag: SumTag, part: &Tensor) -> Result<Tensor> {
        self.request_tensor(Request::Sum(tag, HostTensor::copy_of(part)?))
    }

    fn gather(&self, tag: SumTag, part: &Tensor) -> Result<Tensor> {
        self.request_tensor(Request::Gather(tag, HostTensor::copy_of(part)?))
    }

    fn time_wait(&self, wait: &mut dyn FnMut()) {
        let Resources { context, activity, .. } = &*self.attempt.resources;
        activity.end();
        context.group.time_wait(wait);
        activity.begin();
    }

    fn is_alone(&self) -> bool {
        self.attempt.micro_batches == 1
    }

    fn count(&self, counts: Counts) -> Result<Counts> {
        if self.is_alone() {
            return Ok(counts);
        }
        let Request::Counts(totals) = self.request(Request::Counts(counts))? else {
            unreachable!("the reply to counts is counts")
        };
        Ok(totals)
    }
}
