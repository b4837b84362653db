//! The epochs of a mixture.
//!
//! A source's blocks stand in a ring, in one order for the whole run, and each epoch takes its quota from where the
//! one before stopped. So no part of a source is drawn again before all the rest has been. Each window gets the
//! same fraction of every quota.

use std::ops::Range;

use super::Key;
use super::windows::SampleOrder;

/// One reading of a block, or of a part of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Draw {
    pub block: u32,
    /// How often the epoch has drawn this part before.
    pub repeat: u32,
    /// The part of `0..extent` that is drawn.
    pub part: Range<u64>,
    /// The block's rows, or its tokens if those are what the weights count.
    pub extent: u64,
}

/// The blocks of one source.
pub struct SourceBlocks<'a> {
    pub first: u32,
    pub extents: &'a [u64],
}

/// What an epoch takes of a source's ring.
#[derive(Clone, Copy)]
pub struct Quota {
    pub start: u64,
    pub amount: u64,
}

/// Returns how much an epoch takes of each source. It ends when the first source runs out, or with `repeats` when
/// the last does. A source that has a weight must not be empty.
pub fn quotas(totals: &[u64], weights: &[f64], repeats: bool) -> Vec<u64> {
    let weighted = totals.iter().zip(weights).filter(|(_, weight)| **weight > 0.0);
    let ends = weighted.map(|(&total, weight)| total as f64 / weight);
    let end = ends.reduce(if repeats { f64::max } else { f64::min }).unwrap_or(0.0);
    weights.iter().map(|weight| (end * weight).round() as u64).collect()
}

/// Cuts an epoch's draws into at most `count` windows.
pub fn mixed_windows(
    order: SampleOrder,
    epoch: u64,
    sources: &[(SourceBlocks, Quota)],
    count: u64,
) -> Vec<Vec<Draw>> {
    let mut windows = vec![Vec::new(); count as usize];
    for (blocks, quota) in sources {
        let end_of =
            |window: usize| (u128::from(quota.amount) * (window as u128 + 1)).div_ceil(count.into()) as u64;
        let mut window = 0;
        let mut taken = 0;
        for mut draw in draws(order, epoch, blocks, *quota) {
            while !draw.part.is_empty() {
                while end_of(window) <= taken {
                    window += 1;
                }
                let len = (draw.part.end - draw.part.start).min(end_of(window) - taken);
                windows[window].push(Draw { part: draw.part.start..draw.part.start + len, ..draw });
                draw.part.start += len;
                taken += len;
            }
        }
    }
    windows.retain(|window| !window.is_empty());
    windows
}

fn shuffle(key: Key, first_block: u32, purpose: u64, repeat: u64, len: usize) -> Vec<u32> {
    key.named("mixture").with(first_block.into()).with(purpose).with(repeat).permutation(len as u32)
}

/// Returns a source's blocks in the order in which a shuffled run first draws them.
pub fn ring_order(key: Key, blocks: Range<u32>) -> impl Iterator<Item = u32> {
    shuffle(key, blocks.start, 0, 0, blocks.len()).into_iter().map(move |at| blocks.start + at)
}

/// Returns one source's draws. Each pass over the ring is shuffled by itself, so repeats lie far apart.
fn draws(order: SampleOrder, epoch: u64, blocks: &SourceBlocks, quota: Quota) -> Vec<Draw> {
    let permutation = |purpose: u64, repeat: u64, len: usize| match order.buffer_rows {
        0 => (0..len as u32).collect(),
        _ => shuffle(order.key, blocks.first, purpose, repeat, len),
    };
    let ring = permutation(0, 0, blocks.extents.len());
    let total: u64 = blocks.extents.iter().sum();
    let mut all = Vec::new();
    for repeat in 0..quota.amount.div_ceil(total.max(1)) {
        let wanted = quota.start..quota.start + total.min(quota.amount - repeat * total);
        let mut pass = Vec::new();
        let mut start = 0;
        for &at in ring.iter().chain(&ring) {
            let extent = blocks.extents[at as usize];
            let [from, to] = [wanted.start, wanted.end].map(|edge| edge.clamp(start, start + extent) - start);
            if from < to {
                pass.push(Draw { block: blocks.first + at, repeat: repeat as u32, part: from..to, extent });
            }
            start += extent;
        }
        all.extend(
            permutation(epoch + 1, repeat, pass.len()).into_iter().map(|at| pass[at as usize].clone()),
        );
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_ends_with_the_first_source_or_with_the_last() {
        assert_eq!(quotas(&[100, 30, 7], &[1.0, 3.0, 0.0], false), [10, 30, 0]);
        assert_eq!(quotas(&[100, 30, 7], &[1.0, 3.0, 0.0], true), [100, 300, 0]);
    }

    #[test]
    fn every_window_has_the_shares_and_no_row_is_two_draws_ahead_of_another() {
        let order = SampleOrder { key: Key::new(3), buffer_rows: 10 };
        let extents = [5, 0, 9, 6, 4];
        let sources = [
            (SourceBlocks { first: 0, extents: &extents[..4] }, Quota { start: 17, amount: 12 }),
            (SourceBlocks { first: 4, extents: &extents[4..] }, Quota { start: 3, amount: 9 }),
        ];
        let mut counts = extents.map(|extent| vec![0; extent as usize]);
        for window in mixed_windows(order, 2, &sources, 3) {
            let mut shares = [0, 0];
            for Draw { block, repeat, part, .. } in window {
                shares[block as usize / 4] += part.end - part.start;
                for row in part {
                    assert_eq!(counts[block as usize][row as usize], repeat);
                    counts[block as usize][row as usize] += 1;
                }
            }
            assert_eq!(shares, [4, 3]);
        }
        assert_eq!(counts[4], [2, 2, 2, 3]);
        assert_eq!(counts[..4].concat().into_iter().max(), Some(1));
    }
}
