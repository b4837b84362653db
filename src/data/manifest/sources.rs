//! Which blocks belong to which source of a mixture.

use std::ops::Range;

use super::blocks::Manifest;

impl Manifest {
    /// Returns the blocks of each source. Data that is no mixture has none.
    pub(crate) fn source_blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = [0].into_iter().chain(self.source_ends.iter().copied());
        starts.zip(&self.source_ends).map(|(start, &end)| start as usize..end as usize)
    }

    /// Returns the index of a block's source, or 0 if the data is no mixture.
    pub(crate) fn source_of(&self, block: u32) -> u32 {
        self.source_ends.partition_point(|&end| end <= block) as u32
    }
}
