//! Parquet files. Only the footer is read at the start, and only the wanted columns later.

use std::fmt::Display;
use std::ops::Range;

use arrow::datatypes::{DataType, SchemaRef};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, PageIndexPolicy, ParquetMetaData, ParquetStatisticsPolicy,
};

use super::pieces::Pieces;
use super::{Cursor, Decoded, Group, Stored};
use crate::data::storage::Blob;
use crate::{Error, Result};

pub(super) struct Parquet {
    blob: Blob,
    footer: ArrowReaderMetadata,
    fingerprint: u64,
}

/// A reader left in the middle of a row group. Seeking there again would decompress the pages
/// before it, unless the file has a page index.
struct Midway {
    reader: ParquetRecordBatchReader,
    pieces: Pieces,
    table: usize,
    group: usize,
    next_row: u64,
    block_rows: u64,
}

fn damaged(cause: impl Display) -> Error {
    super::damaged("Parquet", cause)
}

impl Parquet {
    pub(super) fn open(blob: Blob) -> Result<Self> {
        // Statistics would take most of the memory of the footers, which all stay in it.
        let options = ArrowReaderOptions::new()
            .with_offset_index_policy(PageIndexPolicy::Optional)
            .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll);
        let tail = blob.len().saturating_sub(64 << 10)..blob.len();
        let pieces = Pieces::new(&blob, 1, &[tail])?;
        let footer = ArrowReaderMetadata::load(&pieces, options)
            .map_err(|cause| pieces.failure().unwrap_or_else(|| damaged(cause)))?;
        Ok(Self { footer: with_true_total(footer)?, fingerprint: blob.fingerprint()?, blob })
    }

    fn start(&self, columns: &[usize], group: usize, rows: &Range<u64>) -> Result<Midway> {
        let (block_rows, stored) = (rows.end - rows.start, self.footer.metadata().row_group(group));
        let mask = ProjectionMask::roots(self.footer.parquet_schema(), columns.iter().copied());
        let chunks = stored.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
        let ranges: Vec<_> = chunks
            .map(|(_, chunk)| chunk.byte_range())
            .map(|(start, len)| start..start.saturating_add(len).min(self.blob.len()))
            .collect();
        let is_whole = block_rows == stored.num_rows() as u64;
        let pieces = Pieces::new(&self.blob, ranges.len(), if is_whole { &ranges } else { &[] })?;
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(pieces.clone(), self.footer.clone())
            .with_projection(mask)
            .with_row_groups(vec![group])
            .with_batch_size(block_rows as usize);
        let builder = if rows.start > 0 { builder.with_offset(rows.start as usize) } else { builder };
        let reader = builder.build().map_err(damaged)?;
        Ok(Midway { reader, pieces, table: self.identity(), group, next_row: rows.start, block_rows })
    }

    fn identity(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Stored for Parquet {
    fn schema(&self) -> SchemaRef {
        self.footer.schema().clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn groups(&self, columns: &[usize]) -> Vec<Group> {
        let (leaves, schema) = (self.footer.parquet_schema(), self.footer.schema());
        let mut wanted = vec![false; schema.fields().len()];
        columns.iter().for_each(|&column| wanted[column] = true);
        let bytes_of = |(leaf, chunk): (usize, &ColumnChunkMetaData)| {
            let root = leaves.get_column_root_idx(leaf);
            wanted.get(root)?.then(|| decoded_bytes(schema.field(root).data_type(), chunk))
        };
        let groups = self.footer.metadata().row_groups().iter().map(|group| {
            let sizes = group.columns().iter().enumerate().filter_map(bytes_of);
            Group {
                rows: group.num_rows() as u64,
                bytes: sizes.fold(0, u64::saturating_add),
                divisible: true,
            }
        });
        groups.collect()
    }

    fn read(
        &self,
        columns: &[usize],
        group: usize,
        rows: Range<u64>,
        cursor: &mut Cursor,
    ) -> Result<Decoded> {
        if columns.is_empty() {
            return Ok(Decoded::default());
        }
        let left = cursor.take().and_then(|any| any.downcast::<Midway>().ok());
        // Decoding through a short gap is cheaper than skipping from the group's start.
        let left = left.filter(|left| {
            (left.table, left.group) == (self.identity(), group)
                && rows
                    .start
                    .checked_sub(left.next_row)
                    .is_some_and(|gap| gap * 3 <= rows.start && gap.is_multiple_of(left.block_rows))
        });
        let mut midway = match left {
            Some(left) => left,
            None => Box::new(self.start(columns, group, &rows)?),
        };
        loop {
            let next = midway.reader.next().ok_or_else(|| damaged("fewer rows than its footer says"));
            let records = next?.map_err(|cause| midway.pieces.failure().unwrap_or_else(|| damaged(cause)))?;
            midway.next_row += midway.block_rows;
            if midway.next_row > rows.start {
                if rows.end < self.footer.metadata().row_group(group).num_rows() as u64 {
                    *cursor = Some(midway);
                }
                return Ok(records.into_parts().1.into());
            }
        }
    }
}

/// Some writers leave the file's row count at 0, and the reader would then read nothing.
fn with_true_total(footer: ArrowReaderMetadata) -> Result<ArrowReaderMetadata> {
    let (file, groups) = (footer.metadata().file_metadata(), footer.metadata().row_groups());
    let add = |total: i64, rows: i64| total.checked_add(rows).filter(|_| rows >= 0);
    let total = groups.iter().map(|group| group.num_rows()).try_fold(0, add);
    let total = total.ok_or_else(|| damaged("an impossible row count"))?;
    if total == file.num_rows() {
        return Ok(footer);
    }
    let (keys, schema) = (file.key_value_metadata().cloned(), file.schema_descr_ptr());
    let mended = ParquetMetaData::new(
        FileMetaData::new(file.version(), total, None, keys, schema, None),
        groups.to_vec(),
    );
    ArrowReaderMetadata::try_new(mended.into(), ArrowReaderOptions::new()).map_err(damaged)
}

/// What a column chunk takes in memory, from the footer alone.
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
