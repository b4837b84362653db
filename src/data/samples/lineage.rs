//! Where a chunk of samples comes from.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// The window that read or packed the rows. A resume makes them again if it replays that window.
    pub(crate) window: u64,
    pub(crate) kind: RowKind,
    /// The part of the chunk's tokens that a mixture has drawn, if it has not drawn all.
    pub(crate) drawn: Option<Fraction>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum RowKind {
    /// Each row is one of the source's.
    #[default]
    Source,
    Derived,
    /// The rows are packed sequences, or are made from such.
    Sequence,
}

/// The range from `start / whole` to `end / whole`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Fraction {
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) whole: u64,
}

impl Fraction {
    /// Returns this fraction's start and end among `total` items. Fractions that meet give ranges that meet.
    pub(in crate::data) fn of(self, total: u64) -> [u64; 2] {
        [self.start, self.end]
            .map(|edge| (u128::from(edge) * u128::from(total) / u128::from(self.whole)) as u64)
    }
}
