//! Finds a sample's block from its id. The audit does this for every row.

/// A table that narrows the binary search for an id's block to a few blocks.
pub struct BlockIndex {
    /// The id after each block's last, in ascending order.
    ends: Vec<u64>,
    /// The block of the first id in each bucket of `1 << shift` ids, and of one bucket more.
    firsts: Vec<u32>,
    shift: u32,
}

impl BlockIndex {
    pub fn new(ends: Vec<u64>) -> Self {
        let ids = ends.last().copied().unwrap_or(0);
        // Most buckets then lie within one block.
        let shift = (ids / (16 * ends.len() as u64 + 1)).max(1).ilog2();
        let first = |bucket: u64| ends.partition_point(|&end| end <= bucket << shift) as u32;
        Self { firsts: (0..(ids >> shift) + 2).map(first).collect(), ends, shift }
    }

    /// Returns the first block that ends after `id`.
    #[inline]
    pub fn block_of(&self, id: u64) -> u32 {
        let bucket = ((id >> self.shift) as usize).min(self.firsts.len() - 2);
        let first = self.firsts[bucket];
        let last = self.firsts[bucket + 1];
        first + self.ends[first as usize..last as usize].partition_point(|&end| end <= id) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_counting() {
        for ends in [vec![], vec![1], vec![1, 2, 3, 5000, 5001, 9000], vec![256, 512, 1024]] {
            let index = BlockIndex::new(ends.clone());
            for id in 0..10_000 {
                assert_eq!(index.block_of(id) as usize, ends.iter().filter(|&&end| end <= id).count());
            }
        }
    }
}
