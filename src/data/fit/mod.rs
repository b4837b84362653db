//! Statistics and vocabularies of the training data, and the columns that are made with them.

mod counts;
mod fitted;
mod summary;

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, Float32Array, Int64Array, ListArray, RecordBatch,
};
use arrow::datatypes::{DataType, Field, Float64Type, Schema};

pub use self::fitted::{Fitted, Statistics, Vocabulary};
pub(crate) use self::summary::Summary;
use super::schema::cast_strictly;
use super::tensors::convert;
use super::{Samples, columns};
use crate::{Error, Result};

/// Starts the name of a feature's copy of its column.
pub(crate) const FEATURE: &str = "the feature ";

/// The name that users know: the feature's, or else the column's.
fn plain_name(column: &str) -> &str {
    column.strip_prefix(FEATURE).unwrap_or(column)
}

/// What to learn from the training data before the first step, for [`Pipeline::fit`](crate::Pipeline::fit).
///
/// Nulls and NaN do not count, and stay as they are. A column of lists has statistics for each place in them.
///
/// ```
/// use epochflow::data::Fit;
///
/// let fit = Fit::new().standardize("age, hours").rescale("pixel*").index("city");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Fit(Vec<(String, Transform)>);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Transform {
    Measure,
    Standardize,
    Rescale,
    Index { least_count: u64, most_words: usize },
}

impl Fit {
    /// Nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes these columns' [`Statistics`], and leaves them as they are.
    pub fn measure(self, columns: &str) -> Self {
        self.with(columns, Transform::Measure)
    }

    /// Makes them `f32` with a mean of 0 and a deviation of 1. A constant column becomes 0.
    pub fn standardize(self, columns: &str) -> Self {
        self.with(columns, Transform::Standardize)
    }

    /// Makes them `f32` from 0 to 1. Other data may lie outside that.
    pub fn rescale(self, columns: &str) -> Self {
        self.with(columns, Transform::Rescale)
    }

    /// Replaces words or whole numbers, alone or in lists, by their `i64` index in a [`Vocabulary`].
    pub fn index(self, columns: &str) -> Self {
        self.index_common(columns, 1, usize::MAX)
    }

    /// The same, with only the `most_words` most common of those that occur `least_count` times.
    pub fn index_common(self, columns: &str, least_count: u64, most_words: usize) -> Self {
        self.with(columns, Transform::Index { least_count, most_words })
    }

    fn with(mut self, columns: &str, transform: Transform) -> Self {
        self.0.push((columns.to_owned(), transform));
        self
    }

    /// What a [`Fitted`] notes of the fits that it has had.
    fn tasks(&self) -> impl Iterator<Item = String> {
        let kind = |transform: &Transform| {
            if matches!(transform, Transform::Index { .. }) { "words" } else { "numbers" }
        };
        self.0.iter().map(move |(columns, transform)| format!("the {} of {columns}", kind(transform)))
    }

    pub(crate) fn indexes(&self) -> bool {
        self.0.iter().any(|(_, transform)| matches!(transform, Transform::Index { .. }))
    }

    /// Each column that is named, once, with the last transform that names it.
    fn resolve(&self, schema: &Schema, may_lack: bool) -> Result<Vec<(usize, Transform)>> {
        let mut chosen = std::collections::BTreeMap::new();
        for (wanted, transform) in &self.0 {
            chosen.extend(
                columns::select_present(schema, wanted, may_lack)?.into_iter().map(|at| (at, *transform)),
            );
        }
        Ok(chosen.into_iter().collect())
    }

    /// With `may_lack`, columns that are not there are passed over.
    pub(crate) fn apply(&self, samples: &Samples, fitted: &Fitted, may_lack: bool) -> Result<RecordBatch> {
        let (schema, mut arrays, _) = samples.records().clone().into_parts();
        for (at, transform) in self.resolve(&schema, may_lack)? {
            let name = schema.field(at).name();
            arrays[at] = match transform {
                Transform::Measure => continue,
                Transform::Index { .. } => indexed(&arrays[at], name, fitted.vocabulary(name)?)?,
                _ => scaled(samples, at, fitted.statistics(name)?, transform)?,
            };
        }
        let named = schema.fields().iter().zip(arrays).map(|(field, array)| (field.name(), array, true));
        Ok(RecordBatch::try_from_iter_with_nullable(named)?)
    }
}

/// A column's values as `f64`, and how many each row has if it has lists.
fn numbers(samples: &Samples, at: usize) -> Result<(ArrayRef, Option<usize>)> {
    let (name, column) = (samples.records().schema_ref().field(at).name(), samples.records().column(at));
    match column.data_type() {
        DataType::Null => Ok((cast_strictly(column, &DataType::Float64)?, None)),
        plain if !plain.is_nested() && *plain != DataType::Binary => {
            Ok((convert(name, column, &DataType::Float64)?, None))
        }
        _ => {
            let flat = samples.flatten(name, column, None)?;
            Ok((convert(name, &flat.values, &DataType::Float64)?, Some(flat.width().max(1))))
        }
    }
}

fn scaled(samples: &Samples, at: usize, all: &[Statistics], transform: Transform) -> Result<ArrayRef> {
    let (values, width) = numbers(samples, at)?;
    if width.unwrap_or(1) != all.len() {
        let (name, problem) = (
            samples.records().schema_ref().field(at).name(),
            super::tensors::wrong_width(width.unwrap_or(1), all.len()),
        );
        return Err(samples.error(0, format!("column {name:?} {problem}")));
    }
    let scales = all.iter().map(|one| {
        if transform == Transform::Rescale { (one.min, one.max - one.min) } else { (one.mean, one.deviation) }
    });
    let scale = |(value, (zero, unit)): (&f64, (f64, f64))| {
        ((value - zero) / if unit > 0.0 { unit } else { 1.0 }) as f32
    };
    let floats =
        values.as_primitive::<Float64Type>().values().iter().zip(scales.cycle()).map(scale).collect();
    let floats: ArrayRef = Arc::new(Float32Array::new(floats, values.logical_nulls()));
    let item = Arc::new(Field::new_list_field(DataType::Float32, true));
    Ok(match width {
        Some(width) => Arc::new(FixedSizeListArray::try_new(item, width as i32, floats, None)?),
        None => floats,
    })
}

/// As text. The column has no lists.
fn words(column: &ArrayRef, name: &str) -> Result<ArrayRef> {
    let unfit = |cause| {
        Error::data(format!(
            "column {name:?} is {}{cause}; a vocabulary takes words or whole numbers",
            column.data_type()
        ))
    };
    if column.data_type().is_floating() || column.data_type().is_nested() {
        return Err(unfit(String::new()));
    }
    cast_strictly(column, &DataType::Utf8).map_err(|cause| unfit(format!(" ({cause})")))
}

fn indexed(column: &ArrayRef, name: &str, vocabulary: &Vocabulary) -> Result<ArrayRef> {
    let item = |values: &ArrayRef| Arc::new(Field::new_list_field(values.data_type().clone(), true));
    Ok(match (column.as_fixed_size_list_opt(), super::nesting::items(column)) {
        (Some(lists), _) => {
            let values = indexed(lists.values(), name, vocabulary)?;
            Arc::new(FixedSizeListArray::try_new(
                item(&values),
                lists.value_length(),
                values,
                lists.nulls().cloned(),
            )?)
        }
        (None, Some((items, lengths))) => {
            let (values, offsets) =
                (indexed(&items, name, vocabulary)?, arrow::buffer::OffsetBuffer::from_lengths(lengths));
            Arc::new(ListArray::try_new(item(&values), offsets, values, column.nulls().cloned())?)
        }
        (None, None) => {
            let words = words(column, name)?;
            Arc::new(Int64Array::from_iter_values(
                words.as_string::<i32>().iter().map(|word| word.map_or(0, |word| vocabulary.index(word))),
            ))
        }
    })
}
