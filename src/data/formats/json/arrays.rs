//! JSON values to an Arrow array.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, ListArray, NullArray, StringArray, StructArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::DataType;
use serde_json::Value;

use crate::Result;
use crate::data::formats::csv::is_missing;
use crate::data::formats::text::composed;

/// `values` each come with their row. `misfit` hears of those that are not of the type.
pub(super) fn build(
    data_type: &DataType,
    values: &[(usize, &Value)],
    misfit: &mut dyn FnMut(usize, &Value, &str),
) -> Result<ArrayRef> {
    fn each<'a, T, A: FromIterator<Option<T>>>(
        values: &[(usize, &'a Value)],
        expected: &str,
        misfit: &mut dyn FnMut(usize, &Value, &str),
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> A {
        let checked = |&(row, value): &(usize, &'a Value)| {
            let converted = convert(value);
            if converted.is_none()
                && !value.is_null()
                && !value.as_str().is_some_and(|text| is_missing(text.as_bytes()))
            {
                misfit(row, value, expected);
            }
            converted
        };
        values.iter().map(checked).collect()
    }

    let whole = |value: &Value| value.as_i64().or_else(|| value.as_str()?.parse().ok());
    Ok(match data_type {
        DataType::Boolean => {
            Arc::new(each::<_, BooleanArray>(values, "true or false", misfit, Value::as_bool))
        }
        DataType::Int64 => Arc::new(each::<_, Int64Array>(values, "a whole number", misfit, whole)),
        DataType::Float64 => {
            Arc::new(each::<_, Float64Array>(values, "a number that a float holds", misfit, |value| {
                let real =
                    value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|real| !real.is_nan())?;
                let exact = value.as_i64().map(i128::from).or(value.as_u64().map(i128::from));
                exact.is_none_or(|whole| real as i128 == whole).then_some(real)
            }))
        }
        DataType::Utf8 => Arc::new(each::<_, StringArray>(values, "text", misfit, |value| match value {
            Value::String(text) => Some(composed(text)),
            Value::Number(_) | Value::Bool(_) => Some(value.to_string().into()),
            _ => None,
        })),
        DataType::List(item) => {
            let lists: Vec<_> = each(values, "a list", misfit, Value::as_array);
            let items = lists
                .iter()
                .zip(values)
                .flat_map(|(list, (row, _))| list.iter().copied().flatten().map(|item| (*row, item)));
            let items = build(item.data_type(), &items.collect::<Vec<_>>(), misfit)?;
            let offsets = OffsetBuffer::from_lengths(lists.iter().map(|list| list.map_or(0, Vec::len)));
            Arc::new(ListArray::try_new(
                item.clone(),
                offsets,
                items,
                Some(lists.iter().map(Option::is_some).collect()),
            )?)
        }
        DataType::Struct(fields) => {
            let objects: Vec<_> = each(values, "an object", misfit, Value::as_object);
            let arrays = fields.iter().map(|field| {
                let inner: Vec<_> = values.iter().map(|&(row, value)| (row, &value[field.name()])).collect();
                build(field.data_type(), &inner, misfit)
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
