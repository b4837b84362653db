//! Tensors in other forms than lists: Spark's ML vectors, and Petastorm's npy values.
//!
//! They stay as they are stored until a tensor is asked for, so a sparse vector crosses the shuffle small.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, Float64Array, StructArray};
use arrow::compute::{cast, sum};
use arrow::datatypes::{DataType, Field, Float64Type, Int8Type, Int32Type};
use epochflow_io::formats::NpyCells;
use epochflow_io::limits::DECODED_BYTES;
use epochflow_io::nesting::items;

use super::checks::wrong_width;

/// A row, and what is wrong with it.
pub(in crate::data) type RowError = (usize, String);

fn is_spark(data_type: &DataType) -> bool {
    let DataType::Struct(fields) = data_type else { return false };
    let list_of = |at: usize, item: DataType| match fields[at].data_type() {
        DataType::List(inner) => *inner.data_type() == item,
        _ => false,
    };
    fields.iter().map(|field| field.name()).eq(["type", "size", "indices", "values"])
        && (fields[0].data_type(), fields[1].data_type()) == (&DataType::Int8, &DataType::Int32)
        && list_of(2, DataType::Int32)
        && list_of(3, DataType::Float64)
}

struct Vector<'a> {
    size: usize,
    /// The indices of the values, or `None` if the vector is dense.
    indices: Option<&'a [i32]>,
    values: &'a [f64],
}

fn vector(vectors: &StructArray, row: usize) -> Result<Vector<'_>, String> {
    let [indices, values] = [2, 3].map(|at| vectors.column(at).as_list::<i32>());
    let [in_indices, in_values] =
        [indices, values].map(|list| list.offsets()[row] as usize..list.offsets()[row + 1] as usize);
    let values = &values.values().as_primitive::<Float64Type>().values()[in_values];
    if vectors.column(0).as_primitive::<Int8Type>().value(row) == 1 {
        return Ok(Vector { size: values.len(), indices: None, values });
    }
    let size = vectors.column(1).as_primitive::<Int32Type>().value(row);
    let indices = &indices.values().as_primitive::<Int32Type>().values()[in_indices];
    if size < 0 || indices.len() != values.len() || indices.iter().any(|index| !(0..size).contains(index)) {
        return Err(format!(
            "holds a sparse vector whose indices do not fit its size of {size}; write it again"
        ));
    }
    Ok(Vector { size: size as usize, indices: Some(indices), values })
}

pub(in crate::data) fn is_npy(array: &ArrayRef) -> bool {
    array
        .as_binary_opt::<i32>()
        .and_then(|values| values.iter().flatten().next())
        .is_some_and(NpyCells::recognises)
}

/// Returns each row's number of values, or `None` if the column is of neither form.
pub(in crate::data) fn widths(array: &ArrayRef) -> Option<Vec<Result<usize, String>>> {
    if is_spark(array.data_type()) {
        return Some(
            (0..array.len()).map(|row| vector(array.as_struct(), row).map(|vector| vector.size)).collect(),
        );
    }
    let mut cells = is_npy(array).then(NpyCells::default)?;
    let values = array.as_binary::<i32>().iter().map(Option::unwrap_or_default);
    Some(values.map(|value| cells.width(value).map_err(|error| error.to_string())).collect())
}

/// Returns the column as lists, if it is of either form. It must have no nulls.
pub(in crate::data) fn expand(
    array: &ArrayRef,
    expected: Option<usize>,
) -> Result<Option<ArrayRef>, RowError> {
    if is_npy(array) {
        let mut cells = NpyCells::default();
        for (row, value) in array.as_binary::<i32>().iter().enumerate() {
            cells.push(value.unwrap_or_default()).map_err(|error| (row, error.to_string()))?;
        }
        return cells.finish().map(Some).map_err(|error| (0, error.to_string()));
    } else if !is_spark(array.data_type()) {
        return Ok(None);
    }
    let vectors =
        (0..array.len()).map(|row| vector(array.as_struct(), row).map_err(|problem| (row, problem)));
    let vectors = vectors.collect::<Result<Vec<_>, _>>()?;
    let width = expected.or(vectors.first().map(|first| first.size)).unwrap_or(1);
    if let Some(row) = vectors.iter().position(|vector| vector.size != width) {
        return Err((row, wrong_width(vectors[row].size, width)));
    } else if width == 0 || 8 * width as u64 * array.len() as u64 > 8 * DECODED_BYTES {
        return Err((
            0,
            format!(
                "holds vectors of {width} values, which cannot be made dense; read their indices and values instead"
            ),
        ));
    }
    let mut dense = vec![0.0; width * array.len()];
    for (Vector { indices, values, .. }, row) in vectors.into_iter().zip(dense.chunks_mut(width)) {
        match indices {
            Some(indices) => {
                indices.iter().zip(values).for_each(|(&index, &value)| row[index as usize] = value)
            }
            None => row.copy_from_slice(values),
        }
    }
    let item = Arc::new(Field::new_list_field(DataType::Float64, true));
    Ok(Some(Arc::new(FixedSizeListArray::new(item, width as i32, Arc::new(Float64Array::from(dense)), None))))
}

/// Adds up a column, over all lists and vectors. Returns `None` if it has no numbers.
pub(crate) fn sum_of_numbers(array: &ArrayRef) -> Option<f64> {
    match array.data_type() {
        vectors if is_spark(vectors) => sum_of_numbers(array.as_struct().column(3)),
        numbers if numbers.is_numeric() => {
            // In pieces, the converted copy stays small.
            const PIECE: usize = 1 << 20;
            let mut pieces =
                (0..array.len()).step_by(PIECE).map(|at| array.slice(at, PIECE.min(array.len() - at)));
            pieces.try_fold(0.0, |total, piece| {
                Some(
                    total
                        + sum(cast(&piece, &DataType::Float64).ok()?.as_primitive::<Float64Type>())
                            .unwrap_or(0.0),
                )
            })
        }
        _ => sum_of_numbers(&items(array)?.0),
    }
}
