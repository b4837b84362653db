//! Builds an Arrow array from the cells of one column.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBuilder, Float64Builder, Int64Builder, StringBuilder};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::cells::{Number, boolean, number, plain_integer};
use super::dates::{MICROS_IN_DAY, timestamp};
use super::dialect::Dialect;
use super::inference::Kind;
use super::split::Field;
use crate::Result;
use crate::errors::excerpt;
use crate::formats::common::{NOT_UTF8, is_missing, to_nfc};

/// How one file writes its cells.
pub(super) struct CellFormat {
    pub(super) dialect: Dialect,
    pub(super) decimal: u8,
    /// The user's marks of a missing value.
    pub(super) missing: Vec<String>,
}

pub(super) enum ColumnBuilder {
    /// Integers, which also hold days and microseconds.
    Integer(Kind, Int64Builder),
    Float(Float64Builder),
    Boolean(BooleanBuilder),
    Text {
        values: StringBuilder,
        is_verbatim: bool,
    },
}

impl ColumnBuilder {
    pub(super) fn new(kind: Kind, rows: usize, is_verbatim: bool) -> Self {
        match kind {
            Kind::Float => Self::Float(Float64Builder::with_capacity(rows)),
            Kind::Boolean => Self::Boolean(BooleanBuilder::with_capacity(rows)),
            Kind::Text => Self::Text { values: StringBuilder::with_capacity(rows, 0), is_verbatim },
            _ => Self::Integer(kind, Int64Builder::with_capacity(rows)),
        }
    }

    pub(super) fn push_null(&mut self) {
        match self {
            Self::Integer(_, values) => values.append_null(),
            Self::Float(values) => values.append_null(),
            Self::Boolean(values) => values.append_null(),
            Self::Text { values, .. } => values.append_null(),
        }
    }

    /// Appends a cell. For one that cannot be read, it appends a null and says what is wrong.
    #[inline]
    pub(super) fn push(&mut self, field: &Field, format: &CellFormat) -> Option<String> {
        let cell = field.raw.trim_ascii();
        if format.missing.iter().any(|mark| mark.as_bytes() == cell) {
            self.push_null();
            return None;
        }
        let number = || plain_integer(cell).map(Number::Integer).or_else(|| number(cell, format.decimal));
        let (pushed, expected) = match self {
            Self::Integer(Kind::Date(order), values) => (
                timestamp(cell, *order)
                    .map(|(micros, _)| values.append_value(micros.div_euclid(MICROS_IN_DAY))),
                "a date",
            ),
            Self::Integer(Kind::Time(order), values) => {
                (timestamp(cell, *order).map(|(micros, _)| values.append_value(micros)), "a time")
            }
            Self::Integer(_, values) => {
                (number().and_then(Number::integer).map(|value| values.append_value(value)), "a whole number")
            }
            Self::Float(values) => (
                number().and_then(Number::float).map(|value| values.append_value(value)),
                "a number that a float holds",
            ),
            Self::Boolean(values) => (boolean(cell).map(|value| values.append_value(value)), "true or false"),
            Self::Text { values, is_verbatim } => {
                let bytes = format.dialect.unescape(field);
                let text = str::from_utf8(&bytes).ok();
                let is_null = field.raw.is_empty() || field.raw == b"\\N";
                let spelled = text.map(|text| if *is_verbatim { text.into() } else { to_nfc(text) });
                values.append_option(spelled.filter(|_| !is_null));
                return text.is_none().then(|| NOT_UTF8.to_owned());
            }
        };
        if pushed.is_some() {
            return None;
        }
        self.push_null();
        let expected = if expected.contains("number") && number().is_none() { "a number" } else { expected };
        (!is_missing(cell)).then(|| {
            let Ok(cell) = str::from_utf8(cell).map(excerpt) else { return NOT_UTF8.to_owned() };
            format!(
                "is {cell}, which is not {expected}; mend it, or name it in --missing or the column in --text"
            )
        })
    }

    pub(super) fn finish(self) -> Result<ArrayRef> {
        Ok(match self {
            Self::Integer(Kind::Empty, mut values) => {
                arrow::array::new_null_array(&DataType::Null, values.finish().len())
            }
            Self::Integer(Kind::Date(_), mut values) => {
                cast(&cast(&values.finish(), &DataType::Int32)?, &DataType::Date32)?
            }
            Self::Integer(kind, mut values) => cast(&values.finish(), &kind.data_type())?,
            Self::Float(mut values) => Arc::new(values.finish()),
            Self::Boolean(mut values) => Arc::new(values.finish()),
            Self::Text { mut values, .. } => Arc::new(values.finish()),
        })
    }
}
