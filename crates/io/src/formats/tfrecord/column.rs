//! One feature's type, and its values as an Arrow array.

use std::iter::repeat_n;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryBuilder, Float32Array, Int64Array, ListArray, NullArray, UInt32Array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::take;
use arrow::datatypes::{DataType, Field};

use super::example::{Feature, Kind, floats, integers};
use crate::Result;

const KINDS: [Kind; 3] = [Kind::Bytes, Kind::Floats, Kind::Integers];

/// How one feature appears in the records.
#[derive(Clone, Copy, Default)]
pub(super) struct FeatureCounts {
    /// The number of records in which it has each of [`KINDS`].
    records: [u64; 3],
    widest: usize,
}

impl FeatureCounts {
    pub(super) fn add(&mut self, kind: Option<Kind>, width: usize) {
        self.merge(Self {
            records: KINDS.map(|one| u64::from(Some(one) == kind && width > 0)),
            widest: width,
        });
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.records = [0, 1, 2].map(|at| self.records[at] + other.records[at]);
        self.widest = self.widest.max(other.widest);
    }

    fn kind(&self) -> Option<Kind> {
        (0..3).filter(|&at| self.records[at] > 0).max_by_key(|&at| self.records[at]).map(|at| KINDS[at])
    }

    pub(super) fn data_type(&self) -> DataType {
        let item = match self.kind() {
            Some(Kind::Bytes) => DataType::Binary,
            Some(Kind::Floats) => DataType::Float32,
            Some(Kind::Integers) => DataType::Int64,
            None => DataType::Null,
        };
        if self.widest > 1 { DataType::new_list(item, true) } else { item }
    }
}

pub(super) struct ColumnBuilder {
    counts: FeatureCounts,
    /// Of these three buffers, only the one of the column's kind is used.
    bytes: BinaryBuilder,
    floats: Vec<f32>,
    integers: Vec<i64>,
    /// Each row's number of values, or `None` if it lacks the feature.
    lengths: Vec<Option<usize>>,
}

impl ColumnBuilder {
    pub(super) fn new(counts: FeatureCounts) -> Self {
        Self {
            counts,
            bytes: BinaryBuilder::with_capacity(0, 0),
            floats: Vec::new(),
            integers: Vec::new(),
            lengths: Vec::new(),
        }
    }

    /// Appends a record's rows. If the feature has another kind of values, it appends nulls and returns
    /// false.
    pub(super) fn push(&mut self, feature: Option<&Feature>, rows: usize) -> bool {
        let counted = feature
            .filter(|feature| feature.kind.is_some())
            .map(|feature| (feature, feature.count().unwrap_or(0)));
        let fits = counted.is_none_or(|(feature, count)| count == 0 || feature.kind == self.counts.kind());
        self.lengths.extend(repeat_n(counted.filter(|_| fits).map(|(_, count)| count / rows), rows));
        if fits && let Some((feature, _)) = counted {
            // Counting has found any error already.
            let _ = feature.for_each_packed(|packed| {
                match feature.kind {
                    Some(Kind::Floats) => self.floats.extend(floats(packed)),
                    Some(Kind::Integers) => self.integers.extend(integers(packed)),
                    _ => self.bytes.append_value(packed),
                }
                Ok(())
            });
        }
        fits
    }

    pub(super) fn finish(mut self) -> Result<ArrayRef> {
        let values: ArrayRef = match self.counts.kind() {
            Some(Kind::Bytes) => Arc::new(self.bytes.finish()),
            Some(Kind::Floats) => Arc::new(Float32Array::from(self.floats)),
            Some(Kind::Integers) => Arc::new(Int64Array::from(self.integers)),
            None => return Ok(Arc::new(NullArray::new(self.lengths.len()))),
        };
        if self.counts.widest > 1 {
            let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
            let offsets = OffsetBuffer::from_lengths(self.lengths.iter().map(|length| length.unwrap_or(0)));
            return Ok(Arc::new(ListArray::try_new(
                item,
                offsets,
                values,
                Some(self.lengths.iter().map(Option::is_some).collect()),
            )?));
        } else if values.len() == self.lengths.len() {
            return Ok(values);
        }
        let mut next = 0..;
        let indices: UInt32Array = self
            .lengths
            .iter()
            .map(|length| length.filter(|&length| length == 1).and_then(|_| next.next()))
            .collect();
        Ok(take(&values, &indices, None)?)
    }
}
