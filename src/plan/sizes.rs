//! The sizes that follow from a plan: of its blocks, its shuffle buffer, its sections and its batches.
//!
//! They count the rows that reach the shuffle. For packed data that is an estimate, by which a byte is a token.

use super::builder::Plan;
use crate::order::{BatchLayout, Key, SampleOrder, rows_that_mix};

/// The default shuffle buffer holds this much.
const BUFFER_BYTES: u64 = 256 << 20;
/// Packed data takes several times its size, so its default buffer is this small unless the blocks are large.
const PACKED_BUFFER_BYTES: u64 = 16 << 20;
/// The edges of a mixture's windows cut a block of each source, so the buffer grows with every so many sources.
const SOURCES_IN_BUFFER: usize = 4;
/// An input and a label take at most this much.
const PACKED_TOKEN_BYTES: u64 = 8;
/// A row's id and its position in the shuffle count against the buffer too.
const ROW_OVERHEAD_BYTES: u64 = 32;
/// The shuffle hands on an eighth of its buffer at a time, within these bounds and in whole batches.
const SECTION_BYTES: (u64, u64) = (1 << 20, 8 << 20);
const MOST_BATCHES_IN_SECTION: u64 = 16;
/// Each worker has this many readers for an object store, so that some decode while others wait for the network.
const REMOTE_READERS: u64 = 4;

impl Plan {
    /// The number of each worker's threads for reading.
    pub(crate) fn readers(&self) -> u64 {
        self.manifest.source.readers.unwrap_or(if self.manifest.is_remote() { REMOTE_READERS } else { 1 })
    }

    pub(crate) fn key(&self) -> Key {
        Key::new(self.settings.seed)
    }

    fn sequence_length(&self) -> Option<u64> {
        self.settings.packing.as_ref().map(|packing| packing.length.max(1))
    }

    pub(super) fn block_sizes(&self) -> Vec<u64> {
        match self.sequence_length() {
            Some(length) => {
                self.manifest.block_bytes().iter().map(|bytes| bytes.div_ceil(length).max(1)).collect()
            }
            None => self.manifest.block_rows(),
        }
    }

    /// The rows of the largest block.
    pub(super) fn largest_block(&self) -> u64 {
        self.manifest.block_rows().into_iter().max().unwrap_or(1)
    }

    /// The size of all blocks.
    pub(crate) fn size(&self) -> u64 {
        self.sequence_length().map_or(self.rows(), |_| self.block_sizes().iter().sum())
    }

    /// The size of the shuffle buffer, which may be more than the rows that there are.
    pub(crate) fn buffer_rows(&self) -> u64 {
        self.settings.shuffle_buffer.unwrap_or_else(|| match self.sequence_length() {
            Some(length) => {
                let sources = self.manifest.source_blocks().count().div_ceil(SOURCES_IN_BUFFER).max(1);
                let wanted = rows_that_mix(&self.block_sizes()) * sources as u64;
                wanted.clamp(PACKED_BUFFER_BYTES / length, BUFFER_BYTES / length).max(1)
            }
            None => (BUFFER_BYTES / (self.manifest.row_bytes() + ROW_OVERHEAD_BYTES)).max(1),
        })
    }

    pub(crate) fn order(&self) -> SampleOrder {
        // A sampler may draw only the longest documents, so the size of its packed epoch has no such bound.
        let most = match (&self.settings.sampler, self.sequence_length()) {
            (Some(_), Some(_)) => u64::MAX,
            _ => self.size().saturating_mul(self.draws_per_row()),
        };
        SampleOrder { key: self.key(), buffer_rows: self.buffer_rows().min(most) }
    }

    /// An epoch's draws divided by the source's rows, rounded up.
    pub(super) fn draws_per_row(&self) -> u64 {
        let draws = self.settings.sampler.as_ref().and_then(|sampler| sampler.num_samples);
        draws.map_or(1, |draws| draws.div_ceil(self.rows().max(1)).max(1))
    }

    pub(crate) fn batch_layout(&self, workers: usize) -> BatchLayout {
        let workers = workers as u64;
        let micro_batches = self.settings.micro_batches.unwrap_or(workers);
        BatchLayout { batch_rows: self.settings.batch_size, micro_batches, workers }
    }

    /// The rows of a window that the shuffle hands on at one timestamp.
    pub(crate) fn section_rows(&self) -> u64 {
        let row_bytes =
            self.sequence_length().map_or(self.manifest.row_bytes(), |length| length * PACKED_TOKEN_BYTES);
        let rows =
            (self.order().buffer_rows / 8).clamp(SECTION_BYTES.0 / row_bytes, SECTION_BYTES.1 / row_bytes);
        let batches = rows / self.settings.batch_size;
        batches.clamp(1, MOST_BATCHES_IN_SECTION) * self.settings.batch_size
    }
}
