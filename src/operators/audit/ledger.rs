//! One worker's record of what became of each block's rows, as counts and sums of hashes.

use std::collections::BTreeMap;
use std::num::Wrapping;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::Samples;
use crate::data::Manifest;
use crate::plan::Key;

/// Rows, and the sum of their ids' hashes. It is the difference type of the audit's collection.
pub(super) type Tally = (i64, Wrapping<i64>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum Account {
    Planned,
    Added,
    Dropped,
    /// Left over when a step limit ended the run.
    Untrained,
    Trained,
}

type Page = BTreeMap<(Account, u32), Tally>;

/// Where an operator declares the rows that it drops or adds. The audit fails on any other change.
///
/// Declare on the worker that makes the change, before letting go of the rows' timestamp.
#[derive(Clone)]
pub struct Ledger {
    manifest: Arc<Manifest>,
    /// A page for each epoch in flight.
    pages: Arc<Mutex<BTreeMap<u64, Page>>>,
}

pub(super) fn hash(id: u64) -> Wrapping<i64> {
    Wrapping(Key::new(0).with(id).bits() as i64)
}

impl Ledger {
    pub(in crate::operators) fn new(manifest: Arc<Manifest>) -> Self {
        Self { manifest, pages: Arc::default() }
    }

    /// These samples will not be trained in their epoch.
    pub fn dropped(&self, samples: &Samples) {
        self.enter(samples.epoch(), Account::Dropped, identities(samples));
    }

    /// These samples will be trained besides those that were planned.
    pub fn added(&self, samples: &Samples) {
        self.enter(samples.epoch(), Account::Added, identities(samples));
    }

    /// `epoch` is the step's, which an operator that delays rows may have made another than theirs.
    pub(in crate::operators) fn trained(&self, epoch: u64, samples: &Samples) {
        self.enter(epoch, Account::Trained, identities(samples));
    }

    pub(in crate::operators) fn untrained(&self, samples: &Samples) {
        self.untrained_rows(samples.epoch(), identities(samples));
    }

    pub(in crate::operators) fn untrained_rows(&self, epoch: u64, rows: impl Iterator<Item = (u64, u64)>) {
        self.enter(epoch, Account::Untrained, rows);
    }

    /// Enters a block's planned hashes. The audit enters the planned counts itself, from the
    /// manifest, so a block that is never read, or is read twice, still shows.
    pub(in crate::operators) fn reading(&self, epoch: u64, block: u32) {
        let hashes = self.manifest.ids(block).map(hash).sum();
        self.post(epoch, Account::Planned, [(block, (0, hashes))]);
    }

    /// A step limit came before the block was read.
    pub(in crate::operators) fn unread(&self, epoch: u64, block: u32) {
        self.post(epoch, Account::Untrained, [(block, self.count(block))]);
    }

    /// Takes out an epoch's page, with the planned counts of `blocks` entered.
    pub(super) fn close(&self, epoch: u64, blocks: impl Iterator<Item = u32>) -> Page {
        self.post(epoch, Account::Planned, blocks.map(|block| (block, self.count(block))));
        self.pages.lock().unwrap().remove(&epoch).unwrap_or_default()
    }

    fn count(&self, block: u32) -> Tally {
        let ids = self.manifest.ids(block);
        ((ids.end - ids.start) as i64, Wrapping(0))
    }

    fn enter(&self, epoch: u64, account: Account, rows: impl Iterator<Item = (u64, u64)>) {
        let tallies = rows.map(|(id, origin)| (self.manifest.block_of(origin), (1, hash(id))));
        self.post(epoch, account, tallies);
    }

    fn post(&self, epoch: u64, account: Account, tallies: impl IntoIterator<Item = (u32, Tally)>) {
        let mut pages = self.pages.lock().unwrap();
        let page = pages.entry(epoch).or_default();
        for (block, (rows, hashes)) in tallies {
            let total = page.entry((account, block)).or_default();
            *total = (total.0 + rows, total.1 + hashes);
        }
    }
}

fn identities(samples: &Samples) -> impl Iterator<Item = (u64, u64)> {
    (0..samples.len()).map(|row| samples.identity(row))
}
