//! Finds the input that could explain a loss that is not finite.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use epochflow_io::nesting::unnest;
use serde::{Deserialize, Serialize};

use crate::data::samples::Samples;
use crate::device::all_finite;

impl Samples {
    /// Finds a value that could explain a loss that is not finite: an infinite one, or else a NaN.
    pub(crate) fn suspect(&self) -> Option<NonFiniteInput> {
        let columns = self.records().schema_ref().fields().iter().zip(self.records().columns());
        let suspects = columns.filter_map(|(field, column)| {
            let (row, value) = not_finite(column)?;
            Some(NonFiniteInput { row: self.identity(row).1, column: field.name().clone(), value })
        });
        suspects.min_by_key(|suspect| suspect.value.is_nan())
    }
}

/// An input that is infinite or NaN.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NonFiniteInput {
    /// The row's number in the manifest.
    pub(crate) row: u64,
    pub(crate) column: String,
    pub(crate) value: f64,
}

/// Returns the row and the value of the first infinity, or else of the first NaN.
fn not_finite(array: &ArrayRef) -> Option<(usize, f64)> {
    fn worst(values: impl Iterator<Item = Option<f64>>) -> Option<(usize, f64)> {
        let bad = values
            .enumerate()
            .filter_map(|(at, value)| Some((at, value.filter(|value| !value.is_finite())?)));
        bad.min_by_key(|(_, value)| value.is_nan())
    }
    match array.data_type() {
        DataType::Float32 if all_finite(array.as_primitive::<Float32Type>().values()) => None,
        DataType::Float32 => {
            worst(array.as_primitive::<Float32Type>().iter().map(|value| value.map(f64::from)))
        }
        DataType::Float64 => worst(array.as_primitive::<Float64Type>().iter()),
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _)
            if !item.data_type().is_integer() =>
        {
            let (items, lengths) = unnest(array)?;
            let (at, value) = not_finite(&items)?;
            let mut end = 0;
            let row = lengths.iter().position(|length| {
                end += length;
                at < end
            });
            Some((row?, value))
        }
        _ => None,
    }
}
