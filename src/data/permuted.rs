//! Rows of several runs in a new order, to be taken out piece by piece.
//!
//! Fetching one number from a whole window misses the cache every time. So plain columns of numbers
//! are permuted at once: read in order, and written while their new array is in the cache.
//! Wider values are copied only when their piece is asked for, which keeps a window of images from
//! being in memory twice.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, RecordBatch, make_array};
use arrow::buffer::{Buffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, SchemaRef};

use super::Samples;
use super::samples::alike;
use crate::Result;

/// Some rows of a run, each with its place in the new order.
pub(crate) type ScatteredChunk = (Samples, Vec<(u32, u32)>);

pub(crate) struct Permuted {
    schema: SchemaRef,
    ids: ScalarBuffer<u64>,
    /// For each column; `None` if it is still in the runs.
    whole: Vec<Option<ArrayRef>>,
    /// Nothing is left in the runs.
    is_whole: bool,
    runs: Vec<Samples>,
    /// As (run, row).
    picks: Arc<[(u32, u32)]>,
}

impl Permuted {
    /// There must be a run. `picks` is the same order as the runs' ranks give.
    pub(crate) fn new(ranked: Vec<ScatteredChunk>, picks: Arc<[(u32, u32)]>) -> Result<Self> {
        let (runs, ranks): (Vec<_>, Vec<_>) = ranked.into_iter().unzip();
        let schema = alike(&runs.iter().collect::<Vec<_>>())?[0].schema();
        let ids = place(runs.iter().map(Samples::ids), &ranks).into();
        let whole = (0..schema.fields().len())
            .map(|at| permute(runs.iter().map(|run| run.records().column(at).to_data()).collect(), &ranks));
        let whole = whole.collect::<Result<Vec<_>>>()?;
        let others: Vec<_> = (0..whole.len()).filter(|&at| whole[at].is_none()).collect();
        let is_whole = others.is_empty() && !whole.is_empty() && runs.iter().all(Samples::are_source_rows);
        let runs = runs
            .iter()
            .map(|run| run.replace_records(run.records().project(&others)?))
            .collect::<Result<_>>()?;
        Ok(Self { schema, ids, whole, is_whole, runs, picks })
    }

    /// Some of the picks.
    pub(crate) fn piece(&self, range: Range<usize>) -> Result<Samples> {
        if self.is_whole {
            let columns = self.whole.iter().flatten().map(|whole| whole.slice(range.start, range.len()));
            let records = RecordBatch::try_new(self.schema.clone(), columns.collect())?;
            return Ok(self.runs[0].beside(records, self.ids.slice(range.start, range.len())));
        }
        // Arrow does work for every run that it is shown, and a window may have thousands.
        let (mut runs, mut numbers) = (Vec::new(), BTreeMap::new());
        let picks = self.picks[range.clone()].iter().map(|&(run, row)| (run as usize, row as usize));
        let picks: Vec<_> = if self.runs.len() <= 64 {
            runs.extend(&self.runs);
            picks.collect()
        } else {
            let mut renumber = |run: usize| {
                *numbers.entry(run).or_insert_with(|| {
                    runs.push(&self.runs[run]);
                    runs.len() - 1
                })
            };
            picks.map(|(run, row)| (renumber(run), row)).collect()
        };
        let samples = Samples::gather(&runs, &picks)?;
        if samples.records().num_columns() == self.whole.len() {
            return Ok(samples);
        }
        let mut gathered = samples.records().columns().iter().cloned();
        let columns = self.whole.iter().filter_map(|whole| {
            whole.as_ref().map(|whole| whole.slice(range.start, range.len())).or_else(|| gathered.next())
        });
        samples.replace_records(RecordBatch::try_new(self.schema.clone(), columns.collect())?)
    }
}

fn place<'a, T: ArrowNativeType>(runs: impl Iterator<Item = &'a [T]>, ranks: &[Vec<(u32, u32)>]) -> Vec<T> {
    let mut placed = vec![T::default(); ranks.iter().map(Vec::len).sum()];
    for (values, ranks) in runs.zip(ranks) {
        ranks.iter().for_each(|&(row, rank)| placed[rank as usize] = values[row as usize]);
    }
    placed
}

fn permute(runs: Vec<ArrayData>, ranks: &[Vec<(u32, u32)>]) -> Result<Option<ArrayRef>> {
    fn pick<T: ArrowNativeType>(runs: &[ArrayData], ranks: &[Vec<(u32, u32)>]) -> Buffer {
        place(runs.iter().map(|run| run.buffer::<T>(0)), ranks).into()
    }

    let data_type = runs[0].data_type().clone();
    let values = match data_type.primitive_width().filter(|_| runs.iter().all(|run| run.null_count() == 0)) {
        Some(1) => pick::<u8>(&runs, ranks),
        Some(2) => pick::<u16>(&runs, ranks),
        Some(4) => pick::<u32>(&runs, ranks),
        Some(8) if !matches!(data_type, arrow::datatypes::DataType::Interval(_)) => pick::<u64>(&runs, ranks),
        _ => return Ok(None),
    };
    Ok(Some(make_array(
        ArrayData::builder(data_type).len(ranks.iter().map(Vec::len).sum()).add_buffer(values).build()?,
    )))
}
