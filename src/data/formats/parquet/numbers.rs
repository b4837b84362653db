//! Flat columns of plain numbers, from the crate's decompressed pages to an array in one pass.
//!
//! The crate's own decoder zeroes the array, unpacks the indices and then looks them up.

use std::sync::Arc;

use arrow::array::{ArrayRef, PrimitiveArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::*;
use bytemuck::Pod;
use bytes::Bytes;
use parquet::basic::{Encoding, Type};
use parquet::column::page::{Page, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;

use super::runs::Runs;

/// One column of one row group, read from front to back.
pub(super) trait Column: Send {
    fn read(&mut self, rows: usize) -> Result<ArrayRef>;
    fn skip(&mut self, rows: usize) -> Result<()>;
}

/// Makes a [`Column`] of a chunk's pages, given whether they have null marks.
pub(super) type Open = fn(Box<dyn PageReader>, bool) -> Box<dyn Column>;

/// `None` for a chunk that is left to the crate.
pub(super) fn opener(data_type: &DataType, chunk: &ColumnChunkMetaData) -> Option<Open> {
    use Encoding::{PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY};
    let has = |encoding| chunk.encodings().any(|other| other == encoding);
    // Spark names this encoding for the levels that a flat column does not store.
    #[expect(deprecated)]
    let is_unused = |encoding| {
        encoding == Encoding::BIT_PACKED && (has(RLE) || chunk.column_descr().max_def_level() == 0)
    };
    let is_known = |encoding| matches!(encoding, PLAIN | PLAIN_DICTIONARY | RLE | RLE_DICTIONARY);
    if chunk.encodings().next().is_none() || !chunk.encodings().all(|one| is_known(one) || is_unused(one)) {
        return None;
    }
    match (data_type, chunk.column_type()) {
        (DataType::Int32, Type::INT32) => Some(open::<Int32Type>),
        (DataType::Int64, Type::INT64) => Some(open::<Int64Type>),
        (DataType::Float32, Type::FLOAT) => Some(open::<Float32Type>),
        (DataType::Float64, Type::DOUBLE) => Some(open::<Float64Type>),
        _ => None,
    }
}

fn open<T: ArrowPrimitiveType<Native: Pod>>(
    pages: Box<dyn PageReader>,
    is_optional: bool,
) -> Box<dyn Column> {
    let (dictionary, values) = (Vec::new(), Values::Plain(Bytes::new()));
    Box::new(Numbers::<T> { pages, is_optional, dictionary, left: 0, marks: None, values })
}

struct Numbers<T: ArrowPrimitiveType> {
    pages: Box<dyn PageReader>,
    is_optional: bool,
    dictionary: Vec<T::Native>,
    /// Rows of the page in hand.
    left: usize,
    marks: Option<Runs>,
    values: Values,
}

enum Values {
    Plain(Bytes),
    Indices(Runs),
}

fn broken() -> ParquetError {
    ParquetError::General("a page does not hold the values that its header says".to_owned())
}

fn take(bytes: &mut Bytes, len: usize) -> Result<Bytes> {
    if len <= bytes.len() { Ok(bytes.split_to(len)) } else { Err(broken()) }
}

fn append<T: Pod>(bytes: &mut Bytes, count: usize, out: &mut Vec<T>) -> Result<()> {
    let bytes = take(bytes, count * size_of::<T>())?;
    out.extend(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>));
    Ok(())
}

impl<T: ArrowPrimitiveType<Native: Pod>> Numbers<T> {
    fn turn_page(&mut self) -> Result<()> {
        let page = self.pages.get_next_page()?.ok_or_else(broken)?;
        let (mut bytes, count) = (page.buffer().clone(), page.num_values() as usize);
        let marks = match page {
            Page::DictionaryPage { .. } => {
                self.dictionary.clear();
                return append(&mut bytes, count, &mut self.dictionary);
            }
            Page::DataPage { .. } if !self.is_optional => Bytes::new(),
            Page::DataPage { def_level_encoding: Encoding::RLE, .. } => {
                let len: u32 = bytemuck::pod_read_unaligned(&take(&mut bytes, 4)?);
                take(&mut bytes, len as usize)?
            }
            Page::DataPage { .. } => return Err(broken()),
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
                take(&mut bytes, rep_levels_byte_len as usize)?;
                take(&mut bytes, def_levels_byte_len as usize)?
            }
        };
        (self.left, self.marks) = (count, Runs::new(marks, 1).filter(|_| self.is_optional));
        self.values = match page.encoding() {
            // A page of nulls may leave out even the indices' width.
            _ if bytes.is_empty() => Values::Plain(bytes),
            Encoding::PLAIN => Values::Plain(bytes),
            Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY => {
                Values::Indices(Runs::new(bytes.slice(1..), bytes[0]).ok_or_else(broken)?)
            }
            _ => return Err(broken()),
        };
        Ok(())
    }
}

impl<T: ArrowPrimitiveType<Native: Pod>> Column for Numbers<T> {
    fn read(&mut self, rows: usize) -> Result<ArrayRef> {
        let (mut values, mut valid, mut done) = (Vec::with_capacity(rows), Vec::new(), 0);
        while done < rows {
            if self.left == 0 {
                self.turn_page()?;
                continue;
            }
            let taken = self.left.min(rows - done);
            let mut stored = taken;
            if let Some(marks) = &mut self.marks {
                marks.look_up(taken, &[false, true], &mut valid).ok_or_else(broken)?;
                if !valid[done..].iter().fold(true, |all, valid| all & valid) {
                    stored = valid[done..].iter().filter(|valid| **valid).count();
                }
            }
            match &mut self.values {
                Values::Plain(bytes) => append(bytes, stored, &mut values)?,
                Values::Indices(runs) => {
                    runs.look_up(stored, &self.dictionary, &mut values).ok_or_else(broken)?
                }
            }
            (done, self.left) = (done + taken, self.left - taken);
        }
        let nulls = (values.len() < rows).then(|| {
            let mut stored = values.len();
            values.resize(rows, T::Native::default());
            for row in (0..rows).rev().filter(|&row| valid[row]) {
                stored -= 1;
                values[row] = std::mem::take(&mut values[stored]);
            }
            NullBuffer::from(valid)
        });
        Ok(Arc::new(PrimitiveArray::<T>::new(values.into(), nulls)))
    }

    /// Whole pages are passed over without decompressing them.
    fn skip(&mut self, mut rows: usize) -> Result<()> {
        const AT_ONCE: usize = 1 << 12;
        while rows > 0 {
            if self.left > 0 {
                rows -= self.read(rows.min(self.left).min(AT_ONCE))?.len();
                continue;
            }
            let page = self.pages.peek_next_page()?.ok_or_else(broken)?;
            match page.num_rows.or(page.num_levels).filter(|&len| len <= rows && !page.is_dict) {
                Some(len) => {
                    self.pages.skip_next_page()?;
                    rows -= len;
                }
                None => self.turn_page()?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Array, Int64Array, RecordBatch};
    use arrow::compute::cast;
    use parquet::arrow::ArrowWriter;
    use parquet::file::properties::{WriterProperties, WriterVersion};
    use parquet::file::reader::{FileReader, SerializedFileReader};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::data::seeded(256))]
        #[test]
        fn any_stretch_reads_as_it_was_written(
            runs in prop::collection::vec((prop::option::weighted(0.8, -600..600_i64), 1..12_usize), 1..400),
            data_type in prop::sample::select(&[DataType::Int32, DataType::Int64, DataType::Float32, DataType::Float64][..]),
            (has_nulls, is_version_2, has_dictionary) in any::<(bool, bool, bool)>(),
            (page_rows, dictionary_bytes) in (1..700_usize, 1..4000_usize),
            stretches in prop::collection::vec((0..500_usize, 0..500_usize), 1..6),
        ) {
            let values = runs.into_iter().flat_map(|(value, len)| vec![value.or((!has_nulls).then_some(0)); len]);
            let written = cast(&values.collect::<Int64Array>(), &data_type).unwrap();
            let records = RecordBatch::try_from_iter([("x", written.clone())]).unwrap();
            let properties = WriterProperties::builder()
                .set_writer_version(if is_version_2 { WriterVersion::PARQUET_2_0 } else { WriterVersion::PARQUET_1_0 })
                .set_encoding(Encoding::PLAIN)
                .set_dictionary_enabled(has_dictionary)
                .set_dictionary_page_size_limit(dictionary_bytes)
                .set_write_batch_size(page_rows)
                .set_data_page_row_count_limit(page_rows);
            let mut writer = ArrowWriter::try_new(Vec::new(), records.schema(), Some(properties.build())).unwrap();
            writer.write(&records).unwrap();
            let file = SerializedFileReader::new(Bytes::from(writer.into_inner().unwrap())).unwrap();
            let group = file.get_row_group(0).unwrap();
            let open = opener(&data_type, group.metadata().column(0)).unwrap();
            let mut column = open(group.get_column_page_reader(0).unwrap(), written.null_count() > 0);

            let mut at = 0;
            for (gap, len) in stretches {
                let start = written.len().min(at + gap);
                column.skip(start - at).unwrap();
                at = written.len().min(start + len);
                prop_assert_eq!(&column.read(at - start).unwrap(), &written.slice(start, at - start));
            }
            prop_assert!(column.read(written.len() - at + 1).is_err());
        }
    }
}
