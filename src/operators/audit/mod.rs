//! Checks that every sample was trained once, as a differential collection over epochs.
//!
//! For each block: planned + added − dropped − untrained − trained must be empty. The differences
//! are counts and sums of hashes, so the cost follows the blocks rather than the rows. A worker's
//! ledger enters the collection when the frontier of the steps has passed its epoch.

mod epoch;
mod ledger;
mod usage;

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::{AsCollection, VecCollection};
use serde::{Deserialize, Serialize};
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::vec::Broadcast;
use timely::dataflow::operators::{Capability, Inspect, Operator};
use timely::progress::frontier::MutableAntichain;

pub use self::epoch::{Audit, Epoch};
pub(super) use self::epoch::{Totals, Tracker};
pub(super) use self::ledger::Entry;
pub use self::ledger::Ledger;
use self::ledger::{Account, Tally, hash};
pub use self::usage::Usage;
use super::credit::Gates;
use super::{Pause, Plan, Step};
use crate::cluster::Process;
use crate::data::Manifest;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
enum Finding {
    /// What is left of a block. There should be none.
    Remainder(u32),
    Total(Account),
    BadRows(u32),
}

/// Epochs that have been entered and await their verdict.
type Entered = Rc<RefCell<VecDeque<Epoch>>>;

/// What the audit reads of one worker's training.
pub(super) struct Books {
    pub(super) ledger: Ledger,
    pub(super) gates: Rc<Gates>,
    pub(super) tracker: Rc<Tracker>,
    pub(super) pause: Rc<Pause>,
}

pub(super) fn audit<'scope>(
    steps: StreamVec<'scope, u64, Step>,
    plan: &Plan,
    process: &Arc<Process>,
    books: Books,
) -> StreamVec<'scope, u64, Epoch> {
    let (entered, pause) = (Entered::default(), books.pause.clone());
    let entries = enter(steps, plan, books, process.clone(), entered.clone());

    let is_due = |(account, _): &(Account, u32)| matches!(account, Account::Planned | Account::Added);
    let due = entries.clone().filter(is_due);
    let settled = entries.clone().filter(move |entry| !is_due(entry));
    let remainders = due.concat(settled.negate()).map(|(_, block)| Finding::Remainder(block));
    let bad = entries
        .clone()
        .filter(|(account, _)| *account == Account::Bad)
        .map(|(_, block)| Finding::BadRows(block));
    let totals = entries.map(|(account, _)| Finding::Total(account));
    let findings = remainders.concat(totals).concat(bad).consolidate();

    usage::gather(verdicts(findings.inner.broadcast(), plan.manifest.clone(), process.clone(), entered))
        .inspect(move |epoch| pause.audited(epoch.epoch))
}

fn enter<'scope>(
    steps: StreamVec<'scope, u64, Step>,
    plan: &Plan,
    Books { ledger, gates, tracker, pause }: Books,
    process: Arc<Process>,
    entered: Entered,
) -> VecCollection<'scope, u64, (Account, u32), Tally> {
    let (index, peers) = (steps.scope().index() as u32, steps.scope().peers());
    let (epochs, blocks) = (plan.end_epoch(), plan.manifest.block_rows().len() as u32);
    let scope = steps.scope();
    let entries: StreamVec<u64, _> = steps.unary_frontier(Pipeline, "Ledger", |capability, info| {
        pause.wake(scope.activator_for(info.address));
        let mut next = Some(capability.delayed(&plan.cursor().epoch));
        move |(input, frontier), output| {
            input.for_each(|_, steps| steps.clear());
            let epochs = gates.stopped_after().unwrap_or(epochs);
            let closes = |epoch: u64| epoch < epochs && !frontier.less_equal(&epoch) && pause.allows(epoch);
            while let Some(time) = next.as_mut().filter(|time| closes(***time)) {
                let epoch = **time;
                let page = ledger.close(epoch, (index..blocks).step_by(peers));
                output
                    .session(&*time)
                    .give_iterator(page.into_iter().map(|(entry, tally)| (entry, epoch, tally)));
                entered.borrow_mut().push_back(process.or_abort(tracker.finish(epoch)));
                time.downgrade(&(epoch + 1));
            }
            next.take_if(|time| frontier.is_empty() && **time >= epochs);
        }
    });
    entries.as_collection()
}

/// Lives as long as the dataflow, so it is also what unwinds the worker when the run has failed.
fn verdicts<'scope>(
    findings: StreamVec<'scope, u64, (Finding, u64, Tally)>,
    manifest: Arc<Manifest>,
    process: Arc<Process>,
    entered: Entered,
) -> StreamVec<'scope, u64, Epoch> {
    let worker = findings.scope().worker();
    findings.unary_frontier(Pipeline, "Audit", |capability, info| {
        let waker = worker.sync_activator_for(info.address.to_vec());
        let watch = process.on_failure(move || _ = waker.activate());
        let (mut next, mut found) = (Some(capability), BTreeMap::<u64, BTreeMap<_, _>>::new());
        move |(input, frontier), output| {
            watch.abort_if_failed();
            input.for_each(|_, findings| {
                for (finding, epoch, tally) in findings.drain(..) {
                    found.entry(epoch).or_default().insert(finding, tally);
                }
            });
            while let Some((time, mut epoch)) = decided(&mut next, frontier, &entered) {
                let findings = found.remove(&epoch.epoch).unwrap_or_default();
                epoch.audit = process.or_abort(judge(epoch.epoch, &findings, &manifest));
                epoch.bad_places = process.or_abort(bad_places(epoch.audit.bad, &findings, &manifest));
                output.session(&time).give_container(&mut vec![epoch]);
            }
            next.take_if(|_| frontier.is_empty());
        }
    })
}

/// The next epoch whose findings are all in, and the right to send at it.
fn decided(
    next: &mut Option<Capability<u64>>,
    frontier: &MutableAntichain<u64>,
    entered: &Entered,
) -> Option<(Capability<u64>, Epoch)> {
    let mut entered = entered.borrow_mut();
    entered.front().filter(|epoch| !frontier.less_equal(&epoch.epoch))?;
    let epoch = entered.pop_front()?;
    let next = next.as_mut()?;
    let time = next.delayed(&epoch.epoch);
    next.downgrade(&(epoch.epoch + 1));
    Some((time, epoch))
}

fn judge(epoch: u64, findings: &BTreeMap<Finding, Tally>, manifest: &Manifest) -> Result<Audit> {
    let mut remainders = findings.iter().filter_map(|(finding, tally)| match finding {
        Finding::Remainder(block) => Some((*block, *tally)),
        _ => None,
    });
    if let Some((block, tally)) = remainders.next() {
        let others = match remainders.count() {
            0 => String::new(),
            count => format!(", and {count} more of the blocks are wrong"),
        };
        return Err(Error::new(
            ErrorKind::Audit,
            format!(
                "the audit of epoch {epoch} failed: {}{others}; an operator that drops or adds rows \
                 must declare them to the flow's ledger",
                describe(block, tally, manifest)
            ),
        ));
    }
    let total = |account| findings.get(&Finding::Total(account)).map_or(0, |(rows, _)| *rows as u64);
    Ok(Audit {
        planned: total(Account::Planned),
        added: total(Account::Added),
        dropped: total(Account::Dropped) + total(Account::Bad),
        bad: total(Account::Bad),
        untrained: total(Account::Untrained),
    })
}

/// The first few, unless there are too many.
fn bad_places(bad: u64, findings: &BTreeMap<Finding, Tally>, manifest: &Manifest) -> Result<String> {
    let places = findings.iter().filter_map(|(finding, tally)| match finding {
        Finding::BadRows(block) => Some(
            culprit(*block, *tally, manifest)
                .unwrap_or_else(|| format!("{} in {}", tally.0, manifest.name_rows(manifest.ids(*block)))),
        ),
        _ => None,
    });
    let (places, most) = (places.take(3).collect::<Vec<_>>().join("; "), manifest.source.most_bad_rows());
    if bad > most {
        return Err(Error::data(format!(
            "{bad} rows are bad, more than --skip-bad-rows {most} allows, among them {places}; `epochflow inspect --check` says why"
        )));
    }
    Ok(places)
}

/// If one source row is all that a tally has, the sum of hashes tells which.
fn culprit(block: u32, (rows, hashes): Tally, manifest: &Manifest) -> Option<String> {
    let id = manifest.ids(block).find(|&id| rows != 0 && hash(id) * std::num::Wrapping(rows) == hashes)?;
    Some(manifest.name_rows(id..id + 1))
}

fn describe(block: u32, tally @ (rows, _): Tally, manifest: &Manifest) -> String {
    match (culprit(block, tally, manifest), manifest.name_rows(manifest.ids(block))) {
        (Some(row), _) if rows > 0 => format!("{row} was lost"),
        (Some(row), _) => format!("{row} was repeated"),
        (None, block) if rows > 0 => format!("{rows} of {block} were lost"),
        (None, block) if rows < 0 => format!("{} of {block} were repeated or added", -rows),
        (None, block) => format!("of {block}, some were lost and as many repeated or added"),
    }
}
