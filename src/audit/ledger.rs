//! One worker's record of what became of each block's rows, as counts and sums of hashes.

use std::collections::BTreeMap;
use std::num::Wrapping;
use std::sync::{Arc, Mutex};

use crate::data::{Manifest, RejectedRows, TokenSum};
use crate::order::{BlockIndex, Key};
use crate::state::{Account, Balances, Cursor, Finding, LedgerEntry, Tally, Unit, add_tallies};
use crate::{Result, Samples};

/// An epoch's tallies, kept apart by whether a resume would make them again.
#[derive(Default)]
struct EpochCounts {
    /// Each window's tallies from before `batch`. A resume makes them again from the cursor's window on.
    unbatched: BTreeMap<u64, Balances>,
    /// The tallies of each batch whose step is not over.
    batched: BTreeMap<u64, Balances>,
    settled: Balances,
    bad_rows: u64,
}

/// When an entry is made, which decides whether a resume makes it again.
#[derive(Clone, Copy)]
enum When {
    Window(u64),
    Batch(u64),
}

impl When {
    /// No checkpoint follows a stop.
    const STOPPING: Self = Self::Window(u64::MAX);

    fn of(samples: &Samples) -> Self {
        samples.batch.map_or(Self::Window(samples.lineage.window), Self::Batch)
    }
}

/// Where an operator declares the rows that it drops or adds. The audit fails on any other change.
///
/// Declare on the worker that makes the change, before letting go of the rows' timestamp.
#[doc(alias = "audit")]
#[derive(Clone)]
pub struct Ledger {
    manifest: Arc<Manifest>,
    index: Arc<BlockIndex>,
    /// Whether a checkpoint may be taken. If not, all windows share their tallies, which takes less memory.
    is_saved: bool,
    /// The counts of each epoch in flight.
    epochs: Arc<Mutex<BTreeMap<u64, EpochCounts>>>,
}

pub(super) fn hash(id: u64) -> Wrapping<i64> {
    Wrapping(Key::new(0).with(id).bits() as i64)
}

impl Ledger {
    pub(crate) fn new(manifest: Arc<Manifest>, is_saved: bool) -> Self {
        Self { index: Arc::new(manifest.block_index()), manifest, is_saved, epochs: Arc::default() }
    }

    /// Declares that these samples will not be trained in their epoch.
    pub fn dropped(&self, samples: &Samples) {
        self.enter(samples.epoch(), When::of(samples), Account::Dropped, samples);
    }

    /// Declares that these samples will be trained besides those that were planned.
    pub fn added(&self, samples: &Samples) {
        self.enter(samples.epoch(), When::of(samples), Account::Added, samples);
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
        let (kept, left_out) = samples.split(&stays)?;
        let reasons = stays
            .values()
            .iter()
            .enumerate()
            .filter(|(_, stays)| !stays)
            .map(|(row, _)| Some(rejected.bad.contains_key(&row)));
        let (bad, skipped) = left_out.for_audit().split(&reasons.collect())?;
        self.enter(samples.epoch(), When::of(&samples), Account::Bad, &bad);
        self.dropped(&skipped);
        Ok(Vec::from_iter(Some(kept).filter(|kept| !kept.is_empty())))
    }

    /// `epoch` is the step's epoch. It differs from the samples' own if an operator has delayed them.
    pub(crate) fn trained(&self, epoch: u64, samples: &Samples) {
        self.enter(epoch, When::of(samples), Account::Trained, samples);
    }

    pub(crate) fn untrained(&self, samples: &Samples) {
        self.enter(samples.epoch(), When::STOPPING, Account::Untrained, samples);
    }

    /// Enters the planned hashes of rows that have just been read. The audit enters the planned counts itself,
    /// from the epoch's plan, so a block that is never read, or is read twice, still shows.
    pub(crate) fn reading(&self, epoch: u64, window: u64, block: u32, ids: impl Iterator<Item = u64>) {
        let tally = (0, ids.map(hash).sum());
        self.enter_tallies(epoch, When::Window(window), (Unit::Rows, Account::Planned), [(block, tally)]);
    }

    /// Declares rows of a block as untrained, since the run was stopped before they were read.
    pub(crate) fn unread(&self, epoch: u64, block: u32, rows: usize) {
        let tally = (rows as i64, Wrapping(0));
        self.enter_tallies(epoch, When::STOPPING, (Unit::Rows, Account::Untrained), [(block, tally)]);
    }

    /// Enters the sequences that `pack` has made. Their tokens are planned already.
    pub(crate) fn packed(&self, sequences: &Samples) {
        self.enter_rows(sequences.epoch(), When::of(sequences), Account::Added, sequences);
    }

    /// Enters the tokens that `pack` takes from these documents, and those that it cuts.
    pub(crate) fn packing(
        &self,
        documents: &Samples,
        taken: impl Iterator<Item = TokenSum>,
        cut: &[TokenSum],
    ) {
        let epoch = documents.epoch();
        let when = When::of(documents);
        self.enter_tokens(epoch, when, Account::Planned, taken.chain(cut.iter().copied()));
        self.enter_tokens(epoch, when, Account::Dropped, cut.iter().copied());
    }

    /// Notes that the step of `batch` is over, and has left this cursor. If it was skipped, its rows count as dropped.
    pub(crate) fn settle(&self, cursor: Cursor, batch: u64, skipped: bool) {
        let mut epochs = self.epochs.lock().unwrap();
        let counts = epochs.entry(cursor.epoch).or_default();
        while let Some(passed) = counts.unbatched.first_entry().filter(|first| *first.key() < cursor.window) {
            add_tallies(&mut counts.settled, passed.remove());
        }
        let later = counts.batched.split_off(&(batch + 1));
        let tallies = std::mem::replace(&mut counts.batched, later).into_values().flatten();
        let account =
            |account| if skipped && account == Account::Trained { Account::Dropped } else { account };
        add_tallies(
            &mut counts.settled,
            tallies.map(|((unit, from, block), tally)| ((unit, account(from), block), tally)),
        );
    }

    /// Returns the entries that a resume would not make again, given the first window that it replays.
    pub(crate) fn save(&self, epoch: u64, window: u64) -> Vec<LedgerEntry> {
        let epochs = self.epochs.lock().unwrap();
        let Some(counts) = epochs.get(&epoch) else { return Vec::new() };
        let unbatched = counts.unbatched.range(..window).flat_map(|(_, balances)| balances);
        unbatched.chain(&counts.settled).map(LedgerEntry::of).collect()
    }

    pub(crate) fn restore(&self, epoch: u64, entries: Vec<LedgerEntry>) {
        add_tallies(
            &mut self.epochs.lock().unwrap().entry(epoch).or_default().settled,
            entries.into_iter().map(LedgerEntry::into_tally),
        );
    }

    /// Takes out this worker's part of an epoch's findings, with the `planned` rows of some blocks entered.
    ///
    /// A block whose rows all stayed on this worker balances here, and so is left out.
    pub(crate) fn close(
        &self,
        epoch: u64,
        planned: impl Iterator<Item = (u32, u64)>,
    ) -> Vec<(Finding, Tally)> {
        let counts = self.epochs.lock().unwrap().remove(&epoch).unwrap_or_default();
        let planned =
            planned.map(|(block, rows)| ((Unit::Rows, Account::Planned, block), (rows as i64, Wrapping(0))));
        let entered = counts
            .batched
            .into_values()
            .chain(counts.unbatched.into_values())
            .chain([counts.settled])
            .flatten();
        let mut totals = Balances::new();
        let mut remainders = [Unit::Rows, Unit::Tokens].map(|unit| (unit, Vec::<Tally>::new()));
        let mut findings = Vec::new();
        for ((unit, account, block), (count, hashes)) in planned.chain(entered) {
            add_tallies(&mut totals, [((unit, account, self.manifest.source_of(block)), (count, hashes))]);
            if (unit, account) == (Unit::Rows, Account::Bad) {
                findings.push((Finding::BadRows(block), (count, hashes)));
            }
            let sign = if matches!(account, Account::Planned | Account::Added) { 1 } else { -1 };
            let remainders = &mut remainders[unit as usize].1;
            remainders.resize(remainders.len().max(block as usize + 1), Tally::default());
            remainders[block as usize].0 += sign * count;
            remainders[block as usize].1 += Wrapping(sign) * hashes;
        }
        for (unit, remainders) in remainders {
            let remainders = (0..).map(|block| Finding::Remainder(unit, block)).zip(remainders);
            findings.extend(remainders.filter(|(_, tally)| *tally != Tally::default()));
        }
        findings.extend(
            totals
                .into_iter()
                .map(|((unit, account, source), tally)| (Finding::Total(unit, account, source), tally)),
        );
        findings
    }

    fn enter_rows(&self, epoch: u64, when: When, account: Account, samples: &Samples) {
        let rows =
            (0..samples.len()).map(|row| samples.identity(row)).map(|(id, origin)| (origin, (1, hash(id))));
        self.enter_tallies(epoch, when, (Unit::Rows, account), self.by_block(rows));
    }

    /// Enters the rows, and the tokens of sequences.
    fn enter(&self, epoch: u64, when: When, account: Account, samples: &Samples) {
        self.enter_rows(epoch, when, account, samples);
        if samples.is_packed() {
            // The step reports sequences that have lost their columns, and otherwise their tokens show as lost.
            self.enter_tokens(epoch, when, account, samples.token_sums().unwrap_or_default().into_iter());
        }
    }

    fn enter_tokens(&self, epoch: u64, when: When, account: Account, sums: impl Iterator<Item = TokenSum>) {
        let tallies = self.by_block(sums.map(|sum| (sum.origin, (sum.count as i64, sum.checksum))));
        self.enter_tallies(epoch, when, (Unit::Tokens, account), tallies);
    }

    /// Adds up tallies of source rows under their blocks. A block may come more than once.
    fn by_block(&self, tallies: impl Iterator<Item = (u64, Tally)>) -> Vec<(u32, Tally)> {
        // A batch comes from the few blocks of its window, so most rows are added up here and not in the map.
        const RECENT: usize = 64;
        let mut recent = [(0, Tally::default()); RECENT];
        let mut sums = Vec::new();
        for (origin, (count, hashes)) in tallies {
            let block = self.index.block_of(origin);
            let slot = &mut recent[block as usize % RECENT];
            if slot.0 != block {
                sums.push(std::mem::replace(slot, (block, Tally::default())));
            }
            slot.1.0 += count;
            slot.1.1 += hashes;
        }
        sums.into_iter().chain(recent).filter(|(_, (count, _))| *count > 0).collect()
    }

    fn enter_tallies(
        &self,
        epoch: u64,
        when: When,
        (unit, account): (Unit, Account),
        tallies: impl IntoIterator<Item = (u32, Tally)>,
    ) {
        let mut epochs = self.epochs.lock().unwrap();
        let EpochCounts { unbatched, batched, .. } = epochs.entry(epoch).or_default();
        let balances = match when {
            When::Window(window) => unbatched.entry(if self.is_saved { window } else { 0 }),
            When::Batch(batch) => batched.entry(batch),
        };
        add_tallies(
            balances.or_default(),
            tallies.into_iter().map(|(block, tally)| ((unit, account, block), tally)),
        );
    }
}
