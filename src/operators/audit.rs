//! Checks that every sample was trained once, as a differential collection over epochs.
//!
//! For each block: planned + added − dropped − untrained − trained must be empty. The differences
//! are counts and sums of hashes, so the cost follows the blocks rather than the rows. The operators write
//! to their worker's ledger beside the streams, and the ledger enters the collection when the frontier of
//! the steps has passed its epoch.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::{AsCollection, VecCollection};
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::vec::{Broadcast, Map};
use timely::dataflow::operators::{Capability, Inspect, Operator};
use timely::progress::frontier::MutableAntichain;

use super::control::Control;
use super::credit::Gates;
use super::epoch_plans::EpochPlans;
use super::flow::Flow;
use crate::audit::{EpochTracker, Findings, Ledger};
use crate::cluster::Supervisor;
use crate::plan::Plan;
use crate::state::{Epoch, Finding, Step, Tally, Usage};

/// The epochs that have entered the collection and wait for their findings.
type Pending = Rc<RefCell<VecDeque<Epoch>>>;

/// What the audit needs of the flow. It is built outside the flow's scope.
pub(super) struct Inputs {
    pub(super) control: Rc<Control>,
    ledger: Ledger,
    gates: Rc<Gates>,
    tracker: Rc<RefCell<EpochTracker>>,
    plan: Plan,
    plans: Rc<EpochPlans>,
    supervisor: Arc<Supervisor>,
    epochs: Range<u64>,
    /// The epoch within which the dataflow has resumed, if it has.
    resumed: Option<u64>,
}

impl Inputs {
    pub(super) fn of(flow: &Flow) -> Self {
        let cursor = flow.spec.first_state().cursor;
        Self {
            plans: flow.plans.clone(),
            resumed: (cursor.batched > 0).then_some(cursor.epoch),
            control: flow.control.clone(),
            ledger: flow.ledger.clone(),
            gates: flow.gates.clone(),
            tracker: flow.tracker.clone(),
            plan: flow.spec.plan.clone(),
            supervisor: flow.worker.supervisor.clone(),
            epochs: cursor.epoch..flow.spec.end_epoch(),
        }
    }
}

pub(super) fn audit(steps: StreamVec<'_, u64, Step>, inputs: Inputs) -> StreamVec<'_, u64, Epoch> {
    let pending = Pending::default();
    let control = inputs.control.clone();
    let plan = inputs.plan.clone();
    let supervisor = inputs.supervisor.clone();
    let resumed = inputs.resumed;
    let findings = close_ledgers(steps, inputs, pending.clone()).consolidate();

    let epochs = check(findings.inner.broadcast(), plan, resumed, supervisor, pending);
    gather_usage(epochs).inspect(move |epoch| control.epoch_ended(epoch))
}

fn close_ledgers(
    steps: StreamVec<'_, u64, Step>,
    Inputs { control, ledger, gates, tracker, plans, supervisor, epochs, .. }: Inputs,
    pending: Pending,
) -> VecCollection<'_, u64, Finding, Tally> {
    let scope = steps.scope();
    let rank = scope.index();
    let workers = scope.peers();
    let entries: StreamVec<u64, _> = steps.unary_frontier(Pipeline, "Ledger", |capability, info| {
        control.activate_on_command(scope.activator_for(info.address));
        let mut next = Some(capability.delayed(&epochs.start));
        move |(input, frontier), output| {
            input.for_each(|_, steps| steps.clear());
            let end = gates.stopped_after().unwrap_or(epochs.end);
            let closes = |epoch: u64| epoch < end && !frontier.less_equal(&epoch) && control.allows(epoch);
            while let Some(time) = next.as_mut().filter(|time| closes(***time)) {
                let epoch = **time;
                let findings = ledger.close(epoch, (0..).zip(plans.close(epoch)).skip(rank).step_by(workers));
                output
                    .session(&*time)
                    .give_iterator(findings.into_iter().map(|(key, tally)| (key, epoch, tally)));
                pending.borrow_mut().push_back(supervisor.or_abort(tracker.borrow_mut().close(epoch)));
                time.downgrade(&(epoch + 1));
            }
            next.take_if(|time| frontier.is_empty() && **time >= end);
        }
    });
    entries.as_collection()
}

/// This operator lives as long as the dataflow, so it is also what unwinds the worker when the run has failed.
fn check(
    findings: StreamVec<'_, u64, (Finding, u64, Tally)>,
    plan: Plan,
    resumed: Option<u64>,
    supervisor: Arc<Supervisor>,
    pending: Pending,
) -> StreamVec<'_, u64, Epoch> {
    let worker = findings.scope().worker();
    findings.unary_frontier(Pipeline, "Audit", |capability, info| {
        let waker = worker.sync_activator_for(info.address.to_vec());
        let hook = supervisor.on_failure(move || _ = waker.activate());
        let mut next = Some(capability);
        let mut found = BTreeMap::<u64, Findings>::new();
        move |(input, frontier), output| {
            hook.abort_if_failed();
            input.for_each(|_, findings| {
                for (finding, epoch, tally) in findings.drain(..) {
                    found.entry(epoch).or_default().0.insert(finding, tally);
                }
            });
            while let Some((time, epoch)) = next_complete(&mut next, frontier, &pending) {
                let findings = found.remove(&epoch.epoch).unwrap_or_default();
                output
                    .session(&time)
                    .give_container(&mut vec![supervisor.or_abort(findings.check(epoch, &plan, resumed))]);
            }
            next.take_if(|_| frontier.is_empty());
        }
    })
}

/// Returns the next epoch whose findings have all come, and a capability to send at it.
fn next_complete(
    next: &mut Option<Capability<u64>>,
    frontier: &MutableAntichain<u64>,
    pending: &Pending,
) -> Option<(Capability<u64>, Epoch)> {
    let mut pending = pending.borrow_mut();
    pending.front().filter(|epoch| !frontier.less_equal(&epoch.epoch))?;
    let epoch = pending.pop_front()?;
    let next = next.as_mut()?;
    let time = next.delayed(&epoch.epoch);
    next.downgrade(&(epoch.epoch + 1));
    Some((time, epoch))
}

/// Each epoch comes with its own worker's usage, and leaves with every worker's.
fn gather_usage(epochs: StreamVec<'_, u64, Epoch>) -> StreamVec<'_, u64, Epoch> {
    let index = epochs.scope().index();
    let peers = epochs.scope().peers();
    let usages = epochs.clone().map(move |epoch| (epoch.epoch, index, epoch.workers[0].clone())).broadcast();
    epochs.binary(usages, Pipeline, Pipeline, "Usage", |_, _| {
        let mut own = BTreeMap::new();
        let mut all = BTreeMap::<u64, BTreeMap<usize, Usage>>::new();
        move |epochs, usages, output| {
            epochs.for_each(|message, epochs| {
                for epoch in epochs.drain(..) {
                    own.insert(epoch.epoch, (message.delayed(&epoch.epoch, 0), epoch));
                }
            });
            usages.for_each(|_, usages| {
                for (epoch, worker, usage) in usages.drain(..) {
                    all.entry(epoch).or_default().insert(worker, usage);
                }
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
