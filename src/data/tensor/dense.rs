//! Tensors of columns whose rows all have one shape.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::*;
use epochflow_io::columns;
use epochflow_io::nesting::unnest;
use tch::{Kind, Tensor};

use crate::data::arrays::{NULL, cast_numbers, checked_size, not_classes, vectors, wrong_width};
use crate::data::samples::{Request, Samples};
use crate::device::{FloatWriter, tensor_from_bytes, upload, vectorised, write_floats};
use crate::{Error, Result};

impl Samples {
    /// Returns one column in its stored type, with a dimension for the rows and one per level of lists.
    ///
    /// Unsigned integers wider than a byte become `Int64`, and binary values rows of bytes.
    /// Spark's vectors and Petastorm's arrays count as lists.
    pub fn tensor(&self, column: &str) -> Result<Tensor> {
        self.fetch(Request::Tensor(column.to_owned()))
    }

    /// Returns one or more columns as `f32`, side by side, with the shape `[rows, width]`.
    ///
    /// `columns` is a name, a pattern such as `pixel*`, or several separated by commas. Each may
    /// hold numbers or lists of numbers.
    pub fn floats(&self, columns: &str, width: i64) -> Result<Tensor> {
        self.fetch(Request::Floats(columns.to_owned(), checked_size("a width", width)?))
    }

    /// Returns a column of class numbers from 0 to `count - 1`, as `Int64` with the shape `[rows]`.
    pub fn classes(&self, column: &str, count: i64) -> Result<Tensor> {
        self.fetch(Request::Classes(column.to_owned(), checked_size("a count of classes", count)?))
    }

    pub(super) fn fetch(&self, request: Request) -> Result<Tensor> {
        match &self.device_batch {
            Some(device_batch) => device_batch.take(self, request),
            None => upload(self.make(&request)?, self.device),
        }
    }

    /// Makes the tensor on the CPU.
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
        let data = cast_numbers(column, &values, &stored)?.to_data();
        let size = kind.elt_size_in_bytes();
        tensor_from_bytes(&data.buffers()[0][data.offset() * size..][..data.len() * size], &shape, kind)
    }

    pub(crate) fn make_floats(&self, columns: &str, width: usize) -> Result<Tensor> {
        let schema = self.records().schema_ref();
        let rows = self.len();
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
                write_rows(name, part, floats, at, width)?;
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
        let values = cast_numbers(column, &flat.values, &DataType::Float64)?;
        let values = values.as_primitive::<Float64Type>().values();
        if let Some((row, problem)) = not_classes(values, count).next() {
            return Err(self.error(row, format!("column {column:?} {problem}")));
        }
        Ok(Tensor::f_from_slice(&values.iter().map(|&value| value as i64).collect::<Vec<_>>())?)
    }

    /// Strips the lists off a column. `expected` is the width of a row, where the caller knows it.
    pub(in crate::data) fn flatten(
        &self,
        name: &str,
        column: &ArrayRef,
        expected: Option<usize>,
    ) -> Result<Flattened> {
        let mut flat = Flattened { values: column.clone(), shape: vec![self.len() as i64] };
        loop {
            let values = &flat.values;
            let per_row = flat.width().max(1);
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

pub(in crate::data) struct Flattened {
    pub(in crate::data) values: ArrayRef,
    pub(in crate::data) shape: Vec<i64>,
}

impl Flattened {
    pub(in crate::data) fn width(&self) -> usize {
        self.shape[1..].iter().product::<i64>() as usize
    }
}

/// Writes each row of `part` as floats, `stride` apart.
fn write_rows(
    name: &str,
    part: &Flattened,
    floats: &mut FloatWriter,
    offset: usize,
    stride: usize,
) -> Result<()> {
    macro_rules! write_rows {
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
        DataType::UInt8 => write_rows!(part.values, UInt8Type),
        DataType::Int32 => write_rows!(part.values, Int32Type),
        DataType::Int64 => write_rows!(part.values, Int64Type),
        DataType::Float64 => write_rows!(part.values, Float64Type),
        _ => {
            let converted = cast_numbers(name, &part.values, &DataType::Float32)?;
            write_rows!(converted, Float32Type)
        }
    }
    Ok(())
}
