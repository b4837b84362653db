//! The audit's sums for each block, in memory and as a checkpoint holds them.

use std::collections::BTreeMap;
use std::num::Wrapping;

use serde::{Deserialize, Serialize};

/// A count of rows, and the sum of their ids' hashes. It is the difference type of the audit's collection.
pub(crate) type Tally = (i64, Wrapping<i64>);

/// What became of some rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Account {
    Planned,
    Added,
    Dropped,
    /// The rows were dropped, and count against the limit on bad rows.
    Bad,
    /// The rows were left over when the run was stopped.
    Untrained,
    Trained,
}

/// What a tally counts. Tokens are counted from `pack` on, under the block of their document.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Unit {
    #[default]
    Rows,
    Tokens,
}

/// A tally for each unit, account and block.
pub(crate) type Balances = BTreeMap<(Unit, Account, u32), Tally>;

/// What an epoch's tallies are summed under, over all workers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Finding {
    /// What is left of a block after all accounts are subtracted. There should be nothing.
    Remainder(Unit, u32),
    /// The total of one source of a mixture, or of source 0 if there is no mixture.
    Total(Unit, Account, u32),
    BadRows(u32),
}

pub(crate) fn add_tallies(
    balances: &mut Balances,
    tallies: impl IntoIterator<Item = ((Unit, Account, u32), Tally)>,
) {
    for (key, (rows, hashes)) in tallies {
        let total = balances.entry(key).or_default();
        total.0 += rows;
        total.1 += hashes;
    }
}

/// One tally in a checkpoint: account, block, count, hashes and unit.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LedgerEntry(Account, u32, i64, i64, #[serde(default)] Unit);

impl LedgerEntry {
    pub(crate) fn of((&(unit, account, block), &(rows, hashes)): (&(Unit, Account, u32), &Tally)) -> Self {
        Self(account, block, rows, hashes.0, unit)
    }

    pub(crate) fn into_tally(self) -> ((Unit, Account, u32), Tally) {
        ((self.4, self.0, self.1), (self.2, Wrapping(self.3)))
    }

    /// Merges the entries into one for each account and block, in order.
    pub(super) fn consolidate(entries: Vec<Self>) -> Vec<Self> {
        let mut balances = Balances::new();
        add_tallies(&mut balances, entries.into_iter().map(Self::into_tally));
        balances.iter().map(Self::of).collect()
    }
}
