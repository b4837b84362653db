//! Parquet files. Only the footer is read at the start, and only the wanted columns later.

mod numbers;
mod pieces;
mod runs;

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, SchemaRef};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type;
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, PageIndexPolicy, ParquetMetaData, ParquetStatisticsPolicy,
};
use parquet::file::serialized_reader::SerializedPageReader;

use self::numbers::Column;
use self::pieces::Pieces;
use super::{Cursor, Decoded, Group, Stored};
use crate::data::storage::Blob;
use crate::{Error, Result};

pub(super) struct Parquet {
    blob: Blob,
    footer: ArrowReaderMetadata,
    fingerprint: u64,
    /// The last leaf of each column, which for a flat one is the only.
    leaves: Vec<Option<usize>>,
}

/// A reader left in the middle of a row group. Seeking there again would decompress the pages
/// before it, unless the file has a page index.
struct Midway {
    /// For each wanted column; `None` for those that `reader` gives.
    numbers: Vec<Option<Box<dyn Column>>>,
    reader: Option<ParquetRecordBatchReader>,
    pieces: Pieces,
    table: usize,
    group: usize,
    next_row: u64,
    block_rows: u64,
}

impl Midway {
    /// The block that starts at `rows.start`, a whole number of blocks ahead.
    fn read(&mut self, rows: &Range<u64>) -> Result<Vec<ArrayRef>, ParquetError> {
        let mut others = Vec::new().into_iter();
        if let Some(reader) = &mut self.reader {
            for _ in (self.next_row..=rows.start).step_by(self.block_rows as usize) {
                let short = || ParquetError::General("fewer rows than its footer says".to_owned());
                others = reader.next().ok_or_else(short)??.into_parts().1.into_iter();
            }
        }
        let gap = rows.start - std::mem::replace(&mut self.next_row, rows.end);
        let columns = self.numbers.iter_mut().filter_map(|column| match column {
            Some(column) => {
                Some(column.skip(gap as usize).and_then(|()| column.read((rows.end - rows.start) as usize)))
            }
            None => others.next().map(Ok),
        });
        columns.collect()
    }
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
        let footer = ArrowReaderMetadata::load(&pieces, options).map_err(|cause| pieces.explain(cause))?;
        let (schema, mut leaves) = (footer.parquet_schema(), vec![None; footer.schema().fields().len()]);
        for leaf in 0..schema.num_columns() {
            if let Some(slot) = leaves.get_mut(schema.get_column_root_idx(leaf)) {
                *slot = Some(leaf);
            }
        }
        Ok(Self { leaves, footer: with_true_total(footer)?, fingerprint: blob.fingerprint()?, blob })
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
        let numbers = columns.iter().map(|&column| self.numbers(column, group, rows.start, &pieces));
        let numbers = numbers.collect::<Result<Vec<_>, _>>();
        let numbers = numbers.map_err(|cause| pieces.explain(cause))?;
        let others = columns.iter().zip(&numbers).filter(|(_, own)| own.is_none()).map(|(&column, _)| column);
        let reader = numbers.iter().any(Option::is_none).then(|| {
            let builder =
                ParquetRecordBatchReaderBuilder::new_with_metadata(pieces.clone(), self.footer.clone())
                    .with_projection(ProjectionMask::roots(self.footer.parquet_schema(), others))
                    .with_row_groups(vec![group])
                    .with_batch_size(block_rows as usize);
            if rows.start > 0 { builder.with_offset(rows.start as usize) } else { builder }.build()
        });
        let reader = reader.transpose().map_err(damaged)?;
        Ok(Midway {
            numbers,
            reader,
            pieces,
            table: self.identity(),
            group,
            next_row: rows.start,
            block_rows,
        })
    }

    /// A column of plain numbers, from `first_row` on.
    fn numbers(
        &self,
        column: usize,
        group: usize,
        first_row: u64,
        pieces: &Pieces,
    ) -> Result<Option<Box<dyn Column>>, ParquetError> {
        let (metadata, field) = (self.footer.metadata(), self.footer.schema().field(column));
        let Some(leaf) = self.leaves[column] else { return Ok(None) };
        let (chunk, rows) = (metadata.row_group(group).column(leaf), metadata.row_group(group).num_rows());
        let Some(open) = numbers::opener(field.data_type(), chunk) else { return Ok(None) };
        let locations = metadata.page_index_for_row_group(group).page_locations(leaf).cloned();
        let pages = SerializedPageReader::new(Arc::new(pieces.clone()), chunk, rows as usize, locations)?;
        let mut column = open(Box::new(pages), chunk.column_descr().max_def_level() > 0);
        column.skip(first_row as usize)?;
        Ok(Some(column))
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
        let arrays = midway.read(&rows);
        let arrays = arrays.map_err(|cause| midway.pieces.explain(cause))?;
        if rows.end < self.footer.metadata().row_group(group).num_rows() as u64 {
            *cursor = Some(midway);
        }
        Ok(arrays.into())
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
