//! Arrays of lists, and of lists within lists.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, FixedSizeListArray, ListArray, UInt8Array};
use arrow::compute::nullif;
use arrow::datatypes::{ArrowNativeType, DataType, Field, Float16Type, Float32Type, Float64Type};

use crate::Result;

/// Returns the items of a list or binary array, and each list's length.
pub fn unnest(array: &ArrayRef) -> Option<(ArrayRef, Vec<usize>)> {
    fn between<O: ArrowNativeType>(items: &dyn Array, offsets: &[O]) -> (ArrayRef, Vec<usize>) {
        let lengths: Vec<_> =
            offsets.windows(2).map(|pair| pair[1].as_usize() - pair[0].as_usize()).collect();
        (items.slice(offsets[0].as_usize(), lengths.iter().sum()), lengths)
    }
    let bytes = |buffer: &arrow::buffer::Buffer| UInt8Array::new(buffer.clone().into(), None);
    Some(match array.data_type() {
        DataType::List(_) => between(array.as_list::<i32>().values(), array.as_list::<i32>().offsets()),
        DataType::LargeList(_) => between(array.as_list::<i64>().values(), array.as_list::<i64>().offsets()),
        DataType::Binary => {
            between(&bytes(array.as_binary::<i32>().values()), array.as_binary::<i32>().offsets())
        }
        DataType::FixedSizeList(_, length) => {
            (array.as_fixed_size_list().values().clone(), vec![*length as usize; array.len()])
        }
        DataType::FixedSizeBinary(length) => {
            (Arc::new(bytes(array.as_fixed_size_binary().values())), vec![*length as usize; array.len()])
        }
        _ => return None,
    })
}

/// Works like [`unnest`], but does not take a binary value for a list.
pub fn items(array: &ArrayRef) -> Option<(ArrayRef, Vec<usize>)> {
    array.data_type().is_nested().then(|| unnest(array))?
}

/// Returns the lists that hold the items at some ascending indices.
fn owners(lengths: &[usize], indices: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut list = 0;
    let mut end = lengths.first().copied().unwrap_or(0);
    let owner = |index| {
        while index >= end {
            list += 1;
            end += lengths[list];
        }
        list
    };
    let mut owners: Vec<_> = indices.into_iter().map(owner).collect();
    owners.dedup();
    owners
}

/// Returns the rows that are null or have a null in their lists, in order.
pub fn rows_with_nulls(array: &ArrayRef) -> Vec<usize> {
    let mut rows =
        items(array).map_or_else(Vec::new, |(items, lengths)| owners(&lengths, rows_with_nulls(&items)));
    if let Some(nulls) = array.logical_nulls().filter(|nulls| nulls.null_count() > 0) {
        rows.extend((!nulls.inner()).set_indices());
        rows.sort_unstable();
        rows.dedup();
    }
    rows
}

/// Counts each row's values, in all its lists.
pub fn widths(array: &ArrayRef) -> Vec<usize> {
    match items(array) {
        None => vec![1; array.len()],
        Some((items, lengths)) if !items.data_type().is_nested() => lengths,
        Some((items, lengths)) => {
            let mut inner = widths(&items).into_iter();
            lengths.into_iter().map(|length| inner.by_ref().take(length).sum()).collect()
        }
    }
}

/// Wraps `values` in fixed-size lists, so that each row has this shape.
pub fn nest(mut values: ArrayRef, shape: &[i64]) -> Result<ArrayRef> {
    for &len in shape.iter().rev() {
        let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
        values = Arc::new(FixedSizeListArray::try_new(item, len as i32, values, None)?);
    }
    Ok(values)
}

/// Returns the array with a null for each NaN, in its lists too.
pub fn nan_to_null(array: &ArrayRef) -> Result<ArrayRef> {
    let is_nan = match array.data_type() {
        DataType::Float16 => {
            BooleanArray::from_unary(array.as_primitive::<Float16Type>(), |value| value.is_nan())
        }
        DataType::Float32 => BooleanArray::from_unary(array.as_primitive::<Float32Type>(), f32::is_nan),
        DataType::Float64 => BooleanArray::from_unary(array.as_primitive::<Float64Type>(), f64::is_nan),
        DataType::List(item) if !item.data_type().is_integer() => {
            let (item, offsets, values, nulls) = array.as_list::<i32>().clone().into_parts();
            return Ok(Arc::new(ListArray::try_new(item, offsets, nan_to_null(&values)?, nulls)?));
        }
        DataType::FixedSizeList(item, 1..) if !item.data_type().is_integer() => {
            let (item, len, values, nulls) = array.as_fixed_size_list().clone().into_parts();
            return Ok(Arc::new(FixedSizeListArray::try_new(item, len, nan_to_null(&values)?, nulls)?));
        }
        _ => return Ok(array.clone()),
    };
    Ok(if is_nan.true_count() > 0 { nullif(array, &is_nan)? } else { array.clone() })
}
