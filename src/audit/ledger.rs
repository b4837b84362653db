//! One worker's record of what became of each block's rows, as counts and sums of hashes.

use std::collections::{BTreeMap, BTreeSet};
use std::num::Wrapping;
use std::sync::{Arc, Mutex};

use crate::data::{Manifest, RejectedRows};
use crate::order::{BlockIndex, Key};
use crate::state::{Account, Balances, Finding, LedgerEntry, Tally, add_tallies};
use crate::{Result, Samples};

/// An epoch's tallies, kept apart by whether a resume would make them again.
#[derive(Default)]
struct EpochCounts {
    /// The tallies from before `batch`. A resume makes them again from the cursor's window on.
    unbatched: Balances,
    /// The tallies of each batch whose step is not over.
    batched: BTreeMap<u64, Balances>,
    settled: Balances,
    bad_rows: u64,
}

/// Where an operator declares the rows that it drops or adds. The audit fails on any other change.
///
/// Declare on the worker that makes the change, before letting go of the rows' timestamp.
#[doc(alias = "audit")]
#[derive(Clone)]
pub struct Ledger {
    manifest: Arc<Manifest>,
    index: Arc<BlockIndex>,
    /// The counts of each epoch in flight.
    epochs: Arc<Mutex<BTreeMap<u64, EpochCounts>>>,
}

pub(super) fn hash(id: u64) -> Wrapping<i64> {
    Wrapping(Key::new(0).with(id).bits() as i64)
}

impl Ledger {
    pub(crate) fn new(manifest: Arc<Manifest>) -> Self {
        Self { index: Arc::new(manifest.block_index()), manifest, epochs: Arc::default() }
    }

    /// Declares that these samples will not be trained in their epoch.
    pub fn dropped(&self, samples: &Samples) {
        self.enter_rows(samples.epoch(), samples.batch, Account::Dropped, identities(samples));
    }

    /// Declares that these samples will be trained besides those that were planned.
    pub fn added(&self, samples: &Samples) {
        self.enter_rows(samples.epoch(), samples.batch, Account::Added, identities(samples));
    }

    /// Drops the rejected rows, and returns the rest if any are left. It fails if this worker's bad rows alone
    /// are past the limit; the audit adds up those of all workers.
    pub(crate) fn drop_rejected(&self, samples: Samples, rejected: &RejectedRows) -> Result<Vec<Samples>> {
        let Some(stays) = rejected.mask(samples.len()) else { return Ok(vec![samples]) };
        let before = {
            let mut epochs = self.epochs.lock().unwrap();
            let count = &mut epochs.entry(samples.epoch()).or_default().bad_rows;
            std::mem::replace(count, *count + rejected.bad.len() as u64)
        };
        let allowed = usize::try_from(self.manifest.source.most_bad_rows().saturating_sub(before))
            .unwrap_or(usize::MAX);
        if let Some((&row, problem)) = rejected.bad.iter().nth(allowed) {
            return Err(self.manifest.refuse_bad_row(samples.identity(row).1, problem));
        }
        let identity = |&row: &usize| samples.identity(row);
        self.enter_rows(samples.epoch(), samples.batch, Account::Bad, rejected.bad.keys().map(identity));
        self.enter_rows(
            samples.epoch(),
            samples.batch,
            Account::Dropped,
            rejected.skipped.iter().filter(|row| !rejected.bad.contains_key(row)).map(identity),
        );
        Ok(Vec::from_iter(Some(samples.split(&stays)?.0).filter(|kept| !kept.is_empty())))
    }

    /// `epoch` is the step's epoch. It differs from the samples' own if an operator has delayed them.
    pub(crate) fn trained(&self, epoch: u64, samples: &Samples) {
        self.enter_rows(epoch, samples.batch, Account::Trained, identities(samples));
    }

    pub(crate) fn untrained(&self, samples: &Samples) {
        self.untrained_rows(samples.epoch(), identities(samples));
    }

    pub(crate) fn untrained_rows(&self, epoch: u64, rows: impl Iterator<Item = (u64, u64)>) {
        self.enter_rows(epoch, None, Account::Untrained, rows);
    }

    /// Enters a block's planned hashes. The audit enters the planned counts itself, from the
    /// manifest, so a block that is never read, or is read twice, still shows.
    pub(crate) fn reading(&self, epoch: u64, block: u32) {
        let hashes = self.manifest.ids(block).map(hash).sum();
        self.enter_tallies(epoch, None, Account::Planned, [(block, (0, hashes))]);
    }

    /// Declares a block as untrained, since the run was stopped before it was read.
    pub(crate) fn unread(&self, epoch: u64, block: u32) {
        self.enter_tallies(epoch, None, Account::Untrained, [(block, self.count(block))]);
    }

    /// Notes that the step of `batch` is over. If it was skipped, its rows count as dropped.
    pub(crate) fn settle(&self, epoch: u64, batch: u64, skipped: bool) {
        let mut epochs = self.epochs.lock().unwrap();
        let counts = epochs.entry(epoch).or_default();
        let later = counts.batched.split_off(&(batch + 1));
        let tallies = std::mem::replace(&mut counts.batched, later).into_values().flatten();
        let account =
            |account| if skipped && account == Account::Trained { Account::Dropped } else { account };
        add_tallies(
            &mut counts.settled,
            tallies.map(|((from, block), tally)| ((account(from), block), tally)),
        );
    }

    /// Returns the entries that a resume would not make again, given the blocks that it would not read.
    pub(crate) fn save(&self, epoch: u64, passed: &BTreeSet<u32>) -> Vec<LedgerEntry> {
        let epochs = self.epochs.lock().unwrap();
        let Some(counts) = epochs.get(&epoch) else { return Vec::new() };
        let unbatched = counts.unbatched.iter().filter(|((_, block), _)| passed.contains(block));
        unbatched.chain(&counts.settled).map(LedgerEntry::of).collect()
    }

    pub(crate) fn restore(&self, epoch: u64, entries: Vec<LedgerEntry>) {
        add_tallies(
            &mut self.epochs.lock().unwrap().entry(epoch).or_default().settled,
            entries.into_iter().map(LedgerEntry::into_tally),
        );
    }

    /// Takes out this worker's part of an epoch's findings, with the planned counts of `blocks` entered.
    ///
    /// A block whose rows all stayed on this worker balances here, and so is left out.
    pub(crate) fn close(&self, epoch: u64, blocks: impl Iterator<Item = u32>) -> Vec<(Finding, Tally)> {
        let counts = self.epochs.lock().unwrap().remove(&epoch).unwrap_or_default();
        let planned = blocks.map(|block| ((Account::Planned, block), self.count(block)));
        let entered = counts.batched.into_values().chain([counts.unbatched, counts.settled]).flatten();
        let mut totals = Balances::new();
        let mut remainders = Vec::<Tally>::new();
        let mut findings = Vec::new();
        for ((account, block), (rows, hashes)) in planned.chain(entered) {
            add_tallies(&mut totals, [((account, 0), (rows, hashes))]);
            if account == Account::Bad {
                findings.push((Finding::BadRows(block), (rows, hashes)));
            }
            let sign = if matches!(account, Account::Planned | Account::Added) { 1 } else { -1 };
            remainders.resize(remainders.len().max(block as usize + 1), Tally::default());
            remainders[block as usize].0 += sign * rows;
            remainders[block as usize].1 += Wrapping(sign) * hashes;
        }
        let remainders = (0..).map(Finding::Remainder).zip(remainders);
        findings.extend(remainders.filter(|(_, tally)| *tally != Tally::default()));
        findings.extend(totals.into_iter().map(|((account, _), tally)| (Finding::Total(account), tally)));
        findings
    }

    fn count(&self, block: u32) -> Tally {
        let ids = self.manifest.ids(block);
        ((ids.end - ids.start) as i64, Wrapping(0))
    }

    fn enter_rows(
        &self,
        epoch: u64,
        batch: Option<u64>,
        account: Account,
        rows: impl Iterator<Item = (u64, u64)>,
    ) {
        // A batch comes from the few blocks of its window, so most rows are added up here and not in the map.
        const RECENT: usize = 64;
        let mut recent = [(0, Tally::default()); RECENT];
        let mut evicted = Vec::new();
        for (id, origin) in rows {
            let block = self.index.block_of(origin);
            let slot = &mut recent[block as usize % RECENT];
            if slot.0 != block {
                evicted.push(std::mem::replace(slot, (block, Tally::default())));
            }
            slot.1.0 += 1;
            slot.1.1 += hash(id);
        }
        self.enter_tallies(
            epoch,
            batch,
            account,
            evicted.into_iter().chain(recent).filter(|(_, (rows, _))| *rows > 0),
        );
    }

    fn enter_tallies(
        &self,
        epoch: u64,
        batch: Option<u64>,
        account: Account,
        tallies: impl IntoIterator<Item = (u32, Tally)>,
    ) {
        let mut epochs = self.epochs.lock().unwrap();
        let EpochCounts { unbatched, batched, .. } = epochs.entry(epoch).or_default();
        let balances = batch.map_or(unbatched, |batch| batched.entry(batch).or_default());
        add_tallies(balances, tallies.into_iter().map(|(block, tally)| ((account, block), tally)));
    }
}

fn identities(samples: &Samples) -> impl Iterator<Item = (u64, u64)> {
    (0..samples.len()).map(|row| samples.identity(row))
}
