//! A file's footer, and the little of it that must stay in memory.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use arrow::datatypes::{DataType, Schema, SchemaRef};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{Compression, Type};
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, PageIndexPolicy, ParquetMetaData, ParquetStatisticsPolicy,
};

use super::read_ahead::{ReadAhead, damaged};
use crate::Result;
use crate::fragment::RowGroup;
use crate::schema::HUGGING_FACE;
use crate::storage::Blob;

/// Once a process keeps this much of footers, those of further files are read again with each row group.
const KEPT_BYTES: usize = 32 << 20;
/// That would take a time quadratic in a file's row groups, so the footer of one with more is always kept.
const MOST_REREADS: usize = 16;
/// Small footers take about this much more than `memory_size` counts.
const OVERHEAD_BYTES: usize = 4 << 10;

static KEPT: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Footer {
    pub(super) schema: SchemaRef,
    groups: Box<[GroupSize]>,
    /// The first row group's columns that are compressed with LZO, which the decoder lacks.
    pub(super) lzo_columns: Box<[usize]>,
    /// The whole footer, and its size.
    kept: Option<(ArrowReaderMetadata, usize)>,
}

struct GroupSize {
    rows: u64,
    /// The decoded bytes of the columns for which [`plain_bytes`] is wrong.
    others: Box<[(usize, u64)]>,
}

impl Footer {
    pub(super) fn read(blob: &Blob) -> Result<Self> {
        let whole = load(blob)?;
        let schema = shared(whole.schema());
        let root = |leaf| whole.parquet_schema().get_column_root_idx(leaf);
        let row_groups = whole.metadata().row_groups();
        let groups = row_groups.iter().map(|group| {
            let rows = group.num_rows() as u64;
            let mut bytes = vec![0_u64; schema.fields().len()];
            for (leaf, chunk) in group.columns().iter().enumerate() {
                if let Some(total) = bytes.get_mut(root(leaf)) {
                    *total = total.saturating_add(decoded_bytes(schema.field(root(leaf)).data_type(), chunk));
                }
            }
            let is_other = |&(at, bytes): &(usize, u64)| bytes != plain_bytes(&schema, at, rows);
            GroupSize { rows, others: bytes.into_iter().enumerate().filter(is_other).collect() }
        });
        let groups = groups.collect();
        let chunks = row_groups.iter().take(1).flat_map(|group| group.columns().iter().enumerate());
        let lzo_columns = chunks
            .filter(|(_, chunk)| chunk.compression() == Compression::LZO)
            .map(|(leaf, _)| root(leaf))
            .collect();

        let size = whole.metadata().memory_size() + OVERHEAD_BYTES;
        let is_kept = row_groups.len() > MOST_REREADS || KEPT.load(Relaxed) + size <= KEPT_BYTES;
        KEPT.fetch_add(if is_kept { size } else { 0 }, Relaxed);
        Ok(Self { schema, groups, lzo_columns, kept: is_kept.then_some((whole, size)) })
    }

    pub(super) fn whole(&self, blob: &Blob) -> Result<ArrowReaderMetadata> {
        self.kept.as_ref().map_or_else(|| load(blob), |(whole, _)| Ok(whole.clone()))
    }

    pub(super) fn rows(&self, group: usize) -> u64 {
        self.groups[group].rows
    }

    pub(super) fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        let size = |GroupSize { rows, others }: &GroupSize| {
            let bytes =
                columns.iter().map(|&column| match others.binary_search_by_key(&column, |(at, _)| *at) {
                    Ok(found) => others[found].1,
                    Err(_) => plain_bytes(&self.schema, column, *rows),
                });
            RowGroup { rows: *rows, bytes: bytes.fold(0, u64::saturating_add), divisible: true }
        };
        self.groups.iter().map(size).collect()
    }
}

impl Drop for Footer {
    fn drop(&mut self) {
        KEPT.fetch_sub(self.kept.as_ref().map_or(0, |(_, size)| *size), Relaxed);
    }
}

fn load(blob: &Blob) -> Result<ArrowReaderMetadata> {
    // Statistics would take most of a footer's memory.
    let options = ArrowReaderOptions::new()
        .with_offset_index_policy(PageIndexPolicy::Optional)
        .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll);
    let tail = blob.len().saturating_sub(64 << 10)..blob.len();
    let input = ReadAhead::new(blob, 1, &[tail])?;
    with_true_total(ArrowReaderMetadata::load(&input, options).map_err(|cause| input.explain(cause))?)
}

/// Returns the schema of the file before if its fields are the same, as they mostly are.
fn shared(schema: &Schema) -> SchemaRef {
    static LAST: Mutex<Weak<Schema>> = Mutex::new(Weak::new());
    let mut last = LAST.lock().unwrap();
    let features = schema.metadata().get(HUGGING_FACE).map(|text| (HUGGING_FACE.to_owned(), text.clone()));
    let own = Schema::new_with_metadata(schema.fields().clone(), HashMap::from_iter(features));
    let shared = last.upgrade().filter(|last| **last == own).unwrap_or_else(|| Arc::new(own));
    *last = Arc::downgrade(&shared);
    shared
}

/// Returns the decoded size of a column if it has one number in each row.
fn plain_bytes(schema: &Schema, column: usize, rows: u64) -> u64 {
    rows.saturating_mul(schema.field(column).data_type().primitive_width().unwrap_or(1) as u64)
}

/// Some writers leave the file's row count at 0, and the reader would then read nothing.
fn with_true_total(footer: ArrowReaderMetadata) -> Result<ArrowReaderMetadata> {
    let file = footer.metadata().file_metadata();
    let row_groups = footer.metadata().row_groups();
    let add = |total: i64, rows: i64| total.checked_add(rows).filter(|_| rows >= 0);
    let total = row_groups.iter().map(|group| group.num_rows()).try_fold(0, add);
    let total = total.ok_or_else(|| damaged("an impossible row count"))?;
    if total == file.num_rows() {
        return Ok(footer);
    }
    let keys = file.key_value_metadata().cloned();
    let schema = file.schema_descr_ptr();
    let mended = ParquetMetaData::new(
        FileMetaData::new(file.version(), total, None, keys, schema, None),
        row_groups.to_vec(),
    );
    ArrowReaderMetadata::try_new(mended.into(), ArrowReaderOptions::new()).map_err(damaged)
}

/// Estimates what a column chunk takes in memory, from the footer alone.
fn decoded_bytes(data_type: &DataType, chunk: &ColumnChunkMetaData) -> u64 {
    let values = u64::try_from(chunk.num_values()).unwrap_or(0);
    match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            decoded_bytes(item.data_type(), chunk)
        }
        DataType::Boolean => values,
        other => match other.primitive_width().or(match chunk.column_type() {
            Type::INT32 | Type::FLOAT => Some(4),
            Type::INT64 | Type::DOUBLE => Some(8),
            _ => None,
        }) {
            Some(width) => values.saturating_mul(width as u64),
            None => {
                let stored = chunk.unencoded_byte_array_data_bytes();
                let stored = u64::try_from(stored.unwrap_or(chunk.uncompressed_size()));
                stored.unwrap_or(0).saturating_add(values.saturating_mul(4))
            }
        },
    }
}
