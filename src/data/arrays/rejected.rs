//! The rows of a block that are to be left out.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use arrow::array::BooleanArray;

#[derive(Clone, Default)]
pub(crate) struct RejectedRows {
    /// What is wrong with each row that counts against the limit.
    pub(crate) bad: BTreeMap<usize, String>,
    /// The other rows that a rule leaves out.
    pub(crate) skipped: BTreeSet<usize>,
}

impl RejectedRows {
    /// Returns those among `rows`, counted from the start of that range.
    pub(crate) fn within(&self, rows: Range<usize>) -> Self {
        Self {
            bad: self
                .bad
                .range(rows.clone())
                .map(|(row, problem)| (row - rows.start, problem.clone()))
                .collect(),
            skipped: self.skipped.range(rows.clone()).map(|row| row - rows.start).collect(),
        }
    }

    /// Returns those among the rows that `picks` name, counted by their place in that list.
    pub(crate) fn among(&self, picks: impl Iterator<Item = usize>) -> Self {
        let mut picked = Self::default();
        for (place, row) in picks.enumerate() {
            picked.bad.extend(self.bad.get(&row).map(|problem| (place, problem.clone())));
            picked.skipped.extend(self.skipped.contains(&row).then_some(place));
        }
        picked
    }

    pub(crate) fn contains(&self, row: usize) -> bool {
        self.bad.contains_key(&row) || self.skipped.contains(&row)
    }

    /// Returns which of the `rows` stay, or `None` if all do.
    pub(crate) fn mask(&self, rows: usize) -> Option<BooleanArray> {
        let mut stays = (!self.bad.is_empty() || !self.skipped.is_empty()).then(|| vec![true; rows])?;
        self.bad.keys().chain(&self.skipped).for_each(|&row| stays[row] = false);
        Some(stays.into())
    }
}
