//! Rows of several chunks in a new order, to be taken out a few at a time.
//!
//! Fetching one number from a whole window misses the cache every time. So plain columns of numbers
//! are permuted at once: read in order, and written while their new array is in the cache.
//! Wider values are copied only when they are asked for, which keeps a window of images from
//! being in memory twice.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, RecordBatch, make_array};
use arrow::buffer::{Buffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, SchemaRef};

use super::chunk::{Samples, checked_records};
use crate::Result;

/// A chunk, and some of its rows as (row, position in the new order).
pub(crate) type ScatteredChunk = (Samples, Vec<(u32, u32)>);

pub(crate) struct Permuted {
    schema: SchemaRef,
    ids: ScalarBuffer<u64>,
    /// Each column in the new order, or `None` if it is still in the chunks.
    permuted: Vec<Option<ArrayRef>>,
    /// Whether nothing is left in the chunks.
    is_all_permuted: bool,
    chunks: Vec<Samples>,
    /// The new order, as (chunk, row).
    picks: Arc<[(u32, u32)]>,
}

impl Permuted {
    /// Needs at least one chunk. `picks` must be the order that the chunks' positions give.
    pub(crate) fn new(scattered: Vec<ScatteredChunk>, picks: Arc<[(u32, u32)]>) -> Result<Self> {
        let (chunks, positions): (Vec<_>, Vec<_>) = scattered.into_iter().unzip();
        let schema = checked_records(&chunks.iter().collect::<Vec<_>>())?[0].schema();
        let ids = scatter(chunks.iter().map(Samples::ids), &positions).into();
        let permuted = (0..schema.fields().len()).map(|at| {
            permute(chunks.iter().map(|chunk| chunk.records().column(at).to_data()).collect(), &positions)
        });
        let permuted = permuted.collect::<Result<Vec<_>>>()?;
        let others: Vec<_> = (0..permuted.len()).filter(|&at| permuted[at].is_none()).collect();
        let is_all_permuted =
            others.is_empty() && !permuted.is_empty() && chunks.iter().all(Samples::are_source_rows);
        let chunks = chunks
            .iter()
            .map(|chunk| chunk.replace_records(chunk.records().project(&others)?))
            .collect::<Result<_>>()?;
        Ok(Self { schema, ids, permuted, is_all_permuted, chunks, picks })
    }

    /// Returns the rows at these positions of the new order.
    pub(crate) fn slice(&self, range: Range<usize>) -> Result<Samples> {
        if self.is_all_permuted {
            let columns =
                self.permuted.iter().flatten().map(|permuted| permuted.slice(range.start, range.len()));
            let records = RecordBatch::try_new(self.schema.clone(), columns.collect())?;
            return Ok(self.chunks[0].with_source_rows(records, self.ids.slice(range.start, range.len())));
        }
        let samples = Samples::gather_among(&self.chunks, &self.picks[range.clone()])?;
        if samples.records().num_columns() == self.permuted.len() {
            return Ok(samples);
        }
        let mut gathered = samples.records().columns().iter().cloned();
        let columns = self.permuted.iter().filter_map(|permuted| {
            permuted
                .as_ref()
                .map(|permuted| permuted.slice(range.start, range.len()))
                .or_else(|| gathered.next())
        });
        samples.replace_records(RecordBatch::try_new(self.schema.clone(), columns.collect())?)
    }
}

fn scatter<'a, T: ArrowNativeType>(
    chunks: impl Iterator<Item = &'a [T]>,
    positions: &[Vec<(u32, u32)>],
) -> Vec<T> {
    let mut values_in_order = vec![T::default(); positions.iter().map(Vec::len).sum()];
    for (values, positions) in chunks.zip(positions) {
        positions
            .iter()
            .for_each(|&(row, position)| values_in_order[position as usize] = values[row as usize]);
    }
    values_in_order
}

fn permute(chunks: Vec<ArrayData>, positions: &[Vec<(u32, u32)>]) -> Result<Option<ArrayRef>> {
    fn pick<T: ArrowNativeType>(chunks: &[ArrayData], positions: &[Vec<(u32, u32)>]) -> Buffer {
        scatter(chunks.iter().map(|chunk| chunk.buffer::<T>(0)), positions).into()
    }

    let data_type = chunks[0].data_type().clone();
    let values =
        match data_type.primitive_width().filter(|_| chunks.iter().all(|chunk| chunk.null_count() == 0)) {
            Some(1) => pick::<u8>(&chunks, positions),
            Some(2) => pick::<u16>(&chunks, positions),
            Some(4) => pick::<u32>(&chunks, positions),
            Some(8) if !matches!(data_type, arrow::datatypes::DataType::Interval(_)) => {
                pick::<u64>(&chunks, positions)
            }
            _ => return Ok(None),
        };
    Ok(Some(make_array(
        ArrayData::builder(data_type).len(positions.iter().map(Vec::len).sum()).add_buffer(values).build()?,
    )))
}
