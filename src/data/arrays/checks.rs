//! What a model expects of a column: numbers, no nulls, a width, or classes.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use epochflow_io::errors::excerpt;

use crate::{Error, Result};

/// Refuses a negative size. Sizes are `i64` in the public API, as tch's are.
pub(in crate::data) fn checked_size(what: &str, given: i64) -> Result<usize> {
    usize::try_from(given).map_err(|_| Error::settings(format!("{what} is {given}; choose 0 or more")))
}

pub(in crate::data) fn wrong_width(found: usize, width: usize) -> String {
    let advice = match found.checked_div(width) {
        Some(rows @ 2..) if found == rows * width => {
            format!(", or give --prebatch-size if a TFRecord holds {rows} rows")
        }
        _ => String::new(),
    };
    format!("has a width of {found}, but the model needs {width}; check the column or the row{advice}")
}

/// The message about a null that no rule has replaced.
pub(in crate::data) const NULL: &str =
    "holds a null; give a rule with --nulls if it is a file's, fill it in with a map, or filter the row out";

/// Returns the rows that hold no class number from 0 to `count - 1`, given one value a row.
pub(in crate::data) fn not_classes(values: &[f64], count: usize) -> impl Iterator<Item = (usize, String)> {
    let wrong = values
        .iter()
        .enumerate()
        .filter(move |(_, value)| value.fract() != 0.0 || !(0.0..count as f64).contains(value));
    wrong.map(move |(row, value)| {
        (row, format!("is {value}; a class is a whole number from 0 to {}", count.saturating_sub(1)))
    })
}

pub(in crate::data) fn cast_numbers(name: &str, values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let from = values.data_type();
    if !from.is_numeric() && *from != DataType::Boolean {
        let words = values.as_string_opt::<i32>().into_iter().flatten().flatten();
        let example = words.clone().find(|word| word.parse::<f64>().is_err()).or(words.clone().next());
        let example = example.map(|word| format!(" such as {}", excerpt(word))).unwrap_or_default();
        return Err(Error::data(format!(
            "column {name:?} holds {from}{example}, not numbers; choose another, index it with Pipeline::fit, or convert it in a map"
        )));
    }
    cast_with_options(values, to, &CastOptions { safe: false, ..CastOptions::default() })
        .map_err(|cause| Error::data(format!("column {name:?} does not fit a tensor: {cause}")))
}
