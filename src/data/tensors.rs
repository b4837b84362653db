//! Columns to tensors. A null or a row of another width is an error, never a silent zero.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::*;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::delivery::Request;
use super::formats::excerpt;
use super::nesting::unnest;
use super::{Samples, columns, vectors};
use crate::device::{FloatWriter, all_finite, tensor_from_bytes, upload, vectorised, write_floats};
use crate::{Error, Result};

impl Samples {
    /// One column in its stored type, with a dimension for the rows and one per level of lists.
    ///
    /// Unsigned integers wider than a byte become `Int64`, and binary values rows of bytes.
    /// Spark's vectors and Petastorm's arrays count as lists.
    pub fn tensor(&self, column: &str) -> Result<Tensor> {
        self.fetch(Request::Tensor(column.to_owned()))
    }

    /// One or more columns as `f32`, side by side, with the shape `[rows, width]`.
    ///
    /// `columns` is a name, a pattern such as `pixel*`, or several separated by commas. Each may
    /// hold numbers or lists of numbers.
    pub fn floats(&self, columns: &str, width: i64) -> Result<Tensor> {
        self.fetch(Request::Floats(columns.to_owned(), size("a width", width)?))
    }

    /// A column of class numbers from 0 to `count - 1`, as `Int64` with the shape `[rows]`.
    pub fn classes(&self, column: &str, count: i64) -> Result<Tensor> {
        self.fetch(Request::Classes(column.to_owned(), size("a count of classes", count)?))
    }

    pub(super) fn fetch(&self, request: Request) -> Result<Tensor> {
        match &self.delivery {
            Some(delivery) => delivery.deliver(self, request),
            None => upload(self.make(&request)?, self.device),
        }
    }

    /// On the host.
    pub(super) fn make(&self, request: &Request) -> Result<Tensor> {
        match request {
            Request::Tensor(column) => self.make_tensor(column),
            Request::Floats(columns, width) => self.make_floats(columns, *width),
            Request::Classes(column, count) => self.make_classes(column, *count),
            Request::Padded(column) => self.make_padded(column),
            Request::Mask(column) => self.make_mask(column),
        }
    }

    pub(super) fn make_tensor(&self, column: &str) -> Result<Tensor> {
        let Flattened { values, shape } = self.flatten(column, self.column(column)?, None)?;
        let (kind, stored) = match values.data_type() {
            DataType::Boolean => (Kind::Bool, DataType::UInt8),
            DataType::UInt8 => (Kind::Uint8, DataType::UInt8),
            DataType::Int8 => (Kind::Int8, DataType::Int8),
            DataType::Int16 => (Kind::Int16, DataType::Int16),
            DataType::Int32 => (Kind::Int, DataType::Int32),
            DataType::Float16 => (Kind::Half, DataType::Float16),
            DataType::Float32 => (Kind::Float, DataType::Float32),
            other if other.is_integer() => (Kind::Int64, DataType::Int64),
            _ => (Kind::Double, DataType::Float64),
        };
        let data = convert(column, &values, &stored)?.to_data();
        let size = kind.elt_size_in_bytes();
        tensor_from_bytes(&data.buffers()[0][data.offset() * size..][..data.len() * size], &shape, kind)
    }

    pub(crate) fn make_floats(&self, columns: &str, width: usize) -> Result<Tensor> {
        let (schema, rows) = (self.records().schema_ref(), self.len());
        let chosen = columns::select(schema, columns)?;
        let expected = (chosen.len() == 1).then_some(width);
        let parts = chosen.iter().map(|&at| {
            let name = schema.field(at).name();
            Ok((name, self.flatten(name, self.records().column(at), expected)?))
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let found: usize = parts.iter().map(|(_, part)| part.width()).sum();
        if found != width && rows > 0 {
            return Err(Error::data(format!("{columns:?} {}", wrong_width(found, width))));
        }
        write_floats(&[rows as i64, width as i64], |floats| {
            let mut at = 0;
            for (name, part) in parts.iter().filter(|(_, part)| !part.values.is_empty()) {
                spread(name, part, floats, at, width)?;
                at += part.width();
            }
            Ok(())
        })
    }

    fn make_classes(&self, column: &str, count: usize) -> Result<Tensor> {
        let flat = self.flatten(column, self.column(column)?, Some(1))?;
        if flat.width() != 1 && !self.is_empty() {
            return Err(Error::data(format!("{column:?} {}", wrong_width(flat.width(), 1))));
        }
        let values = convert(column, &flat.values, &DataType::Float64)?;
        let values = values.as_primitive::<Float64Type>().values();
        if let Some((row, problem)) = not_classes(values, count).next() {
            return Err(self.error(row, format!("column {column:?} {problem}")));
        }
        Ok(Tensor::f_from_slice(&values.iter().map(|&value| value as i64).collect::<Vec<_>>())?)
    }

    /// A value that could explain a loss that is not finite: an infinite one, or else a NaN.
    pub(crate) fn suspect(&self) -> Option<Suspect> {
        let columns = self.records().schema_ref().fields().iter().zip(self.records().columns());
        let suspects = columns.filter_map(|(field, column)| {
            let (row, value) = not_finite(column)?;
            Some(Suspect { row: self.identity(row).1, column: field.name().clone(), value })
        });
        suspects.min_by_key(|suspect| suspect.value.is_nan())
    }

    /// Strips the lists off a column. `expected` is the width of a row, where the caller knows it.
    pub(super) fn flatten(
        &self,
        name: &str,
        column: &ArrayRef,
        expected: Option<usize>,
    ) -> Result<Flattened> {
        let mut flat = Flattened { values: column.clone(), shape: vec![self.len() as i64] };
        loop {
            let (values, per_row) = (&flat.values, flat.width().max(1));
            let nulls = values.logical_nulls().filter(|nulls| nulls.null_count() > 0);
            if let Some(at) = nulls.and_then(|nulls| nulls.iter().position(|valid| !valid)) {
                let problem = format!("column {name:?} {NULL}");
                return Err(self.error(at / per_row, problem));
            }
            let expanded = vectors::expand(values, expected.filter(|_| flat.shape.len() == 1));
            let expanded = expanded
                .map_err(|(at, problem)| self.error(at / per_row, format!("column {name:?} {problem}")))?;
            let Some((items, lengths)) = unnest(expanded.as_ref().unwrap_or(values)) else { return Ok(flat) };
            // With nested lists only the product is known, so each level follows its first list.
            let known = expected.filter(|_| flat.shape.len() == 1 && !items.data_type().is_nested());
            let length = known.or(lengths.first().copied()).unwrap_or(match values.data_type() {
                DataType::FixedSizeList(_, length) | DataType::FixedSizeBinary(length) => *length as usize,
                _ => 0,
            });
            if let Some(at) = lengths.iter().position(|&other| other != length) {
                let problem = match known {
                    Some(_) => format!("column {name:?} {}", wrong_width(lengths[at], length)),
                    None => format!(
                        "column {name:?} has a list of {} beside a list of {length}; only the outermost lists may differ, and those need Samples::padded",
                        lengths[at]
                    ),
                };
                return Err(self.error(at / per_row, problem));
            }
            flat.values = items;
            flat.shape.push(length as i64);
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Suspect {
    /// In the manifest.
    pub(crate) row: u64,
    pub(crate) column: String,
    pub(crate) value: f64,
}

/// The first infinite value and its row, or else the first NaN.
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

pub(super) struct Flattened {
    pub(super) values: ArrayRef,
    shape: Vec<i64>,
}

impl Flattened {
    pub(super) fn width(&self) -> usize {
        self.shape[1..].iter().product::<i64>() as usize
    }
}

/// Sizes are `i64` in public, as tch's are.
pub(super) fn size(what: &str, given: i64) -> Result<usize> {
    usize::try_from(given).map_err(|_| Error::settings(format!("{what} is {given}; choose 0 or more")))
}

pub(super) fn wrong_width(found: usize, width: usize) -> String {
    let advice = match found.checked_div(width) {
        Some(rows @ 2..) if found == rows * width => {
            format!(", or give --prebatch-size if a TFRecord holds {rows} rows")
        }
        _ => String::new(),
    };
    format!("has a width of {found}, but the model needs {width}; check the column or the row{advice}")
}

pub(super) const NULL: &str = "holds a null; give a rule with --nulls, or filter the row out";

/// The rows that hold no class number from 0 to `count - 1`, given one value a row.
pub(super) fn not_classes(values: &[f64], count: usize) -> impl Iterator<Item = (usize, String)> {
    let wrong = values
        .iter()
        .enumerate()
        .filter(move |(_, value)| value.fract() != 0.0 || !(0.0..count as f64).contains(value));
    wrong.map(move |(row, value)| {
        (row, format!("is {value}; a class is a whole number from 0 to {}", count.saturating_sub(1)))
    })
}

pub(super) fn convert(name: &str, values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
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

/// Writes each row of `part` as floats, `stride` apart.
fn spread(
    name: &str,
    part: &Flattened,
    floats: &mut FloatWriter,
    offset: usize,
    stride: usize,
) -> Result<()> {
    macro_rules! spread {
        ($values:expr, $arrow:ty) => {{
            let values = $values.as_primitive::<$arrow>().values();
            vectorised(
                #[inline(always)]
                || {
                    if part.width() == stride {
                        return floats.extend(values.iter().map(|&value| value as f32));
                    }
                    let floats = &mut floats.zero_rest()[offset..];
                    if part.width() == 1 {
                        return floats
                            .iter_mut()
                            .step_by(stride)
                            .zip(values)
                            .for_each(|(out, &value)| *out = value as f32);
                    }
                    for (row, out) in values.chunks(part.width()).zip(floats.chunks_mut(stride)) {
                        out.iter_mut().zip(row).for_each(|(out, &value)| *out = value as f32);
                    }
                },
            )
        }};
    }
    match part.values.data_type() {
        DataType::UInt8 => spread!(part.values, UInt8Type),
        DataType::Int32 => spread!(part.values, Int32Type),
        DataType::Int64 => spread!(part.values, Int64Type),
        DataType::Float64 => spread!(part.values, Float64Type),
        _ => {
            let converted = convert(name, &part.values, &DataType::Float32)?;
            spread!(converted, Float32Type)
        }
    }
    Ok(())
}
