//! A Parquet file as a fragment.

use std::ops::Range;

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

use super::read_ahead::{ReadAhead, damaged};
use crate::Result;
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::storage::Blob;

pub(crate) struct ParquetFile {
    blob: Blob,
    footer: ArrowReaderMetadata,
    fingerprint: u64,
}

/// A reader left in the middle of a row group. Seeking there again would decompress the pages
/// before it, unless the file has a page index.
struct OpenRowGroup {
    reader: ParquetRecordBatchReader,
    input: ReadAhead,
    /// The [identity](ParquetFile::identity) of its file.
    file: usize,
    group: usize,
    next_row: u64,
    block_rows: u64,
}

impl OpenRowGroup {
    /// Reads the block that starts at `rows.start`, which is a whole number of blocks ahead.
    fn read(&mut self, rows: &Range<u64>) -> Result<Vec<ArrayRef>, ParquetError> {
        let mut columns = Vec::new();
        for _ in (self.next_row..=rows.start).step_by(self.block_rows as usize) {
            let short = || ParquetError::General("fewer rows than its footer says".to_owned());
            columns = self.reader.next().ok_or_else(short)??.into_parts().1;
        }
        self.next_row = rows.end;
        Ok(columns)
    }
}

impl ParquetFile {
    pub(crate) fn open(blob: Blob) -> Result<Self> {
        // Statistics would take most of the memory of the footers, which all stay in it.
        let options = ArrowReaderOptions::new()
            .with_offset_index_policy(PageIndexPolicy::Optional)
            .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll);
        let tail = blob.len().saturating_sub(64 << 10)..blob.len();
        let input = ReadAhead::new(&blob, 1, &[tail])?;
        let footer = ArrowReaderMetadata::load(&input, options).map_err(|cause| input.explain(cause))?;
        Ok(Self { footer: with_true_total(footer)?, fingerprint: blob.fingerprint()?, blob })
    }

    fn start(&self, columns: &[usize], group: usize, rows: &Range<u64>) -> Result<OpenRowGroup> {
        let block_rows = rows.end - rows.start;
        let stored = self.footer.metadata().row_group(group);
        let mask = ProjectionMask::roots(self.footer.parquet_schema(), columns.iter().copied());
        let chunks = stored.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
        let ranges: Vec<_> = chunks
            .map(|(_, chunk)| chunk.byte_range())
            .map(|(start, len)| start..start.saturating_add(len).min(self.blob.len()))
            .collect();
        let is_whole = block_rows == stored.num_rows() as u64;
        let input = ReadAhead::new(&self.blob, ranges.len(), if is_whole { &ranges } else { &[] })?;
        let mut builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(input.clone(), self.footer.clone())
                .with_projection(mask)
                .with_row_groups(vec![group])
                .with_batch_size(block_rows as usize);
        if rows.start > 0 {
            builder = builder.with_offset(rows.start as usize);
        }
        let reader = builder.build().map_err(damaged)?;
        Ok(OpenRowGroup { reader, input, file: self.identity(), group, next_row: rows.start, block_rows })
    }

    fn identity(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Fragment for ParquetFile {
    fn schema(&self) -> SchemaRef {
        self.footer.schema().clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        let leaves = self.footer.parquet_schema();
        let schema = self.footer.schema();
        let mut wanted = vec![false; schema.fields().len()];
        columns.iter().for_each(|&column| wanted[column] = true);
        let bytes_of = |(leaf, chunk): (usize, &ColumnChunkMetaData)| {
            let root = leaves.get_column_root_idx(leaf);
            wanted.get(root)?.then(|| decoded_bytes(schema.field(root).data_type(), chunk))
        };
        let row_groups = self.footer.metadata().row_groups().iter().map(|group| {
            let sizes = group.columns().iter().enumerate().filter_map(bytes_of);
            RowGroup {
                rows: group.num_rows() as u64,
                bytes: sizes.fold(0, u64::saturating_add),
                divisible: true,
            }
        });
        row_groups.collect()
    }

    fn read(
        &self,
        columns: &[usize],
        group: usize,
        rows: Range<u64>,
        state: &mut ReadState,
    ) -> Result<Decoded> {
        if columns.is_empty() {
            return Ok(Decoded::default());
        }
        let previous = state.take().and_then(|any| any.downcast::<OpenRowGroup>().ok());
        // Decoding through a short gap is cheaper than skipping from the group's start.
        let previous = previous.filter(|previous| {
            (previous.file, previous.group) == (self.identity(), group)
                && rows
                    .start
                    .checked_sub(previous.next_row)
                    .is_some_and(|gap| gap * 3 <= rows.start && gap.is_multiple_of(previous.block_rows))
        });
        let mut open = match previous {
            Some(previous) => previous,
            None => Box::new(self.start(columns, group, &rows)?),
        };
        let arrays = open.read(&rows);
        let arrays = arrays.map_err(|cause| open.input.explain(cause))?;
        if rows.end < self.footer.metadata().row_group(group).num_rows() as u64 {
            *state = Some(open);
        }
        Ok(arrays.into())
    }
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
