//! Watches the processes of one start until all have ended, or until waiting for them has no more use.

use std::process::ExitStatus;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::child::Child;
use super::hosts::Slot;
use super::outcome::{Outcome, interruption, is_final};
use crate::Error;
use crate::cli::output::log_launch as log;
use crate::device::interrupted;

pub(super) const POLL: Duration = Duration::from_millis(10);
/// How long the other processes have to end by themselves once one has failed.
const GRACE: Duration = Duration::from_secs(8);
/// The same time when a restart will follow.
const GRACE_BEFORE_RESTART: Duration = Duration::from_millis(500);
/// A program may have work of its own after the run, and a last checkpoint may be large.
const DEFAULT_TIME_TO_END: Duration = Duration::from_secs(3600);
/// A process that takes longer than this to end is named.
const LATE: Duration = Duration::from_secs(10);
/// Less than this between heartbeats says nothing on a busy host.
const SHORTEST_SILENCE: Duration = Duration::from_secs(2);

pub(super) struct Watch<'a> {
    pub(super) slots: &'a [Slot],
    pub(super) may_restart: bool,
    pub(super) timeout: Option<Duration>,
}

impl Watch<'_> {
    /// `has_other_hosts` says whether the processes should stop, in order to move.
    pub(super) fn run(&self, children: &mut [Child], mut has_other_hosts: impl FnMut() -> bool) -> Outcome {
        let mut running: Vec<_> = (0..children.len()).collect();
        let mut ended = Vec::<(usize, ExitStatus)>::new();
        let mut since_failure = Duration::ZERO;
        let mut since_due = Duration::ZERO;
        let mut was_working = false;
        let mut is_stopping = false;
        let mut is_moving = false;
        loop {
            let slept = Instant::now();
            sleep(POLL);
            // The time during which the launcher itself was suspended does not count.
            let tick = slept.elapsed().min(10 * POLL);
            running.retain(|&index| {
                children[index].status().map(|status| ended.push((index, status))).is_none()
            });

            let has_failed = ended.iter().any(|(_, status)| !status.success());
            let restarts = (self.may_restart || is_moving)
                && !interrupted()
                && !ended.iter().any(|(_, status)| is_final(*status));
            if running.is_empty() || since_failure > if restarts { GRACE_BEFORE_RESTART } else { GRACE } {
                return Outcome::of(&ended, self.slots, is_moving);
            } else if has_failed {
                since_failure += tick;
                continue;
            }

            if let Some(outcome) = self.find_frozen(children, &running, tick) {
                return outcome;
            }
            if is_stopping || !ended.is_empty() {
                // A process that still sends heartbeats may be on its way to a checkpoint.
                let is_working = running.iter().any(|&index| children[index].is_in_a_run());
                let limit = self.timeout.filter(|_| !is_working).unwrap_or(DEFAULT_TIME_TO_END);
                let event = if is_stopping { "the request to stop" } else { "the first process's end" };
                if (since_due..since_due + tick).contains(&LATE) {
                    log(format!("waiting up to {limit:?} from {event} for {}", self.name(running[0])));
                }
                if std::mem::replace(&mut was_working, is_working) && !is_working {
                    since_due = Duration::ZERO;
                }
                since_due += tick;
                if since_due > limit {
                    return self.hung(running[0], &format!("did not end within {limit:?} of {event}"));
                }
            }

            if !is_stopping && ended.is_empty() && !interrupted() && has_other_hosts() {
                log("the hosts have changed, so the run stops after its step and goes on with those");
                is_moving = true;
            }
            if (is_moving || interrupted()) && !std::mem::replace(&mut is_stopping, true) {
                if !is_moving {
                    log("stopping after this step; the same signal again ends all at once");
                }
                children.iter_mut().for_each(Child::terminate);
            }
        }
    }

    fn find_frozen(&self, children: &[Child], running: &[usize], tick: Duration) -> Option<Outcome> {
        let timeout = self.timeout.map(|timeout| timeout.max(SHORTEST_SILENCE));
        running.iter().find_map(|&index| {
            let limit = children[index].add_silence(tick, timeout)?;
            Some(self.hung(index, &format!("showed no life for {limit:?}")))
        })
    }

    fn hung(&self, index: usize, problem: &str) -> Outcome {
        let text = format!("{} {problem}; check its host, or raise --timeout", self.name(index));
        if interrupted() {
            log(text);
            return Outcome::Failed(interruption());
        }
        Outcome::Lost(Error::cluster(text))
    }

    fn name(&self, index: usize) -> String {
        format!("process {index} on {}", self.slots[index].login)
    }
}
