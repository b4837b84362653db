//! The order of an epoch: blocks are permuted and cut into windows, and each window's rows are
//! permuted. None of it depends on the worker count.

use super::random::Key;

/// With fewer blocks than this in a window, data that is sorted on disk stays visibly sorted.
pub const BLOCKS_THAT_MIX: u64 = 16;

/// The seed and the shuffle buffer, which with the blocks decide every epoch's order.
#[derive(Clone, Copy, Debug)]
pub struct SampleOrder {
    pub key: Key,
    /// The most rows in a window of several blocks. 0 keeps file order.
    pub buffer_rows: u64,
}

impl SampleOrder {
    /// Returns the epoch's windows, each a list of blocks in ascending order.
    pub fn windows(&self, block_rows: &[u64], epoch: u64) -> Vec<Vec<u32>> {
        let count = block_rows.len() as u32;
        if self.buffer_rows == 0 {
            return (0..count).map(|block| vec![block]).collect();
        }
        let permuted = self.key.named("blocks").with(epoch).permutation(count);
        let mut blocks = permuted.into_iter().peekable();
        let mut remaining: u64 = block_rows.iter().sum();
        let mut windows = Vec::new();
        while let Some(first) = blocks.next() {
            // The windows get equal sizes, so that the epoch does not end on a window of one or two blocks.
            let target_rows = remaining.div_ceil(remaining.div_ceil(self.buffer_rows));
            let mut window = vec![first];
            let mut rows = block_rows[first as usize];
            while let Some(next) = blocks
                .next_if(|&next| rows < target_rows && rows + block_rows[next as usize] <= self.buffer_rows)
            {
                rows += block_rows[next as usize];
                window.push(next);
            }
            remaining -= rows;
            window.sort_unstable();
            windows.push(window);
        }
        windows
    }

    /// Returns the position in the shuffled window of each of the window's rows, in block order.
    pub fn positions(&self, epoch: u64, window: u64, rows: u32) -> Vec<u32> {
        if self.buffer_rows == 0 {
            return (0..rows).collect();
        }
        self.key.named("rows").with(epoch).with(window).permutation(rows)
    }

    /// Returns the buffer size that would mix these blocks well, if this buffer shuffles but is too small for
    /// that.
    pub fn buffer_that_mixes(&self, block_rows: &[u64]) -> Option<u64> {
        let needed = rows_that_mix(block_rows);
        (block_rows.len() > 1 && (1..needed).contains(&self.buffer_rows)).then_some(needed)
    }
}

/// Returns the size of a buffer that mixes these blocks well.
pub fn rows_that_mix(block_rows: &[u64]) -> u64 {
    let total: u64 = block_rows.iter().sum();
    // The size of the block that the average row is in.
    let squares: u128 = block_rows.iter().map(|&rows| u128::from(rows).pow(2)).sum();
    let typical = squares.checked_div(total.into()).unwrap_or(0) as u64;
    total.min(typical.saturating_mul(BLOCKS_THAT_MIX))
}

/// Returns the worker that reads block `index` of a window of `len` blocks, which follows `before` blocks of
/// the epoch.
///
/// A worker gets neighbouring blocks, which it can decode in one pass. Small windows go to the workers in
/// turn.
pub fn reader_of(before: usize, index: usize, len: usize, workers: usize) -> usize {
    (before + index * workers.min(len) / len) % workers
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(buffer_rows: u64) -> SampleOrder {
        SampleOrder { key: Key::new(1), buffer_rows }
    }

    #[test]
    fn a_buffer_just_under_the_data_makes_two_equal_windows() {
        let sizes: Vec<_> = order(990).windows(&[10; 100], 0).iter().map(Vec::len).collect();
        assert_eq!(sizes, [50, 50]);
    }

    #[test]
    fn the_advised_buffer_needs_no_more_advice() {
        assert_eq!(order(50).buffer_that_mixes(&[10; 100]), Some(160));
        assert_eq!(order(160).buffer_that_mixes(&[10; 100]), None);
        assert_eq!(order(0).buffer_that_mixes(&[10; 100]), None);
        assert_eq!(order(5).buffer_that_mixes(&[]), None);
    }
}
