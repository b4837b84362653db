//! Adds up one worker's steps into epochs, and measures where its time went.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cluster::{ProcessGroup, Sent};
use crate::plan::{DataflowSpec, Purpose};
use crate::state::{Epoch, EpochTotals, Step};
use crate::{Error, Result};

pub(crate) struct EpochTracker {
    /// The totals of the epochs that have not closed.
    open: BTreeMap<u64, EpochTotals>,
    group: Arc<ProcessGroup>,
    trains: bool,
    phase: u64,
    length_is_in_steps: bool,
    last_step_ended: Instant,
    /// What the process had sent when the last step ended.
    sent: Sent,
    waits_for_data_since: Option<Instant>,
    /// The time spent waiting for data since the last step.
    data_wait: Duration,
}

impl EpochTracker {
    pub(crate) fn new(spec: &DataflowSpec, group: &Arc<ProcessGroup>) -> Self {
        let so_far = spec.checkpoint().map(|checkpoint| checkpoint.state.totals.clone()).unwrap_or_default();
        Self {
            open: [(spec.first_state().cursor.epoch, so_far)].into(),
            group: group.clone(),
            trains: spec.purpose == Purpose::Train,
            phase: spec.phase_start.phase,
            length_is_in_steps: spec.plan.settings.steps.is_some(),
            last_step_ended: Instant::now(),
            sent: group.sent(),
            waits_for_data_since: None,
            data_wait: Duration::ZERO,
        }
    }

    /// Leaves `time` out of the epoch, and also what was sent since the last step.
    pub(crate) fn exclude(&mut self, time: Duration) {
        self.last_step_ended += time;
        self.sent = self.group.sent();
    }

    /// A worker waits for data while it could take a step and has no batch.
    pub(crate) fn set_waits_for_data(&mut self, waits: bool) {
        let now = Instant::now();
        self.data_wait += self.waits_for_data_since.map_or(Duration::ZERO, |since| now - since);
        self.waits_for_data_since = waits.then_some(now);
    }

    /// Adds a step that has just ended, with all the time since the step before.
    pub(crate) fn add(
        &mut self,
        step: &Step,
        has_gradient: bool,
        compute: Duration,
        communication: Duration,
    ) {
        let now = Instant::now();
        let whole = now - std::mem::replace(&mut self.last_step_ended, now);
        let data = std::mem::take(&mut self.data_wait);
        let before = std::mem::replace(&mut self.sent, self.group.sent());

        let totals = self.open.entry(step.epoch).or_default();
        totals.add(step, whole.as_secs_f64());
        totals.had_gradient |= has_gradient;
        let usage = &mut totals.usage;
        usage.data += data.as_secs_f64();
        usage.compute += compute.as_secs_f64();
        usage.communication += communication.as_secs_f64();
        usage.other += whole.saturating_sub(data + compute + communication).as_secs_f64();
        usage.bytes_sent += self.sent.bytes - before.bytes;
        usage.gradient_bytes_sent += self.sent.float_bytes - before.float_bytes;
        usage.messages_sent += self.sent.writes - before.writes;
    }

    pub(crate) fn so_far(&self, epoch: u64) -> EpochTotals {
        self.open.get(&epoch).cloned().unwrap_or_default()
    }

    pub(crate) fn close(&mut self, epoch: u64) -> Result<Epoch> {
        let mut totals = self.open.remove(&epoch).unwrap_or_default();
        let usage = &mut totals.usage;
        for count in [&mut usage.bytes_sent, &mut usage.gradient_bytes_sent, &mut usage.messages_sent] {
            *count /= self.group.topology.workers as u64;
        }
        let had_gradient = totals.had_gradient;
        let record = totals.into_epoch(epoch, self.phase);
        if self.trains && !record.heads.is_empty() && !had_gradient {
            return Err(Error::user(format!(
                "no loss in epoch {epoch} depended on a parameter, so nothing was learnt; look for a detach, \
                 a no_grad or a pattern that freezes everything"
            )));
        }
        if self.length_is_in_steps && record.steps == 0 {
            return Err(Error::data(format!(
                "every row of epoch {epoch} was dropped, so --steps is never reached; check the filters"
            )));
        }
        Ok(record)
    }
}
