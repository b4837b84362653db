//! Standardizes, rescales and indexes columns with what has been fitted.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, Float32Array, Int64Array, ListArray, RecordBatch,
};
use arrow::datatypes::{DataType, Field, Float64Type};
use epochflow_io::nesting::items;
use epochflow_io::schema::cast_strictly;

use super::fitted::{Fitted, Statistics, Vocabulary};
use super::spec::{Fit, Transform};
use crate::data::arrays::{cast_numbers, wrong_width};
use crate::data::samples::Samples;
use crate::{Error, Result};

impl Fit {
    /// Transforms the columns of `samples`. With `may_lack`, columns that are not there are passed over.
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

/// Returns a column's values as `f64`, and how many each row has if it has lists.
pub(super) fn numbers(samples: &Samples, at: usize) -> Result<(ArrayRef, Option<usize>)> {
    let name = samples.records().schema_ref().field(at).name();
    let column = samples.records().column(at);
    match column.data_type() {
        DataType::Null => Ok((cast_strictly(column, &DataType::Float64)?, None)),
        plain if !plain.is_nested() && *plain != DataType::Binary => {
            Ok((cast_numbers(name, column, &DataType::Float64)?, None))
        }
        _ => {
            let flat = samples.flatten(name, column, None)?;
            Ok((cast_numbers(name, &flat.values, &DataType::Float64)?, Some(flat.width().max(1))))
        }
    }
}

fn scaled(samples: &Samples, at: usize, all: &[Statistics], transform: Transform) -> Result<ArrayRef> {
    let (values, width) = numbers(samples, at)?;
    if width.unwrap_or(1) != all.len() {
        let name = samples.records().schema_ref().field(at).name();
        let problem = wrong_width(width.unwrap_or(1), all.len());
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

/// Returns a column that has no lists as text.
pub(super) fn words(column: &ArrayRef, name: &str) -> Result<ArrayRef> {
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
    Ok(match (column.as_fixed_size_list_opt(), items(column)) {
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
            let values = indexed(&items, name, vocabulary)?;
            let offsets = arrow::buffer::OffsetBuffer::from_lengths(lengths);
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
