//! Decoded blocks, kept while a budget lasts.
//!
//! Nothing is evicted. Each epoch reads every block once, in a new order, so any set of blocks that
//! stays is hit as often as another, and replacing them would only cost.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayData, RecordBatch};

use super::reader::Rows;

/// Arrow's own bookkeeping for one array.
const ARRAY_BYTES: u64 = 200;

/// The bytes that are left. Several caches may share it.
#[derive(Debug)]
pub(crate) struct Budget(AtomicU64);

impl Budget {
    pub(super) fn new(bytes: u64) -> Arc<Self> {
        Arc::new(Self(AtomicU64::new(bytes)))
    }
}

pub(super) struct Cache {
    budget: Arc<Budget>,
    taken: AtomicU64,
    blocks: Vec<OnceLock<Arc<Rows>>>,
}

impl Cache {
    pub(super) fn new(budget: Arc<Budget>, blocks: usize) -> Self {
        Self { budget, taken: AtomicU64::new(0), blocks: (0..blocks).map(|_| OnceLock::new()).collect() }
    }

    pub(super) fn get(&self, block: u32) -> Option<Arc<Rows>> {
        self.blocks[block as usize].get().cloned()
    }

    pub(super) fn offer(&self, block: u32, rows: &Arc<Rows>) {
        let bytes = memory(&rows.records);
        if self.budget.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok() {
            // Two workers may have read it, for two epochs.
            let account = if self.blocks[block as usize].set(rows.clone()).is_ok() {
                &self.taken
            } else {
                &self.budget.0
            };
            account.fetch_add(bytes, Relaxed);
        }
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.budget.0.fetch_add(*self.taken.get_mut(), Relaxed);
    }
}

/// The allocations that it keeps alive, each counted once.
fn memory(records: &RecordBatch) -> u64 {
    let (mut arrays, mut seen, mut bytes): (Vec<ArrayData>, _, _) =
        (records.columns().iter().map(|column| column.to_data()).collect(), HashSet::new(), 0);
    while let Some(array) = arrays.pop() {
        let buffers = array.buffers().iter().chain(array.nulls().map(|nulls| nulls.buffer()));
        let fresh = buffers.filter(|buffer| seen.insert(buffer.data_ptr()));
        bytes += ARRAY_BYTES + fresh.map(|buffer| buffer.capacity().max(buffer.len()) as u64).sum::<u64>();
        arrays.extend_from_slice(array.child_data());
    }
    bytes
}
