//! The interface of every file format: a schema, row groups, and blocks of rows on request.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;

use crate::{Error, Result};

/// A larger row group is split into blocks. Both limits shape the sample order, so they must not change.
const BLOCK_BYTES: u64 = 16 << 20;
const BLOCK_ROWS: u64 = 1 << 16;

/// What a format keeps between one read and the next, on one thread.
pub type ReadState = Option<Box<dyn Any + Send>>;

/// One open file, or one table of the user's. The indices in any `columns` are in ascending order.
pub trait Fragment: Send + Sync {
    fn schema(&self) -> SchemaRef;

    /// Returns a hash of the contents, or of a summary of them, that ignores the path and the clock.
    fn fingerprint(&self) -> u64;

    /// Returns the ranges of rows that no block may straddle, with the decoded size of `columns` in each.
    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup>;

    /// Reads one block. `rows` are counted within the row group `group`.
    fn read(
        &self,
        columns: &[usize],
        group: usize,
        rows: Range<u64>,
        state: &mut ReadState,
    ) -> Result<Decoded>;

    /// Refuses columns that cannot be read. It may return a row group in which they have a bad row.
    fn check(&self, _columns: &[usize]) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Returns what was guessed about the file, which the user should know.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Describes how the file is read, beyond its format. That may explain why a column is missing.
    fn details(&self) -> Option<String> {
        None
    }

    /// Whether its rows are the parts of one document, each in a block of its own.
    fn is_one_document(&self) -> bool {
        false
    }

    /// Whether a row may leave out a column that has no value. A column that all rows leave out is then null.
    fn has_optional_columns(&self) -> bool {
        false
    }

    /// Returns false if reading costs nothing.
    fn is_worth_caching(&self) -> bool {
        true
    }
}

#[derive(Clone, Copy)]
pub struct RowGroup {
    pub rows: u64,
    pub bytes: u64,
    /// Whether it may be split into several blocks.
    pub divisible: bool,
}

impl RowGroup {
    /// Returns the row count of each of its blocks but the last, which may have fewer.
    pub fn block_rows(&self) -> u64 {
        let parts = self.bytes.div_ceil(BLOCK_BYTES).max(self.rows.div_ceil(BLOCK_ROWS));
        self.rows.div_ceil(if self.divisible { parts.max(1) } else { 1 }).max(1)
    }
}

#[derive(Default)]
pub struct Decoded {
    /// The columns that were asked for. A bad row has placeholders.
    pub columns: Vec<ArrayRef>,
    /// What is wrong with each bad row.
    pub bad: BTreeMap<usize, String>,
}

impl From<Vec<ArrayRef>> for Decoded {
    fn from(columns: Vec<ArrayRef>) -> Self {
        Self { columns, bad: BTreeMap::new() }
    }
}

/// Fails with the first bad row of the row group `group`.
///
/// This is for a file with no good record. It has no column to ask for, so that row is the best message.
pub(crate) fn first_bad_row<T>(file: &dyn Fragment, group: usize) -> Result<T> {
    Err(Error::data(file.read(&[], group, 0..0, &mut None)?.bad.into_values().next().unwrap_or_default()))
}
