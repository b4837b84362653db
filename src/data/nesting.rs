//! Lists within lists.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt8Array};
use arrow::compute::{cast, sum};
use arrow::datatypes::{ArrowNativeType, DataType, Float64Type};

/// The items of a list or binary array, and each list's length.
pub(super) fn unnest(array: &ArrayRef) -> Option<(ArrayRef, Vec<usize>)> {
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

/// Like [`unnest`], but a binary value is not a list.
pub(super) fn items(array: &ArrayRef) -> Option<(ArrayRef, Vec<usize>)> {
    array.data_type().is_nested().then(|| unnest(array))?
}

/// The list that holds each of some rising places among the items.
pub(super) fn owners(lengths: &[usize], places: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let (mut list, mut end) = (0, lengths.first().copied().unwrap_or(0));
    let owner = |place| {
        while place >= end {
            list += 1;
            end += lengths[list];
        }
        list
    };
    let mut owners: Vec<_> = places.into_iter().map(owner).collect();
    owners.dedup();
    owners
}

/// The rows that are null or have a null in their lists, in order.
pub(super) fn rows_with_nulls(array: &ArrayRef) -> Vec<usize> {
    let mut rows =
        items(array).map_or_else(Vec::new, |(items, lengths)| owners(&lengths, rows_with_nulls(&items)));
    if let Some(nulls) = array.logical_nulls().filter(|nulls| nulls.null_count() > 0) {
        rows.extend((!nulls.inner()).set_indices());
        rows.sort_unstable();
        rows.dedup();
    }
    rows
}

/// How many values each row has, in all its lists.
pub(super) fn widths(array: &ArrayRef) -> Vec<usize> {
    match items(array) {
        None => vec![1; array.len()],
        Some((items, lengths)) if !items.data_type().is_nested() => lengths,
        Some((items, lengths)) => {
            let mut inner = widths(&items).into_iter();
            lengths.into_iter().map(|length| inner.by_ref().take(length).sum()).collect()
        }
    }
}

/// Over all lists and vectors. `None` if the column has no numbers.
pub(crate) fn sum_of_numbers(array: &ArrayRef) -> Option<f64> {
    match array.data_type() {
        DataType::Struct(_) if super::vectors::is_spark(array.data_type()) => {
            sum_of_numbers(array.as_struct().column(3))
        }
        numbers if numbers.is_numeric() => {
            Some(sum(cast(array, &DataType::Float64).ok()?.as_primitive::<Float64Type>()).unwrap_or(0.0))
        }
        _ => sum_of_numbers(&items(array)?.0),
    }
}
