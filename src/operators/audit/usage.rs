//! Where each worker's time went, and what it sent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::dataflow::operators::vec::{Broadcast, Map};

use super::Epoch;
use crate::cluster::Process;

/// One worker's part in an epoch. The times are seconds, and the counts an equal share of its process's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Waiting for a batch.
    pub data: f64,
    /// In the model and the optimizer.
    pub compute: f64,
    /// Waiting for the network or for a slower worker.
    pub communication: f64,
    /// The rest: building the model, callbacks, checkpoints, the audit, and the time from one step to the next.
    pub other: f64,
    /// To other processes, but not through NCCL.
    pub bytes_sent: u64,
    /// Those of them that are gradients and weights.
    pub gradient_bytes_sent: u64,
    /// The writes to sockets that they took.
    pub messages_sent: u64,
}

impl Usage {
    /// The four times, by name.
    pub(crate) fn times(&self) -> [(&'static str, f64); 4] {
        [
            ("data", self.data),
            ("compute", self.compute),
            ("communication", self.communication),
            ("other", self.other),
        ]
    }
}

/// Measures from each step's end to the next one's.
pub(super) struct Stopwatch {
    process: Arc<Process>,
    last_step: Instant,
    sent: [u64; 3],
    starved_since: Option<Instant>,
    starved: Duration,
}

impl Stopwatch {
    pub(super) fn new(process: &Arc<Process>) -> Self {
        Self {
            process: process.clone(),
            last_step: Instant::now(),
            sent: process.sent(),
            starved_since: None,
            starved: Duration::ZERO,
        }
    }

    /// With what was sent since the last step.
    pub(super) fn exclude(&mut self, time: Duration) {
        (self.last_step, self.sent) = (self.last_step + time, self.process.sent());
    }

    pub(super) fn starve(&mut self, is_starved: bool) {
        let now = Instant::now();
        self.starved += self.starved_since.map_or(Duration::ZERO, |since| now - since);
        self.starved_since = is_starved.then_some(now);
    }

    /// Adds a step that has just ended to `usage`. Returns the seconds since the one before.
    pub(super) fn lap(&mut self, usage: &mut Usage, compute: Duration, communication: Duration) -> f64 {
        let (now, data, sent) = (Instant::now(), std::mem::take(&mut self.starved), self.process.sent());
        let (whole, before) =
            (now - std::mem::replace(&mut self.last_step, now), std::mem::replace(&mut self.sent, sent));
        usage.data += data.as_secs_f64();
        usage.compute += compute.as_secs_f64();
        usage.communication += communication.as_secs_f64();
        usage.other += whole.saturating_sub(data + compute + communication).as_secs_f64();
        let counts = [&mut usage.bytes_sent, &mut usage.gradient_bytes_sent, &mut usage.messages_sent];
        counts.into_iter().zip(sent).zip(before).for_each(|((count, now), before)| *count += now - before);
        whole.as_secs_f64()
    }

    /// From the process's counts to one worker's share.
    pub(super) fn share(&self, usage: Usage) -> Usage {
        let [bytes_sent, gradient_bytes_sent, messages_sent] =
            [usage.bytes_sent, usage.gradient_bytes_sent, usage.messages_sent]
                .map(|count| count / self.process.topology.workers as u64);
        Usage { bytes_sent, gradient_bytes_sent, messages_sent, ..usage }
    }
}

/// Each epoch comes with its own worker's usage, and leaves with every worker's.
pub(super) fn gather(epochs: StreamVec<'_, u64, Epoch>) -> StreamVec<'_, u64, Epoch> {
    let (index, peers) = (epochs.scope().index(), epochs.scope().peers());
    let told = epochs.clone().map(move |epoch| (epoch.epoch, index, epoch.workers[0].clone())).broadcast();
    epochs.binary(told, Pipeline, Pipeline, "Usage", |_, _| {
        let (mut own, mut all) = (BTreeMap::new(), BTreeMap::<u64, BTreeMap<usize, Usage>>::new());
        move |epochs, told, output| {
            epochs.for_each(|message, epochs| {
                own.extend(
                    epochs.drain(..).map(|epoch| (epoch.epoch, (message.delayed(&epoch.epoch, 0), epoch))),
                )
            });
            told.for_each(|_, told| {
                told.drain(..).for_each(|(epoch, worker, usage)| {
                    _ = all.entry(epoch).or_default().insert(worker, usage)
                })
            });
            while let Some(first) =
                own.first_entry().filter(|first| all.get(first.key()).is_some_and(|all| all.len() == peers))
            {
                let (number, (time, epoch)) = first.remove_entry();
                let workers = all.remove(&number).into_iter().flat_map(BTreeMap::into_values).collect();
                output.session(&time).give_container(&mut vec![Epoch { workers, ..epoch }]);
            }
        }
    })
}
