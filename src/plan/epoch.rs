//! What follows from a plan for each epoch: its order, its windows and its batches.

use super::builder::Plan;
use crate::order::{BatchLayout, Key, SampleOrder};
use crate::state::Cursor;

/// The default shuffle buffer holds this much.
const BUFFER_BYTES: u64 = 256 << 20;
/// A row's id and its position in the shuffle count against that budget too.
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

    /// The size of the shuffle buffer, which may be more than the rows that there are.
    pub(crate) fn buffer_rows(&self) -> u64 {
        let default = (BUFFER_BYTES / (self.manifest.row_bytes() + ROW_OVERHEAD_BYTES)).max(1);
        self.settings.shuffle_buffer.unwrap_or(default)
    }

    pub(crate) fn order(&self) -> SampleOrder {
        SampleOrder { key: self.key(), buffer_rows: self.buffer_rows().min(self.rows()) }
    }

    /// The blocks of each window of an epoch.
    pub(crate) fn windows(&self, epoch: u64) -> Vec<Vec<u32>> {
        self.order().windows(&self.manifest.block_rows(), epoch)
    }

    /// Returns a file that is gone, though the rest of the cursor's epoch needs it.
    pub(crate) fn missing_file(&self, cursor: Cursor) -> Option<&str> {
        if cursor.batched == 0 {
            return None;
        }
        self.manifest
            .gone_among(self.windows(cursor.epoch).into_iter().skip(cursor.window as usize).flatten())
    }

    pub(crate) fn batch_layout(&self, workers: usize) -> BatchLayout {
        let workers = workers as u64;
        let micro_batches = self.settings.micro_batches.unwrap_or(workers);
        BatchLayout { batch_rows: self.settings.batch_size, micro_batches, workers }
    }

    /// The rows of a window that the shuffle hands on at one timestamp.
    pub(crate) fn section_rows(&self) -> u64 {
        let row_bytes = self.manifest.row_bytes();
        let rows =
            (self.order().buffer_rows / 8).clamp(SECTION_BYTES.0 / row_bytes, SECTION_BYTES.1 / row_bytes);
        let batches = rows / self.settings.batch_size;
        batches.clamp(1, MOST_BATCHES_IN_SECTION) * self.settings.batch_size
    }
}
