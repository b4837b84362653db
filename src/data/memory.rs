//! An Arrow batch in memory as a table. Its blocks are slices, not copies.

use std::hash::Hasher;
use std::ops::Range;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, SortField};
use twox_hash::XxHash3_64;

use super::table::{Cursor, Group, Table};
use crate::Result;

/// Rows hashed for the fingerprint, evenly spaced.
const SAMPLED_ROWS: usize = 64;

pub(super) struct InMemory(pub(super) RecordBatch);

impl Table for InMemory {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn fingerprint(&self) -> u64 {
        let mut hasher = XxHash3_64::new();
        let rows = self.0.num_rows();
        for column in self.0.columns() {
            // The row format shows values alone, whatever lies in the buffers around them.
            let field = SortField::new(column.data_type().clone());
            let Ok(converter) = RowConverter::new(vec![field]) else { continue };
            for row in (0..rows).step_by(rows.div_ceil(SAMPLED_ROWS).max(1)) {
                if let Ok(encoded) = converter.convert_columns(&[column.slice(row, 1)]) {
                    hasher.write(encoded.row(0).data());
                }
            }
        }
        hasher.finish()
    }

    fn groups(&self, columns: &[usize]) -> Vec<Group> {
        let size = |&at: &usize| self.0.column(at).to_data().get_slice_memory_size().unwrap_or(0);
        let bytes: usize = columns.iter().map(size).sum();
        vec![Group { rows: self.0.num_rows() as u64, bytes: bytes as u64 }]
    }

    fn read(&self, _: &[usize], _: usize, rows: Range<u64>, _: &mut Cursor) -> Result<RecordBatch> {
        Ok(self.0.slice(rows.start as usize, (rows.end - rows.start) as usize))
    }
}
