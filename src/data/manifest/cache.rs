//! Decoded blocks, kept while a budget lasts.
//!
//! Nothing is evicted. Each epoch reads every block once, in a new order, so any set of blocks that
//! stays is hit as often as another, and replacing them would only cost.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayData, RecordBatch};

use crate::data::arrays::RejectedRows;
use crate::data::source::Budget;

/// Arrow's own bookkeeping for one array.
const ARRAY_BYTES: u64 = 200;

/// All rows of a block, with placeholders for those that are to be left out.
pub(crate) struct Rows {
    pub(crate) records: RecordBatch,
    pub(crate) rejected: RejectedRows,
}

pub(super) struct Cache {
    budget: Arc<Budget>,
    reserved: AtomicU64,
    blocks: Vec<OnceLock<Arc<Rows>>>,
}

impl Cache {
    pub(super) fn new(budget: Arc<Budget>, blocks: usize) -> Self {
        Self { budget, reserved: AtomicU64::new(0), blocks: (0..blocks).map(|_| OnceLock::new()).collect() }
    }

    pub(super) fn get(&self, block: u32) -> Option<Arc<Rows>> {
        self.blocks[block as usize].get().cloned()
    }

    pub(super) fn offer(&self, block: u32, rows: &Arc<Rows>) {
        let bytes = memory(&rows.records);
        if !self.budget.try_reserve(bytes) {
            return;
        }
        if self.blocks[block as usize].set(rows.clone()).is_ok() {
            self.reserved.fetch_add(bytes, Relaxed);
        } else {
            // Two workers have read it, for two epochs.
            self.budget.release(bytes);
        }
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.budget.release(*self.reserved.get_mut());
    }
}

/// Adds up the allocations that `records` keep alive, counting each once.
fn memory(records: &RecordBatch) -> u64 {
    let mut arrays: Vec<ArrayData> = records.columns().iter().map(|column| column.to_data()).collect();
    let mut seen = HashSet::new();
    let mut bytes = 0;
    while let Some(array) = arrays.pop() {
        let buffers = array.buffers().iter().chain(array.nulls().map(|nulls| nulls.buffer()));
        let fresh = buffers.filter(|buffer| seen.insert(buffer.data_ptr()));
        bytes += ARRAY_BYTES + fresh.map(|buffer| buffer.capacity().max(buffer.len()) as u64).sum::<u64>();
        arrays.extend_from_slice(array.child_data());
    }
    bytes
}
