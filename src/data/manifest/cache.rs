//! Decoded blocks and their tokens, kept while a budget lasts.
//!
//! Nothing is evicted. Each epoch reads every block once, in a new order, so any set of blocks that
//! stays is hit as often as another, and replacing them would only cost.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use arrow::array::{ArrayData, RecordBatch};

use crate::Result;
use crate::data::arrays::RejectedRows;
use crate::data::source::Budget;

/// Arrow's own bookkeeping for one array.
const ARRAY_BYTES: u64 = 200;

/// All rows of a block, with placeholders for those that are to be left out.
pub(crate) struct Rows {
    pub(crate) records: RecordBatch,
    pub(crate) rejected: RejectedRows,
}

pub(in crate::data) struct Cache {
    budget: Arc<Budget>,
    reserved: AtomicU64,
    blocks: Vec<OnceLock<Arc<Rows>>>,
    /// Each entry has a hash of the texts that it was made from.
    tokens: Mutex<HashMap<u64, (u64, Arc<Rows>)>>,
    /// Tokenizing costs more than decoding, so once it is used, local blocks leave the budget to it.
    pub(in crate::data) prefers_tokens: AtomicBool,
}

impl Cache {
    pub(super) fn new(budget: Arc<Budget>, blocks: usize) -> Self {
        Self {
            budget,
            reserved: AtomicU64::new(0),
            blocks: (0..blocks).map(|_| OnceLock::new()).collect(),
            tokens: Mutex::default(),
            prefers_tokens: AtomicBool::new(false),
        }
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

    /// Returns the tokens in `slot` if they are those of the `texts` with this hash, or else makes them.
    ///
    /// A slot keeps its first tokens, so texts that a stage changes in each epoch do not fill the budget.
    pub(in crate::data) fn tokens(
        &self,
        slot: u64,
        texts: u64,
        make: impl FnOnce() -> Result<Rows>,
    ) -> Result<Arc<Rows>> {
        if let Some((_, rows)) = self.tokens.lock().unwrap().get(&slot).filter(|(hash, _)| *hash == texts) {
            return Ok(rows.clone());
        }
        let rows = Arc::new(make()?);
        let bytes = memory(&rows.records);
        if let Entry::Vacant(entry) = self.tokens.lock().unwrap().entry(slot)
            && self.budget.try_reserve(bytes)
        {
            self.reserved.fetch_add(bytes, Relaxed);
            entry.insert((texts, rows.clone()));
        }
        Ok(rows)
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
