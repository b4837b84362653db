//! Rows that do not come from a file: Arrow batches in memory, and the user's own tables.

use std::hash::Hasher;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use twox_hash::XxHash3_64;

use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::nesting::unnest;
use crate::schema::usual_bytes;
use crate::{Error, Result};

/// Rows of your own that can be read in any order: a database table, a simulator, another format.
///
/// Every process makes the same tables, and reads some ranges of each. All guarantees hold as long as
/// a range gives the same rows every time. `examples/custom_source.rs` has one.
#[doc(alias = "Dataset")]
pub trait Table: Send + Sync + 'static {
    /// Returns the name that messages use for this table.
    fn name(&self) -> String;

    /// Returns the names and types of the columns.
    fn schema(&self) -> SchemaRef;

    /// Returns the number of rows.
    fn rows(&self) -> u64;

    /// Returns a hash or a version: a number that changes when the rows do, and is the same on every process.
    fn fingerprint(&self) -> u64;

    /// Reads exactly these rows, with at least the columns of these names.
    fn read(&self, rows: Range<u64>, columns: &[&str]) -> Result<RecordBatch>;

    /// Estimates the memory that a row takes, which sizes blocks and the default shuffle buffer.
    fn row_bytes(&self) -> u64 {
        self.schema().fields().iter().map(|field| usual_bytes(field.data_type())).sum()
    }
}

pub struct UserTable(pub Arc<dyn Table>);

impl Fragment for UserTable {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn fingerprint(&self) -> u64 {
        self.0.fingerprint()
    }

    fn row_groups(&self, _: &[usize]) -> Vec<RowGroup> {
        vec![RowGroup {
            rows: self.0.rows(),
            bytes: self.0.rows().saturating_mul(self.0.row_bytes()),
            divisible: true,
        }]
    }

    fn read(&self, columns: &[usize], _: usize, rows: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        let schema = self.schema();
        let names: Vec<_> = columns.iter().map(|&at| &schema.field(at).name()[..]).collect();
        let records = self.0.read(rows, &names)?;
        let column = |name: &&str| {
            records
                .column_by_name(name)
                .cloned()
                .ok_or_else(|| Error::user(format!("the table gave no column {name:?}")))
        };
        names.iter().map(column).collect::<Result<Vec<_>>>().map(Decoded::from)
    }
}

/// A batch in memory. Its blocks share its buffers.
pub struct InMemory(pub RecordBatch);

impl Fragment for InMemory {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn fingerprint(&self) -> u64 {
        let mut hasher = XxHash3_64::new();
        self.0.columns().iter().for_each(|column| hash(column, &mut hasher));
        hasher.finish()
    }

    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        let size = |&at: &usize| self.0.column(at).to_data().get_slice_memory_size().unwrap_or(0);
        vec![RowGroup {
            rows: self.0.num_rows() as u64,
            bytes: columns.iter().map(size).sum::<usize>() as u64,
            divisible: true,
        }]
    }

    fn read(&self, columns: &[usize], _: usize, rows: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        let slice =
            |&at: &usize| self.0.column(at).slice(rows.start as usize, (rows.end - rows.start) as usize);
        Ok(columns.iter().map(slice).collect::<Vec<_>>().into())
    }

    fn is_worth_caching(&self) -> bool {
        false
    }
}

/// Hashes the values alone, whatever lies in the buffers around them and under their nulls.
fn hash(array: &ArrayRef, hasher: &mut XxHash3_64) {
    let has_nulls = array.logical_null_count() > 0;
    if !has_nulls && let Some(size) = array.data_type().primitive_width() {
        let data = array.to_data();
        hasher.write(&data.buffers()[0][data.offset() * size..][..data.len() * size]);
    } else if !has_nulls && let Some((items, lengths)) = unnest(array) {
        lengths.into_iter().for_each(|length| hasher.write(&(length as u64).to_le_bytes()));
        hash(&items, hasher);
    } else if let Ok(values) = ArrayFormatter::try_new(array, &FormatOptions::new().with_null("\0")) {
        (0..array.len()).for_each(|row| hasher.write(format!("{}\n", values.value(row)).as_bytes()));
    }
}
