//! Rows that do not come from a file: Arrow batches in memory, and the user's own tables.

use std::hash::Hasher;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use twox_hash::XxHash3_64;

use super::{Cursor, Decoded, Group, Stored};
use crate::data::nesting::unnest;
use crate::{Error, Result};

/// Rows of your own that can be read in any order: a database table, a simulator, another format.
///
/// Every process makes the same tables, and reads some ranges of each. All guarantees hold as long as
/// a range gives the same rows every time. `examples/custom_source.rs` has one.
pub trait Table: Send + Sync + 'static {
    /// What messages call it.
    fn name(&self) -> String;

    /// Its columns.
    fn schema(&self) -> SchemaRef;

    /// The number of rows.
    fn rows(&self) -> u64;

    /// A number that changes when the rows do, and is the same on every process: a hash or a version.
    fn fingerprint(&self) -> u64;

    /// Exactly these rows, with at least the columns of these names.
    fn read(&self, rows: Range<u64>, columns: &[&str]) -> Result<RecordBatch>;

    /// About how much memory a row takes, which sizes blocks and the default shuffle buffer.
    fn row_bytes(&self) -> u64 {
        self.schema().fields().iter().map(|field| crate::data::schema::usual_bytes(field.data_type())).sum()
    }
}

pub(in crate::data) struct Own(pub(in crate::data) Arc<dyn Table>);

impl Stored for Own {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn fingerprint(&self) -> u64 {
        self.0.fingerprint()
    }

    fn groups(&self, _: &[usize]) -> Vec<Group> {
        vec![Group {
            rows: self.0.rows(),
            bytes: self.0.rows().saturating_mul(self.0.row_bytes()),
            divisible: true,
        }]
    }

    fn read(&self, columns: &[usize], _: usize, rows: Range<u64>, _: &mut Cursor) -> Result<Decoded> {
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

/// Its blocks are slices, not copies.
pub(in crate::data) struct InMemory(pub(in crate::data) RecordBatch);

impl Stored for InMemory {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn fingerprint(&self) -> u64 {
        let mut hasher = XxHash3_64::new();
        self.0.columns().iter().for_each(|column| hash(column, &mut hasher));
        hasher.finish()
    }

    fn groups(&self, columns: &[usize]) -> Vec<Group> {
        let size = |&at: &usize| self.0.column(at).to_data().get_slice_memory_size().unwrap_or(0);
        vec![Group {
            rows: self.0.num_rows() as u64,
            bytes: columns.iter().map(size).sum::<usize>() as u64,
            divisible: true,
        }]
    }

    fn read(&self, columns: &[usize], _: usize, rows: Range<u64>, _: &mut Cursor) -> Result<Decoded> {
        let slice =
            |&at: &usize| self.0.column(at).slice(rows.start as usize, (rows.end - rows.start) as usize);
        Ok(columns.iter().map(slice).collect::<Vec<_>>().into())
    }

    fn is_worth_caching(&self) -> bool {
        false
    }
}

/// The values alone, whatever lies in the buffers around them and under their nulls.
fn hash(array: &ArrayRef, hasher: &mut XxHash3_64) {
    let whole = array.logical_null_count() == 0;
    if let Some(size) = array.data_type().primitive_width().filter(|_| whole) {
        let data = array.to_data();
        hasher.write(&data.buffers()[0][data.offset() * size..][..data.len() * size]);
    } else if let Some((items, lengths)) = unnest(array).filter(|_| whole) {
        lengths.into_iter().for_each(|length| hasher.write(&(length as u64).to_le_bytes()));
        hash(&items, hasher);
    } else if let Ok(values) = ArrayFormatter::try_new(array, &FormatOptions::new().with_null("\0")) {
        (0..array.len()).for_each(|row| hasher.write(format!("{}\n", values.value(row)).as_bytes()));
    }
}
