//! One worker's record of what became of each block's rows, as counts and sums of hashes.

use std::collections::{BTreeMap, BTreeSet};
use std::num::Wrapping;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::data::{Flaws, Manifest};
use crate::order::{BlockIndex, Key};
use crate::{Result, Samples};

/// Rows, and the sum of their ids' hashes. It is the difference type of the audit's collection.
pub(super) type Tally = (i64, Wrapping<i64>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum Account {
    Planned,
    Added,
    Dropped,
    /// Dropped, and counted against the limit.
    Bad,
    /// Left over when the run was stopped.
    Untrained,
    Trained,
}

type Page = BTreeMap<(Account, u32), Tally>;

/// A line of a page, as a checkpoint holds it: account, block, rows and hashes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry(Account, u32, i64, i64);

impl Entry {
    /// One for each account and block, in order.
    pub(crate) fn consolidate(entries: Vec<Self>) -> Vec<Self> {
        let mut page = Page::new();
        add(&mut page, entries.into_iter().map(Self::line));
        page.iter().map(Self::of).collect()
    }

    fn of((&(account, block), &(rows, hashes)): (&(Account, u32), &Tally)) -> Self {
        Self(account, block, rows, hashes.0)
    }

    fn line(self) -> ((Account, u32), Tally) {
        ((self.0, self.1), (self.2, Wrapping(self.3)))
    }
}

/// An epoch's entries, kept apart by whether a resume would make them again.
#[derive(Default)]
struct Book {
    /// From before `batch`. A resume makes them again from the cursor's window on.
    unbatched: Page,
    /// By batch, until its step is over.
    batched: BTreeMap<u64, Page>,
    settled: Page,
    bad_rows: u64,
}

fn add(page: &mut Page, lines: impl IntoIterator<Item = ((Account, u32), Tally)>) {
    for (key, (rows, hashes)) in lines {
        let total = page.entry(key).or_default();
        *total = (total.0 + rows, total.1 + hashes);
    }
}

/// Where an operator declares the rows that it drops or adds. The audit fails on any other change.
///
/// Declare on the worker that makes the change, before letting go of the rows' timestamp.
#[derive(Clone)]
pub struct Ledger {
    manifest: Arc<Manifest>,
    index: Arc<BlockIndex>,
    /// One for each epoch in flight.
    books: Arc<Mutex<BTreeMap<u64, Book>>>,
}

pub(super) fn hash(id: u64) -> Wrapping<i64> {
    Wrapping(Key::new(0).with(id).bits() as i64)
}

impl Ledger {
    pub(in crate::operators) fn new(manifest: Arc<Manifest>) -> Self {
        Self { index: Arc::new(manifest.block_index()), manifest, books: Arc::default() }
    }

    /// These samples will not be trained in their epoch.
    pub fn dropped(&self, samples: &Samples) {
        self.enter(samples.epoch(), samples.batch, Account::Dropped, identities(samples));
    }

    /// These samples will be trained besides those that were planned.
    pub fn added(&self, samples: &Samples) {
        self.enter(samples.epoch(), samples.batch, Account::Added, identities(samples));
    }

    /// The samples without their flawed rows, if any are left. One worker's bad rows may be past the
    /// limit already; the audit adds up those of all.
    pub(in crate::operators) fn sift(&self, samples: Samples, flaws: &Flaws) -> Result<Vec<Samples>> {
        let Some(stays) = flaws.mask(samples.len()) else { return Ok(vec![samples]) };
        let before = {
            let mut books = self.books.lock().unwrap();
            let count = &mut books.entry(samples.epoch()).or_default().bad_rows;
            std::mem::replace(count, *count + flaws.bad.len() as u64)
        };
        let allowed = usize::try_from(self.manifest.source.most_bad_rows().saturating_sub(before))
            .unwrap_or(usize::MAX);
        if let Some((&row, problem)) = flaws.bad.iter().nth(allowed) {
            return Err(self.manifest.refuse_bad_row(samples.identity(row).1, problem));
        }
        let identity = |&row: &usize| samples.identity(row);
        self.enter(samples.epoch(), samples.batch, Account::Bad, flaws.bad.keys().map(identity));
        self.enter(
            samples.epoch(),
            samples.batch,
            Account::Dropped,
            flaws.skipped.iter().filter(|row| !flaws.bad.contains_key(row)).map(identity),
        );
        Ok(Vec::from_iter(Some(samples.split(&stays)?.0).filter(|kept| !kept.is_empty())))
    }

    /// `epoch` is the step's, which an operator that delays rows may have made another than theirs.
    pub(in crate::operators) fn trained(&self, epoch: u64, samples: &Samples) {
        self.enter(epoch, samples.batch, Account::Trained, identities(samples));
    }

    pub(in crate::operators) fn untrained(&self, samples: &Samples) {
        self.untrained_rows(samples.epoch(), identities(samples));
    }

    pub(in crate::operators) fn untrained_rows(&self, epoch: u64, rows: impl Iterator<Item = (u64, u64)>) {
        self.enter(epoch, None, Account::Untrained, rows);
    }

    /// Enters a block's planned hashes. The audit enters the planned counts itself, from the
    /// manifest, so a block that is never read, or is read twice, still shows.
    pub(in crate::operators) fn reading(&self, epoch: u64, block: u32) {
        let hashes = self.manifest.ids(block).map(hash).sum();
        self.post(epoch, None, Account::Planned, [(block, (0, hashes))]);
    }

    /// The run was stopped before the block was read.
    pub(in crate::operators) fn unread(&self, epoch: u64, block: u32) {
        self.post(epoch, None, Account::Untrained, [(block, self.count(block))]);
    }

    /// The step of `batch` is over. If it was skipped, its rows count as dropped.
    pub(in crate::operators) fn settle(&self, epoch: u64, batch: u64, skipped: bool) {
        let mut books = self.books.lock().unwrap();
        let book = books.entry(epoch).or_default();
        let later = book.batched.split_off(&(batch + 1));
        let lines = std::mem::replace(&mut book.batched, later).into_values().flatten();
        let account =
            |account| if skipped && account == Account::Trained { Account::Dropped } else { account };
        add(&mut book.settled, lines.map(|((from, block), tally)| ((account(from), block), tally)));
    }

    /// The entries that a resume would not make again, given the blocks that it would not read.
    pub(in crate::operators) fn save(&self, epoch: u64, passed: &BTreeSet<u32>) -> Vec<Entry> {
        let books = self.books.lock().unwrap();
        let Some(book) = books.get(&epoch) else { return Vec::new() };
        let unbatched = book.unbatched.iter().filter(|((_, block), _)| passed.contains(block));
        unbatched.chain(&book.settled).map(Entry::of).collect()
    }

    pub(in crate::operators) fn restore(&self, epoch: u64, entries: Vec<Entry>) {
        add(
            &mut self.books.lock().unwrap().entry(epoch).or_default().settled,
            entries.into_iter().map(Entry::line),
        );
    }

    /// Takes out an epoch's page, with the planned counts of `blocks` entered.
    pub(super) fn close(&self, epoch: u64, blocks: impl Iterator<Item = u32>) -> Page {
        self.post(epoch, None, Account::Planned, blocks.map(|block| (block, self.count(block))));
        let mut book = self.books.lock().unwrap().remove(&epoch).unwrap_or_default();
        add(&mut book.settled, book.batched.into_values().flatten().chain(book.unbatched));
        book.settled
    }

    fn count(&self, block: u32) -> Tally {
        let ids = self.manifest.ids(block);
        ((ids.end - ids.start) as i64, Wrapping(0))
    }

    fn enter(
        &self,
        epoch: u64,
        batch: Option<u64>,
        account: Account,
        rows: impl Iterator<Item = (u64, u64)>,
    ) {
        // A batch comes from the few blocks of its window, so most rows are added up here and not in the page.
        const RECENT: usize = 64;
        let (mut recent, mut evicted) = ([(0, Tally::default()); RECENT], Vec::new());
        for (id, origin) in rows {
            let block = self.index.block_of(origin);
            let slot = &mut recent[block as usize % RECENT];
            if slot.0 != block {
                evicted.push(std::mem::replace(slot, (block, Tally::default())));
            }
            slot.1 = (slot.1.0 + 1, slot.1.1 + hash(id));
        }
        self.post(
            epoch,
            batch,
            account,
            evicted.into_iter().chain(recent).filter(|(_, (rows, _))| *rows > 0),
        );
    }

    fn post(
        &self,
        epoch: u64,
        batch: Option<u64>,
        account: Account,
        tallies: impl IntoIterator<Item = (u32, Tally)>,
    ) {
        let mut books = self.books.lock().unwrap();
        let Book { unbatched, batched, .. } = books.entry(epoch).or_default();
        let page = batch.map_or(unbatched, |batch| batched.entry(batch).or_default());
        add(page, tallies.into_iter().map(|(block, tally)| ((account, block), tally)));
    }
}

fn identities(samples: &Samples) -> impl Iterator<Item = (u64, u64)> {
    (0..samples.len()).map(|row| samples.identity(row))
}
