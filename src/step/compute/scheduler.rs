//! One attempt at a step on one worker: which of its micro-batches runs next.
//!
//! One runs at a time, until it finishes or waits for a global sum. So a worker keeps to its threads, and
//! without global sums it holds the activations of only one micro-batch. When none can run, the worker holds
//! a round with the others, which is an all-gather of what each waits for. The last round brings the summaries.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use crossbeam_channel::{Sender, bounded};
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::input::{LocalMicroBatch, StepInput};
use super::requests::{Reply, Request, reply_to};
use super::threads::ComputeThreads;
use crate::audit::Ledger;
use crate::cluster::{Activity, HostTensor};
use crate::data::Manifest;
use crate::nn::{Counts, MicroBatch, Peers, Position, Replica, SumTag};
use crate::panics::catch;
use crate::plan::Purpose;
use crate::step::context::StepContext;
use crate::step::reduce::Updater;
use crate::step::summary::{StepInfo, Summary, Votes};
use crate::{Error, Result};

/// What all of a worker's attempts use.
pub(super) struct Resources {
    pub(super) context: Arc<StepContext>,
    pub(super) threads: Arc<ComputeThreads>,
    pub(super) updater: Option<Arc<Mutex<Updater>>>,
    pub(super) purpose: Purpose,
    pub(super) logs_samples: bool,
    /// Whether the number of micro-batches is set.
    pub(super) is_count_fixed: bool,
    pub(super) manifest: Arc<Manifest>,
    pub(super) ledger: Ledger,
    /// The activity is busy while the model runs, but not while it waits for a global sum.
    pub(super) activity: Arc<Activity>,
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
        for LocalMicroBatch { index, samples } in &input.micro_batches {
            if !samples.is_packed()
                && (!resources.logs_samples || resources.manifest.source.shares().is_none())
            {
                continue;
            }
            let source_rows = samples.source_rows()?;
            summary.tokens += source_rows.iter().flatten().map(|[.., tokens]| tokens).sum::<u64>();
            summary.source_rows.extend(resources.logs_samples.then_some((*index, source_rows)));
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
        LocalMicroBatch { index, samples }: LocalMicroBatch,
    ) -> Result<()> {
        let Resources { context, updater, purpose, ledger, activity, is_count_fixed, .. } = &*self.resources;
        activity.begin();
        let peers = Arc::new(OtherMicroBatches { attempt: self.clone(), index });
        let position = Position {
            step: self.info.step(),
            index,
            batch_rows: self.info.rows,
            is_count_fixed: *is_count_fixed,
        };
        let batch = MicroBatch::new(samples, position, peers);
        // Without a set count, each worker has one micro-batch, and deferring would save no memory.
        let may_defer = *is_count_fixed && !self.retries.needs_counts;
        let outcome = match (updater, purpose) {
            (Some(updater), _) => replica.train(
                &batch,
                self.info.loss_scale().unwrap_or(1.0),
                may_defer,
                |parameter, gradient| updater.lock().unwrap().add(index, parameter, gradient),
            ),
            (None, Purpose::Predict { keys }) => replica.apply(&batch, Some(keys)),
            (None, _) => replica.apply(&batch, None),
        }?;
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
        summary.heads.push((index, outcome.heads));
        summary.observations.extend(outcome.observation.map(|one| (index, one)));
        requests.insert(index, Request::Done);
        activity.end();
        Ok(())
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
}

impl Peers for OtherMicroBatches {
    fn sum(&self, tag: SumTag, values: Vec<f64>) -> Result<Vec<f64>> {
        if self.is_alone() {
            return Ok(values);
        }
        let part = HostTensor::copy_of(&Tensor::f_from_slice(&values)?)?;
        let Request::Sum(_, total) = self.request(Request::Sum(tag, part))? else {
            unreachable!("the reply to a sum is a sum")
        };
        Ok(Vec::try_from(total.to_tensor()?)?)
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
