//! Builds an Arrow array from JSON values.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, ListArray, NullArray, StringArray, StructArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::DataType;
use serde_json::Value;

use crate::Result;
use crate::formats::common::{is_missing, to_nfc};

/// Converts each value, and reports to `mismatch` those that are neither `expected` nor missing.
fn convert_each<'a, T, A: FromIterator<Option<T>>>(
    values: &[(usize, &'a Value)],
    expected: &str,
    mismatch: &mut dyn FnMut(usize, &Value, &str),
    convert: impl Fn(&'a Value) -> Option<T>,
) -> A {
    let checked = |&(row, value): &(usize, &'a Value)| {
        let converted = convert(value);
        if converted.is_none()
            && !value.is_null()
            && !value.as_str().is_some_and(|text| is_missing(text.as_bytes()))
        {
            mismatch(row, value, expected);
        }
        converted
    };
    values.iter().map(checked).collect()
}

fn integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

/// Returns `None` for an integer that would be rounded, and for NaN.
fn float(value: &Value) -> Option<f64> {
    let float = value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|float| !float.is_nan())?;
    let exact = value.as_i64().map(i128::from).or(value.as_u64().map(i128::from));
    exact.is_none_or(|integer| float as i128 == integer).then_some(float)
}

fn text(value: &Value) -> Option<Cow<'_, str>> {
    match value {
        Value::String(text) => Some(to_nfc(text)),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string().into()),
        _ => None,
    }
}

/// Builds an array of `values`, which each come with their row. Those of another type go to `mismatch`.
pub(super) fn build(
    data_type: &DataType,
    values: &[(usize, &Value)],
    mismatch: &mut dyn FnMut(usize, &Value, &str),
) -> Result<ArrayRef> {
    Ok(match data_type {
        DataType::Boolean => {
            Arc::new(convert_each::<_, BooleanArray>(values, "true or false", mismatch, Value::as_bool))
        }
        DataType::Int64 => {
            Arc::new(convert_each::<_, Int64Array>(values, "a whole number", mismatch, integer))
        }
        DataType::Float64 => {
            Arc::new(convert_each::<_, Float64Array>(values, "a number that a float holds", mismatch, float))
        }
        DataType::Utf8 => Arc::new(convert_each::<_, StringArray>(values, "text", mismatch, text)),
        DataType::List(item) => {
            let lists: Vec<_> = convert_each(values, "a list", mismatch, Value::as_array);
            let items = lists
                .iter()
                .zip(values)
                .flat_map(|(list, (row, _))| list.iter().copied().flatten().map(|item| (*row, item)));
            let items = build(item.data_type(), &items.collect::<Vec<_>>(), mismatch)?;
            let offsets = OffsetBuffer::from_lengths(lists.iter().map(|list| list.map_or(0, Vec::len)));
            Arc::new(ListArray::try_new(
                item.clone(),
                offsets,
                items,
                Some(lists.iter().map(Option::is_some).collect()),
            )?)
        }
        DataType::Struct(fields) => {
            let objects: Vec<_> = convert_each(values, "an object", mismatch, Value::as_object);
            let arrays = fields.iter().map(|field| {
                let inner: Vec<_> = values.iter().map(|&(row, value)| (row, &value[field.name()])).collect();
                build(field.data_type(), &inner, mismatch)
            });
            Arc::new(StructArray::try_new(
                fields.clone(),
                arrays.collect::<Result<_>>()?,
                Some(objects.iter().map(Option::is_some).collect()),
            )?)
        }
        _ => Arc::new(NullArray::new(values.len())),
    })
}
