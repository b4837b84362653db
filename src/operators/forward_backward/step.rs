//! One step on one worker: which of its micro-batches runs next.
//!
//! One runs at a time, until it finishes or waits for a global sum. So a worker keeps to its
//! threads, and without global sums to the activations of one micro-batch.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use crossbeam_channel::Sender;
use serde::{Deserialize, Serialize};

use super::Control;
use super::lane::{Event, Lane, Lanes, Task};
use super::rounds::{Call, Rounds};
use crate::Result;
use crate::data::Suspect;
use crate::nn::{HeadShare, Observation};
use crate::operators::allreduce::Subtrees;
use crate::operators::census::{Census, Run};
use crate::optim::schedule::Progress;

/// One worker's part of a step.
pub(crate) struct Gradient {
    pub(crate) summary: Summary,
    pub(crate) subtrees: Subtrees,
}

/// What travels with a worker's gradient. Lists are by the rank of the micro-batch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) phase: u64,
    pub(crate) progress: Progress,
    pub(crate) rate_factor: f64,
    pub(crate) control: Control,

    pub(crate) rows: u64,
    pub(crate) heads: Vec<(usize, Vec<HeadShare>)>,
    pub(crate) sample_ids: Vec<(usize, Vec<u64>)>,
    pub(crate) observations: Vec<(usize, Observation)>,
    pub(crate) suspects: Vec<Suspect>,
    /// The buffers that micro-batch 0 changed.
    pub(crate) buffers: Vec<(usize, Bytes)>,
}

impl Summary {
    /// Without what the worker `to` has no use for. A process has `local` workers.
    pub(crate) fn for_worker(&self, to: usize, local: usize) -> Self {
        // A process has one copy of the buffers and one of the metrics.
        let (first, first_in_process) = (to == 0, to.is_multiple_of(local));
        let wanted = |(_, one): &&(usize, Observation)| {
            if one.predictions.is_some() { first } else { first_in_process }
        };
        Self {
            heads: self.heads.clone(),
            sample_ids: if first { self.sample_ids.clone() } else { Vec::new() },
            observations: self.observations.iter().filter(wanted).cloned().collect(),
            suspects: self.suspects.clone(),
            buffers: if first_in_process { self.buffers.clone() } else { Vec::new() },
            ..*self
        }
    }
}

/// A call for the worker in the first field, from the micro-batch in the second.
pub(super) type Addressed = (usize, usize, Call);

pub(super) struct Running {
    /// `None` once the gradient has been sent.
    summary: Option<Summary>,
    subtrees: Arc<Mutex<Subtrees>>,
    micro_batches: usize,
    /// The workers that have micro-batches.
    holders: BTreeSet<usize>,
    unstarted: VecDeque<Run>,
    active: Option<(usize, Lane)>,
    asking: BTreeMap<usize, (Lane, Sender<Call>)>,
    answered: VecDeque<(usize, Call)>,
}

impl Running {
    pub(super) fn new(census: Census, summary: Summary, log_samples: bool) -> Self {
        let logged = census.own.iter().filter(|_| log_samples);
        let sample_ids = logged.map(|run| (run.rank, run.samples.ids().to_vec())).collect();

        Self {
            summary: Some(Summary { sample_ids, ..summary }),
            subtrees: Arc::default(),
            micro_batches: census.holders.len(),
            holders: census.holders.into_iter().collect(),
            unstarted: census.own.into(),
            active: None,
            asking: BTreeMap::new(),
            answered: VecDeque::new(),
        }
    }

    /// Does what has become possible. Returns the calls to send, and in the end the gradient.
    pub(super) fn advance(
        &mut self,
        lanes: &mut Lanes,
        rounds: &mut Rounds,
    ) -> Result<(Vec<Addressed>, Option<Gradient>)> {
        let mut calls = Vec::new();
        let Some(summary) = &mut self.summary else { return Ok((calls, None)) };

        if let Some(event) = lanes.event() {
            let (rank, lane) = self.active.take().expect("an event comes from the active lane");
            let call = match event {
                Event::Called { call, reply } => {
                    self.asking.insert(rank, (lane, reply));
                    call
                }
                Event::Finished { heads, buffers, suspect, observation } => {
                    summary.observations.extend(observation.map(|one| (rank, *one)));
                    summary.suspects.extend(suspect);
                    lanes.release(lane);
                    summary.heads.push((rank, heads));
                    summary.buffers.extend(buffers);
                    Call::Done
                }
            };
            calls.extend(self.holders.iter().map(|&holder| (holder, rank, call.clone())));
        }

        let place = |error: crate::Error| error.within(format!("the model, step {}", summary.control.step()));
        while let Some((answer, ranks)) = rounds.answer(self.micro_batches).map_err(place)? {
            let own = ranks.into_iter().filter(|rank| self.asking.contains_key(rank));
            self.answered.extend(own.map(|rank| (rank, answer.clone())));
        }

        if self.active.is_some() {
            return Ok((calls, None));
        }
        if let Some((rank, answer)) = self.answered.pop_front() {
            let (lane, reply) = self.asking.remove(&rank).expect("an answer has a question");
            // The lane is gone only if the run has failed.
            let _ = reply.send(answer);
            self.active = Some((rank, lane));
        } else if let Some(Run { rank, samples, .. }) = self.unstarted.pop_front() {
            let (epoch, step, batch_rows) =
                (summary.control.after.cursor.epoch, summary.control.step(), summary.rows);
            let (micro_batches, subtrees) = (self.micro_batches, self.subtrees.clone());
            let task = Task { samples, rank, micro_batches, epoch, step, batch_rows, subtrees };
            self.active = Some((rank, lanes.start(task)));
        } else if self.asking.is_empty() {
            let subtrees = std::mem::take(&mut *self.subtrees.lock().unwrap());
            return Ok((calls, self.summary.take().map(|summary| Gradient { summary, subtrees })));
        }
        Ok((calls, None))
    }
}
