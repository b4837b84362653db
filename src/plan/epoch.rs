//! An epoch's plan: which blocks it draws, how often, and in which windows. `partition` reads by it, and the audit
//! checks against it.

use std::ops::Range;
use std::sync::Arc;

use super::builder::{Plan, Selection};
use crate::data::{Fraction, Manifest};
use crate::order::{Draw, DrawSlice, Key, deal_draws};
use crate::state::Cursor;

pub(crate) struct EpochPlan {
    windows: Windows,
    manifest: Arc<Manifest>,
    block_sizes: Vec<u64>,
    /// Whether a draw's part counts tokens. Then all rows of its block are read, and `pack` takes the part.
    draws_tokens: bool,
    /// A sampler's draws of each block, and the most in one slice. Its `Draw`s have their slice's index as `repeat`.
    sampled: Option<(Vec<u64>, u64)>,
}

enum Windows {
    /// There may be millions of blocks, so these become draws a window at a time.
    Whole(Vec<Vec<u32>>),
    Drawn(Vec<Vec<Draw>>),
}

impl Plan {
    /// Returns the plan of an epoch that has no sampler.
    pub(crate) fn epoch(&self, epoch: u64) -> EpochPlan {
        let block_sizes = self.block_sizes();
        let windows = match (&self.selection, self.mixer()) {
            (_, Some(mixer)) => Windows::Drawn(mixer.windows(self.order(), epoch, &block_sizes)),
            (Selection::Only(blocks), _) => Windows::Whole(blocks.iter().map(|&block| vec![block]).collect()),
            _ => Windows::Whole(self.order().windows(&block_sizes, epoch)),
        };
        let draws_tokens = self.shares().is_some_and(|shares| shares.counts_tokens);
        EpochPlan { windows, manifest: self.manifest.clone(), block_sizes, draws_tokens, sampled: None }
    }

    /// Returns the plan of an epoch that draws so many samples from blocks of these weights.
    pub(crate) fn sampled_epoch(&self, epoch: u64, weights: &[f64], draws: u64) -> EpochPlan {
        let counts = deal_draws(self.sampling_key(epoch).named("blocks"), weights, draws);
        let most = self.largest_block();
        let mut slices = Vec::new();
        for ((block, &count), extent) in (0..).zip(&counts).zip(self.manifest.block_rows()) {
            let draw =
                |slice: DrawSlice| Draw { block, repeat: slice.index as u32, part: 0..slice.size(), extent };
            slices.extend(DrawSlice::all(count, most).map(draw));
        }
        let plan = EpochPlan {
            windows: Windows::Drawn(Vec::new()),
            manifest: self.manifest.clone(),
            block_sizes: self.block_sizes(),
            draws_tokens: false,
            sampled: Some((counts, most)),
        };
        let sizes: Vec<_> = slices.iter().map(|slice| plan.size(slice)).collect();
        let window = |indices: Vec<u32>| indices.into_iter().map(|at| slices[at as usize].clone()).collect();
        let windows = self.order().windows(&sizes, epoch).into_iter().map(window).collect();
        EpochPlan { windows: Windows::Drawn(windows), ..plan }
    }

    /// Returns the key of a sampler's draws in an epoch.
    pub(crate) fn sampling_key(&self, epoch: u64) -> Key {
        self.key().named("sampler").with(epoch)
    }

    /// Whether each epoch reads every block once.
    pub(crate) fn reads_all_blocks(&self) -> bool {
        self.shares().is_none()
            && self.settings.sampler.is_none()
            && !matches!(self.selection, Selection::Only(_))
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
            Windows::Drawn(windows) => windows.len() as u64,
        }
    }

    pub(crate) fn window(&self, index: u64) -> Vec<Draw> {
        let whole = |&block: &u32| {
            let ids = self.manifest.ids(block);
            Draw { block, repeat: 0, part: 0..ids.end - ids.start, extent: ids.end - ids.start }
        };
        match &self.windows {
            Windows::Whole(windows) => windows[index as usize].iter().map(whole).collect(),
            Windows::Drawn(windows) => windows[index as usize].clone(),
        }
    }

    /// Returns the draws of a window and of all later ones.
    pub(crate) fn draws_from(&self, window: u64) -> impl Iterator<Item = Draw> {
        (window..self.windows()).flat_map(|index| self.window(index))
    }

    /// Returns the rows that the epoch takes of each block.
    pub(crate) fn planned_rows(&self) -> Vec<u64> {
        let mut rows = vec![0; self.block_sizes.len()];
        self.draws_from(0).for_each(|draw| rows[draw.block as usize] += self.reading(&draw).0.len() as u64);
        rows
    }

    /// Returns which of its block's samples a draw stands for, if a sampler has made it.
    pub(crate) fn slice(&self, draw: &Draw) -> Option<DrawSlice> {
        let (counts, most) = self.sampled.as_ref()?;
        let draws = counts[draw.block as usize];
        Some(DrawSlice { draws, index: draw.repeat.into(), slices: draws.div_ceil(*most) })
    }

    /// Returns a draw's size, in the unit of the shuffle buffer.
    pub(crate) fn size(&self, Draw { block, part, extent, .. }: &Draw) -> u64 {
        let size = u128::from(self.block_sizes[*block as usize]) * u128::from(part.end - part.start);
        size.div_ceil((*extent).into()) as u64
    }

    /// Returns the rows of its block that a draw reads, and the part of their tokens that it takes, if not all.
    /// For a sampler's draw, only the length of that range counts.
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
