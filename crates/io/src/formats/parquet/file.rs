//! A Parquet file as a fragment.

use std::ops::Range;

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::errors::ParquetError;

use super::footer::Footer;
use super::read_ahead::{ReadAhead, damaged};
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::storage::Blob;
use crate::{Error, Result};

pub(crate) struct ParquetFile {
    blob: Blob,
    footer: Footer,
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
        Ok(Self { footer: Footer::read(&blob)?, fingerprint: blob.fingerprint()?, blob })
    }

    fn start(&self, columns: &[usize], group: usize, rows: &Range<u64>) -> Result<OpenRowGroup> {
        let block_rows = rows.end - rows.start;
        let footer = self.footer.whole(&self.blob)?;
        let stored = footer.metadata().row_group(group);
        let mask = ProjectionMask::roots(footer.parquet_schema(), columns.iter().copied());
        let chunks = stored.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
        let ranges: Vec<_> = chunks
            .map(|(_, chunk)| chunk.byte_range())
            .map(|(start, len)| start..start.saturating_add(len).min(self.blob.len()))
            .collect();
        let is_whole = block_rows == stored.num_rows() as u64;
        let input = ReadAhead::new(&self.blob, ranges.len(), if is_whole { &ranges } else { &[] })?;
        let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(input.clone(), footer.clone())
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
        self.footer.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        self.footer.row_groups(columns)
    }

    fn check(&self, columns: &[usize]) -> Result<Option<usize>> {
        match self.footer.lzo_columns.iter().find(|column| columns.binary_search(column).is_ok()) {
            Some(&column) => Err(Error::data(format!(
                "column {:?} is compressed with LZO, which cannot be read; write the file with Snappy or zstd",
                self.footer.schema.field(column).name()
            ))),
            None => Ok(None),
        }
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
        if rows.end < self.footer.rows(group) {
            *state = Some(open);
        }
        Ok(arrays.into())
    }
}
