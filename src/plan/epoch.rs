//! An epoch's plan: which blocks it draws, how often, and in which windows. `partition` reads by it, and the audit
//! checks against it.

use std::ops::Range;
use std::sync::Arc;

use super::builder::{Plan, Selection};
use crate::data::{Fraction, Manifest};
use crate::order::Draw;
use crate::state::Cursor;

pub(crate) struct EpochPlan {
    windows: Windows,
    manifest: Arc<Manifest>,
    block_sizes: Vec<u64>,
    /// Whether a draw's part counts tokens. Then all rows of its block are read, and `pack` takes the part.
    draws_tokens: bool,
}

enum Windows {
    /// There may be millions of blocks, so these become draws a window at a time.
    Whole(Vec<Vec<u32>>),
    Mixed(Vec<Vec<Draw>>),
}

impl Plan {
    pub(crate) fn epoch(&self, epoch: u64) -> EpochPlan {
        let block_sizes = self.block_sizes();
        let windows = match (&self.selection, self.mixer()) {
            (_, Some(mixer)) => Windows::Mixed(mixer.windows(self.order(), epoch, &block_sizes)),
            (Selection::Only(blocks), _) => Windows::Whole(blocks.iter().map(|&block| vec![block]).collect()),
            _ => Windows::Whole(self.order().windows(&block_sizes, epoch)),
        };
        let draws_tokens = self.shares().is_some_and(|shares| shares.counts_tokens);
        EpochPlan { windows, manifest: self.manifest.clone(), block_sizes, draws_tokens }
    }

    /// Returns the rows that an epoch reads of each block.
    pub(crate) fn planned_rows(&self, epoch: u64) -> Vec<u64> {
        let mut rows = self.manifest.block_rows();
        if self.shares().is_some() || matches!(self.selection, Selection::Only(_)) {
            rows.fill(0);
            let plan = self.epoch(epoch);
            for draw in plan.draws_from(0) {
                rows[draw.block as usize] += plan.reading(&draw).0.len() as u64;
            }
        }
        rows
    }

    /// Returns a file that is gone, though the rest of the cursor's epoch needs it.
    pub(crate) fn missing_file(&self, cursor: Cursor) -> Option<&str> {
        self.manifest.first_gone().filter(|_| cursor.batched > 0)?;
        self.manifest.gone_among(self.epoch(cursor.epoch).draws_from(cursor.window).map(|draw| draw.block))
    }
}

impl EpochPlan {
    pub(crate) fn windows(&self) -> u64 {
        match &self.windows {
            Windows::Whole(windows) => windows.len() as u64,
            Windows::Mixed(windows) => windows.len() as u64,
        }
    }

    pub(crate) fn window(&self, index: u64) -> Vec<Draw> {
        let whole = |&block: &u32| {
            let ids = self.manifest.ids(block);
            Draw { block, repeat: 0, part: 0..ids.end - ids.start, extent: ids.end - ids.start }
        };
        match &self.windows {
            Windows::Whole(windows) => windows[index as usize].iter().map(whole).collect(),
            Windows::Mixed(windows) => windows[index as usize].clone(),
        }
    }

    /// Returns the draws of a window and of all later ones.
    pub(crate) fn draws_from(&self, window: u64) -> impl Iterator<Item = Draw> {
        (window..self.windows()).flat_map(|index| self.window(index))
    }

    /// Returns a draw's size, in the unit of the shuffle buffer.
    pub(crate) fn size(&self, Draw { block, part, extent, .. }: &Draw) -> u64 {
        let size = u128::from(self.block_sizes[*block as usize]) * u128::from(part.end - part.start);
        size.div_ceil((*extent).into()) as u64
    }

    /// Returns the rows of its block that a draw reads, and the part of their tokens that it takes, if not all.
    pub(crate) fn reading(
        &self,
        Draw { block, part, extent, .. }: &Draw,
    ) -> (Range<usize>, Option<Fraction>) {
        if !self.draws_tokens {
            return (part.start as usize..part.end as usize, None);
        }
        let ids = self.manifest.ids(*block);
        (
            0..(ids.end - ids.start) as usize,
            Some(Fraction { start: part.start, end: part.end, whole: *extent }),
        )
    }
}
