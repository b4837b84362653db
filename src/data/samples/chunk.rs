//! [`Samples`], and what can be done with its rows.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{concat_batches, interleave_record_batch};
use arrow::datatypes::{Field, Schema};
use epochflow_io::columns;
use serde::{Deserialize, Serialize};
use tch::Device;

use super::device_batch::DeviceBatch;
use super::lineage::{Lineage, RowKind};
use crate::order::{Key, Rng};
use crate::{Error, Result};

/// A chunk of samples: Arrow columns, and beside them an id for each row.
///
/// Before the shuffle it is a block, and after `batch` a micro-batch. Clones and slices share
/// their memory. It can cross any Timely exchange.
///
/// ```
/// # use epochflow::prelude::*;
/// let samples = Source::files(["pipelines/data/fashion-mnist.parquet"]).load()?.slice(10, 3);
/// assert_eq!(samples.ids(), [10, 11, 12]);
/// assert_eq!(samples.floats("image", 784)?.size(), [3, 784]);
/// assert_eq!(samples.classes("label", 10)?.size(), [3]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Samples {
    pub(super) records: RecordBatch,
    pub(super) ids: ScalarBuffer<u64>,
    /// The source row behind each sample, once some are made from others.
    pub(super) origins: Option<ScalarBuffer<u64>>,
    pub(crate) sort_key: SortKey,
    /// The index of its batch within the epoch, once it is in one.
    pub(crate) batch: Option<u64>,
    pub(crate) training: bool,
    pub(crate) lineage: Lineage,
    pub(super) epoch: u64,
    pub(crate) key: Key,
    pub(in crate::data) device: Device,
    /// The prefetched tensors. They hold only for exactly these rows and columns, so any change drops them.
    pub(in crate::data) device_batch: Option<Arc<DeviceBatch>>,
}

/// Orders the chunks of one timestamp, so that the order in which they arrive never matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SortKey {
    pub(crate) part: u64,
    pub(crate) offset: u64,
}

impl SortKey {
    pub(crate) fn new(part: u64) -> Self {
        Self { part, offset: 0 }
    }
}

impl Samples {
    pub(crate) fn new(records: RecordBatch, first_id: u64, sort_key: SortKey, epoch: u64, key: Key) -> Self {
        let ids = (first_id..first_id + records.num_rows() as u64).collect();
        Self {
            records,
            ids,
            origins: None,
            sort_key,
            batch: None,
            training: true,
            lineage: Lineage::default(),
            epoch,
            key,
            device: Device::Cpu,
            device_batch: None,
        }
    }

    /// Returns the number of rows.
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// Returns the columns.
    pub fn records(&self) -> &RecordBatch {
        &self.records
    }

    /// Returns the column of this name, or an error that lists the columns there are.
    pub fn column(&self, name: &str) -> Result<&ArrayRef> {
        let schema = self.records.schema_ref();
        columns::find(schema, name)?
            .map(|at| self.records.column(at))
            .ok_or_else(|| columns::missing(schema, name))
    }

    /// Returns each row's id: its number across the manifest, or a hash if it was made from another row or is a repeat.
    pub fn ids(&self) -> &[u64] {
        &self.ids
    }

    /// Returns the epoch that these samples are for, counted from 0.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Returns false while the model is evaluated or predicts. Pass it to `tch::nn` layers that ask.
    pub fn is_training(&self) -> bool {
        self.training
    }

    /// Returns the device on which their tensors are made: the worker's GPU inside a model that runs on one,
    /// and otherwise the CPU.
    pub fn device(&self) -> Device {
        self.device
    }

    pub(crate) fn with_device_batch(self, device_batch: Option<Arc<DeviceBatch>>) -> Self {
        Self {
            device: device_batch.as_ref().map_or(Device::Cpu, |device_batch| device_batch.device),
            device_batch,
            ..self
        }
    }

    /// Returns a generator for each row, which depends only on the seed, `purpose`, the epoch and the id.
    ///
    /// Give each use its own `purpose`: the same one draws the same numbers again.
    pub fn rngs(&self, purpose: &str) -> impl ExactSizeIterator<Item = Rng> + use<'_> {
        let key = self.key.named("samples").named(purpose).with(self.epoch);
        self.ids.iter().map(move |&id| key.with(id).rng())
    }

    /// Whether each row belongs to a validation split of about `fraction`, in every epoch and every repeat alike.
    pub(crate) fn in_split(&self, fraction: f64) -> impl Iterator<Item = bool> {
        self.origins().iter().copied().map(is_held_out(self.key, fraction))
    }

    /// Makes an error about one row. From a stage or a model, the run's message will name the file and the
    /// row in it, and from an operator the row's number across the files.
    ///
    /// From a stage it declares a [bad row](crate::Source::skip_bad_rows). Where those are skipped, the stage is called again without it.
    pub fn error(&self, row: usize, problem: impl Display) -> Error {
        self.errors(&[row], problem)
    }

    /// Works like [`error`](Self::error) for several rows, so that a stage is called again only once for all of them.
    pub fn errors(&self, rows: &[usize], problem: impl Display) -> Error {
        let rows = || rows.iter().filter(|&&row| row < self.len());
        let error = Error::data(problem).about_samples(rows().map(|&row| self.ids[row]).collect());
        rows().take(1).fold(error, |error, &row| error.at_row(self.origins()[row]))
    }

    /// Returns the columns with `values` in place of the column `name`, or added under that name.
    pub fn records_with(&self, name: &str, values: ArrayRef) -> Result<RecordBatch> {
        let mut fields = self.records.schema_ref().fields().to_vec();
        let mut arrays = self.records.columns().to_vec();
        self.expect_rows(values.len(), "new column")?;
        let field = Arc::new(Field::new(name, values.data_type().clone(), true));
        match columns::find(self.records.schema_ref(), name)? {
            Some(at) => (fields[at], arrays[at]) = (field, values),
            None => {
                fields.push(field);
                arrays.push(values);
            }
        }
        Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays)?)
    }

    /// Returns the same samples with other columns, row for row.
    pub fn replace_records(&self, records: RecordBatch) -> Result<Self> {
        self.expect_rows(records.num_rows(), "new batch")?;
        Ok(Self {
            records,
            ids: self.ids.clone(),
            origins: self.origins.clone(),
            device_batch: None,
            ..*self
        })
    }

    /// Returns `len` rows from `offset` on, without a copy.
    ///
    /// # Panics
    /// Panics if the rows reach past the end.
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self {
            records: self.records.slice(offset, len),
            ids: self.ids.slice(offset, len),
            origins: self.origins.as_ref().map(|origins| origins.slice(offset, len)),
            sort_key: SortKey { offset: self.sort_key.offset + offset as u64, ..self.sort_key },
            device_batch: None,
            ..*self
        }
    }

    /// Returns the rows where `keep` is true, and the rest. A null counts as false.
    pub fn split(&self, keep: &BooleanArray) -> Result<(Self, Self)> {
        self.expect_rows(keep.len(), "mask")?;
        let (kept, rest): (Vec<_>, Vec<_>) =
            (0..self.len()).map(|row| (0, row)).partition(|&(_, row)| keep.is_valid(row) && keep.value(row));
        Ok((Self::gather(&[self], &kept)?, Self::gather(&[self], &rest)?))
    }

    /// Makes new samples from these: row `i` of `records` comes from row `parents[i]`.
    ///
    /// A new id is a hash of the parent's id, `stage` and the count of earlier rows from that
    /// parent. For a row packed from several, name any one of them. The rows come back in the order of
    /// their parents, which makes it the same however the samples were cut into chunks.
    pub fn derive(&self, stage: &str, records: RecordBatch, parents: &[usize]) -> Result<Self> {
        if parents.len() != records.num_rows() || parents.iter().any(|&row| row >= self.len()) {
            return Err(Error::user(format!(
                "{} new rows have {} parents; give each one parent, a row below {}",
                records.num_rows(),
                parents.len(),
                self.len()
            )));
        }
        let key = Key::new(0).named(stage);
        let mut ordinals = vec![0; self.len()];
        let ids = parents.iter().map(|&parent| {
            ordinals[parent] += 1;
            key.with(self.ids[parent]).with(ordinals[parent] - 1).bits()
        });
        let origins = parents.iter().map(|&parent| self.origins()[parent]).collect();
        let kind = if self.is_packed() { RowKind::Sequence } else { RowKind::Derived };
        let lineage = Lineage { kind, ..self.lineage };
        let derived = Self {
            records,
            ids: ids.collect(),
            origins: Some(origins),
            lineage,
            device_batch: None,
            ..*self
        };
        if parents.is_sorted() {
            return Ok(derived);
        }
        let mut picks: Vec<_> = (0..parents.len()).map(|row| (0, row)).collect();
        picks.sort_by_key(|&(_, row)| parents[row]);
        Self::gather(&[&derived], &picks)
    }

    /// Gives source rows the ids that they have when an epoch draws them again.
    pub(crate) fn repeated(self, repeat: u32) -> Self {
        if repeat == 0 {
            return self;
        }
        let ids = self.ids.iter().map(|&id| repeated_id(id, repeat)).collect();
        Self { origins: Some(self.ids.clone()), ids, ..self }
    }

    /// Returns the source rows that a sampler has drawn. Each draw is a row, and how often that was drawn before.
    pub(crate) fn drawn(&self, draws: &[(usize, u32)]) -> Result<Self> {
        let picked = Self::gather(&[self], &draws.iter().map(|&(row, _)| (0, row)).collect::<Vec<_>>())?;
        let ids = draws.iter().map(|&(row, repeat)| repeated_id(self.ids[row], repeat)).collect();
        Ok(Self { origins: Some(picked.ids.clone()), ids, ..picked })
    }

    /// Makes the rows packed sequences with these ids and source rows.
    pub(in crate::data) fn into_sequences(self, ids: Vec<u64>, origins: Vec<u64>) -> Self {
        let lineage = Lineage { kind: RowKind::Sequence, ..self.lineage };
        Self { ids: ids.into(), origins: Some(origins.into()), lineage, ..self }
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.lineage.kind == RowKind::Sequence
    }

    /// Whether no row was made from another row.
    pub(crate) fn are_source_rows(&self) -> bool {
        self.origins.is_none()
    }

    /// Returns other source rows of the same epoch.
    pub(super) fn with_source_rows(&self, records: RecordBatch, ids: ScalarBuffer<u64>) -> Self {
        Self { records, ids, origins: None, device_batch: None, ..*self }
    }

    /// Returns only what the audit needs of the rows. For sequences, that includes their tokens.
    pub(crate) fn for_audit(&self) -> Self {
        if self.is_packed() {
            return self.clone();
        }
        Self { records: self.records.project(&[]).expect("it names no column"), ..self.clone() }
    }

    /// Returns a row's id, and the source row behind it.
    pub(crate) fn identity(&self, row: usize) -> (u64, u64) {
        (self.ids[row], self.origins()[row])
    }

    pub(crate) fn origins(&self) -> &[u64] {
        self.origins.as_ref().unwrap_or(&self.ids)
    }

    /// Copies the rows that `picks` name, each as a chunk in `chunks` and a row in that chunk.
    pub(crate) fn gather(chunks: &[&Self], picks: &[(usize, usize)]) -> Result<Self> {
        let pick =
            |of: fn(&Self) -> &[u64]| picks.iter().map(|&(chunk, row)| of(chunks[chunk])[row]).collect();
        let records = match chunks[0].records.num_columns() {
            0 => RecordBatch::try_new_with_options(
                chunks[0].records.schema(),
                Vec::new(),
                &RecordBatchOptions::new().with_row_count(Some(picks.len())),
            )?,
            _ => interleave_record_batch(&checked_records(chunks)?, picks)?,
        };
        Ok(Self {
            records,
            ids: pick(Self::ids),
            origins: chunks.iter().any(|chunk| chunk.origins.is_some()).then(|| pick(Self::origins)),
            device_batch: None,
            ..*chunks[0]
        })
    }

    /// Like [`gather`](Self::gather), from very many chunks. Arrow does work for each chunk that it is shown, so it gets
    /// only the first and those that are picked.
    pub(crate) fn gather_among(all: &[Self], picks: &[(u32, u32)]) -> Result<Self> {
        const FEW_CHUNKS: usize = 64;
        let picks = picks.iter().map(|&(chunk, row)| (chunk as usize, row as usize));
        if all.len() <= FEW_CHUNKS {
            return Self::gather(&Vec::from_iter(all), &Vec::from_iter(picks));
        }
        let mut chunks = vec![&all[0]];
        let mut numbers = BTreeMap::from([(0, 0)]);
        let mut renumber = |chunk: usize| {
            *numbers.entry(chunk).or_insert_with(|| {
                chunks.push(&all[chunk]);
                chunks.len() - 1
            })
        };
        let picks: Vec<_> = picks.map(|(chunk, row)| (renumber(chunk), row)).collect();
        Self::gather(&chunks, &picks)
    }

    /// Joins the chunks, one after another. A single chunk is not copied.
    pub(crate) fn concat(chunks: &[&Self]) -> Result<Self> {
        if let [only] = chunks {
            return Ok((*only).clone());
        }
        let chain = |of: fn(&Self) -> &[u64]| chunks.iter().flat_map(|chunk| of(chunk)).copied().collect();
        Ok(Self {
            records: concat_batches(chunks[0].records.schema_ref(), checked_records(chunks)?)?,
            ids: chain(Self::ids),
            origins: chunks.iter().any(|chunk| chunk.origins.is_some()).then(|| chain(Self::origins)),
            device_batch: None,
            ..*chunks[0]
        })
    }

    fn expect_rows(&self, found: usize, what: &str) -> Result<()> {
        if found == self.len() {
            return Ok(());
        }
        Err(Error::user(format!(
            "the {what} has {found} rows for {} samples; only filter and flat_map change the count",
            self.len()
        )))
    }
}

/// Returns the test of whether a source row belongs to a validation split of about `fraction`.
pub(crate) fn is_held_out(key: Key, fraction: f64) -> impl Fn(u64) -> bool {
    let key = key.named("validation");
    move |id| key.with(id).rng().uniform() < fraction
}

/// Returns a source row's id in the draw that follows `repeat` others of the same epoch.
pub(crate) fn repeated_id(id: u64, repeat: u32) -> u64 {
    if repeat == 0 { id } else { Key::new(id).with(repeat.into()).bits() }
}

/// Returns the chunks' records, after checking that no stage gave some of them other columns.
pub(super) fn checked_records<'a>(chunks: &[&'a Samples]) -> Result<Vec<&'a RecordBatch>> {
    let first = chunks[0].records.schema_ref();
    for other in chunks.iter().map(|chunk| chunk.records.schema_ref()) {
        if !Arc::ptr_eq(first, other) && first.fields() != other.fields() {
            return Err(Error::user(format!(
                "some samples have the columns [{first}] and others [{other}]; \
                 a stage must give the same names, types and nullability every time"
            )));
        }
    }
    Ok(chunks.iter().map(|chunk| &chunk.records).collect())
}
