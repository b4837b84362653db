//! From a sample's id to its block, which the audit asks for every row.

pub struct BlockIndex {
    /// The id after each block, rising.
    ends: Vec<u64>,
    /// The block of the first id in each stretch of `1 << shift` ids, and of one stretch more.
    firsts: Vec<u32>,
    shift: u32,
}

impl BlockIndex {
    pub fn new(ends: Vec<u64>) -> Self {
        let ids = ends.last().copied().unwrap_or(0);
        // Most stretches then lie within one block.
        let shift = (ids / (16 * ends.len() as u64 + 1)).max(1).ilog2();
        let first = |stretch: u64| ends.partition_point(|&end| end <= stretch << shift) as u32;
        Self { firsts: (0..(ids >> shift) + 2).map(first).collect(), ends, shift }
    }

    /// The first block that ends after `id`.
    #[inline]
    pub fn block_of(&self, id: u64) -> u32 {
        let stretch = ((id >> self.shift) as usize).min(self.firsts.len() - 2);
        let (first, last) = (self.firsts[stretch], self.firsts[stretch + 1]);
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
