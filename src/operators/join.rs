//! Adds a table's columns to the samples that have its keys.
//!
//! The table is loaded once for a phase, before its first step. A small one is read by every process. Of a large one,
//! each worker reads some blocks and sends each row to the worker that owns its key, which then answers for that key.

use std::sync::Arc;

use super::by_key::{Answered, Request, ask_owners};
use super::flow::Flow;
use super::numbered::numbered;
use super::offload::{offload, offload_in_parallel};
use super::stream::SampleStream;
use crate::audit::Ledger;
use crate::cluster::ProcessGroup;
use crate::data::{Join, JoinKey, JoinTable, Manifest, Matches, Reader, RejectedRows, Unmatched};
use crate::state::{TimeUnit, cannot_resume};
use crate::{Error, Result, Samples};

/// A join before the shuffle gets a warning if it adds more than this to the buffer.
const LARGE_BUFFER_BYTES: u64 = 1 << 30;

pub(super) fn join<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    join: &Join,
) -> SampleStream<'scope> {
    let table = flow.or_abort(table_of(flow, join).map_err(|error| join.blame(error)));
    warn_of_large_buffer(flow, join, &table);
    let may_drop = match join.unmatched {
        Unmatched::Error => flow.spec.plan.manifest.source.most_bad_rows() > 0,
        rule => rule == Unmatched::Drop,
    };
    let ledger = if may_drop { flow.ledger() } else { flow.ledger.clone() };
    let joiner = Joiner { join: join.clone(), table: table.clone(), ledger };
    let on = join.on.clone();
    if !table.is_partitioned {
        let (name, work) = numbered(flow, "join", move |samples, _| {
            let answers = vec![table.find(samples.join_keys(&on)?.iter())?];
            joiner.attach(Answered {
                places: (0..samples.len()).map(|row| (0, row)).collect(),
                samples,
                answers,
            })
        });
        return offload_in_parallel(stream, &name, "join", flow.stage_threads(), Box::new(work));
    }

    // A later stage's number is in the ids of the rows that it makes, so it must not depend on the table's size.
    let name = format!("stage {} (join)", flow.next_stage());
    let keys = move |samples: &Samples| {
        Ok(samples.join_keys(&on)?.into_iter().map(|key| (key.route(), key)).collect())
    };
    let answered = ask_owners(stream, flow, "join", keys, |requests| {
        offload(requests, "Find", "join", move |request: Request<JoinKey>| {
            Ok(vec![request.try_reply(|keys| table.find(keys.iter().map(|(_, key)| key)))?])
        })
    });
    let place = name.clone();
    offload(answered, &name, "join", move |answered| {
        let joined = joiner.attach(answered).map_err(|error| error.within(&place))?;
        Ok(Vec::from_iter(Some(joined).filter(|joined| !joined.is_empty())))
    })
}

struct Joiner {
    join: Join,
    table: Arc<JoinTable>,
    ledger: Ledger,
}

impl Joiner {
    fn attach(&self, Answered { samples, answers, places }: Answered<Matches>) -> Result<Samples> {
        let joined = self.table.attach(&samples, &answers, &places)?;
        let unmatched = (0..samples.len()).filter(|&row| !answers[places[row].0].is_found[places[row].1]);
        let mut rejected = RejectedRows::default();
        match self.join.unmatched {
            Unmatched::Null => {}
            Unmatched::Drop => rejected.skipped.extend(unmatched),
            Unmatched::Error => {
                for row in unmatched {
                    let key = &samples.slice(row, 1).join_keys(&self.join.on)?[0];
                    let problem = format!(
                        "its {:?} is {key}, which the joined table lacks; add it there, or choose with Join::unmatched",
                        self.join.on
                    );
                    rejected.bad.insert(row, problem);
                }
            }
        }
        let none = joined.slice(0, 0);
        Ok(self.ledger.drop_rejected(joined, &rejected)?.pop().unwrap_or(none))
    }
}

/// Refuses a resume with more or fewer joins. All operators must be wired.
pub(super) fn check_join_count(flow: &Flow) -> Result<()> {
    let now = flow.joins.borrow().len();
    match flow.spec.checkpoint().map(|checkpoint| checkpoint.state.joins.len()) {
        Some(before) if before != now => {
            Err(cannot_resume(format!("the number of joins was {before} and is now {now}")))
        }
        _ => Ok(()),
    }
}

/// Returns this worker's table, and loads it if the phase has not yet. All workers must call it.
fn table_of(flow: &Flow, join: &Join) -> Result<Arc<JoinTable>> {
    let number = flow.joins.borrow().len();
    let slot = (number, join.identity()?);
    let known = flow.spec.join_tables.lock().unwrap().get(&slot).cloned();
    let table = known.map_or_else(|| load(flow, join, number), Ok)?;
    flow.spec.join_tables.lock().unwrap().insert(slot, table.clone());
    flow.joins.borrow_mut().push(table.record.clone());
    Ok(table)
}

fn load(flow: &Flow, join: &Join, number: usize) -> Result<Arc<JoinTable>> {
    let group = &flow.worker.group;
    let manifest = group.once_per_process(|| join.open().map(Arc::new))?;
    manifest
        .warnings
        .iter()
        .for_each(|warning| flow.warn(format!("the table joined on {:?}: {warning}", join.on)));
    let mut table = JoinTable::new(join, manifest.clone(), group.topology.processes)?;
    group.check_equal(|| {
        let record = &table.record;
        let facts = [
            ("the join", record.settings.clone()),
            ("its fingerprint", record.fingerprint.clone()),
            ("its broadcast_bytes", join.broadcast_bytes.to_string()),
        ];
        facts.map(|(name, value)| (name.to_owned(), value)).into()
    })?;
    let saved = flow.spec.checkpoint().and_then(|checkpoint| checkpoint.state.joins.get(number));
    if let Some(change) = saved.and_then(|saved| saved.change_to(&table.record)) {
        return Err(cannot_resume(change));
    }

    let (table, bad_rows) = if table.is_partitioned {
        let own = load_own_keys(&mut table, &manifest, group)?;
        (Arc::new(table), group.all_gather(own)?.iter().sum())
    } else {
        group.once_per_process(|| {
            load_whole(&mut table, &manifest).map(|bad_rows| (Arc::new(table), bad_rows))
        })?
    };
    let most = manifest.source.most_bad_rows();
    if bad_rows > most {
        return Err(Error::data(format!(
            "{bad_rows} rows are bad, more than its skip_bad_rows({most}) allows"
        )));
    } else if bad_rows > 0 {
        flow.warn(format!("the table joined on {:?} has {bad_rows} bad rows, which are left out", join.on));
    }
    Ok(table)
}

/// Returns the number of bad rows.
fn load_whole(table: &mut JoinTable, manifest: &Arc<Manifest>) -> Result<u64> {
    let mut reader = Reader::new(manifest.clone());
    let mut allowed = manifest.source.most_bad_rows();
    (0..manifest.block_count())
        .try_for_each(|block| table.add(&reader.read_good_rows(block, &mut allowed)?))?;
    Ok(manifest.source.most_bad_rows() - allowed)
}

/// Each worker reads one block in a round, so no more than those are on their way. Returns this worker's bad rows.
fn load_own_keys(table: &mut JoinTable, manifest: &Arc<Manifest>, group: &ProcessGroup) -> Result<u64> {
    let workers = group.world_size();
    let rounds = manifest.block_count().div_ceil(workers as u32);
    let mut reader = Reader::new(manifest.clone());
    let mut allowed = manifest.source.most_bad_rows();
    for block in (group.rank as u32 * rounds..).take(rounds as usize) {
        let mut parts = vec![None; workers];
        if block < manifest.block_count() {
            parts = table
                .deal(&reader.read_good_rows(block, &mut allowed)?, workers)?
                .into_iter()
                .map(Some)
                .collect();
        }
        let received = group.all_to_all(parts)?;
        let received: Vec<_> = received.iter().flatten().filter(|part| !part.is_empty()).collect();
        if !received.is_empty() {
            table.add(&Samples::concat(&received)?)?;
        }
    }
    crate::device::release_freed_memory();
    Ok(manifest.source.most_bad_rows() - allowed)
}

fn warn_of_large_buffer(flow: &Flow, join: &Join, table: &JoinTable) {
    let added = flow.spec.plan.order().buffer_rows.saturating_mul(table.row_bytes);
    if flow.is_training() && flow.time_unit() == TimeUnit::Windows && added > LARGE_BUFFER_BYTES {
        flow.warn(format!(
            "the join on {:?} adds {} MiB to the shuffle buffer; join after the shuffle, or lower --shuffle-buffer",
            join.on,
            added >> 20
        ));
    }
}
