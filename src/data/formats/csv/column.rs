//! Cells to an Arrow array.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBuilder, Float64Builder, Int64Builder, StringBuilder};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::CsvFile;
use super::cells::{MICROS_IN_DAY, Number, boolean, is_missing, moment, number, plain_whole};
use super::kinds::Kind;
use super::split::Field;
use crate::Result;
use crate::data::formats::excerpt;
use crate::data::formats::text::{NOT_UTF8, composed};

pub(super) enum Column {
    /// Also days and microseconds.
    Whole(Kind, Int64Builder),
    Real(Float64Builder),
    Boolean(BooleanBuilder),
    Text(StringBuilder),
}

impl Column {
    pub(super) fn new(kind: Kind, rows: usize) -> Self {
        match kind {
            Kind::Real => Self::Real(Float64Builder::with_capacity(rows)),
            Kind::Boolean => Self::Boolean(BooleanBuilder::with_capacity(rows)),
            Kind::Text => Self::Text(StringBuilder::with_capacity(rows, 0)),
            _ => Self::Whole(kind, Int64Builder::with_capacity(rows)),
        }
    }

    pub(super) fn push_null(&mut self) {
        match self {
            Self::Whole(_, values) => values.append_null(),
            Self::Real(values) => values.append_null(),
            Self::Boolean(values) => values.append_null(),
            Self::Text(values) => values.append_null(),
        }
    }

    /// Takes a null for a cell that it cannot read, and says what is wrong with that.
    #[inline]
    pub(super) fn push(&mut self, field: &Field, file: &CsvFile) -> Option<String> {
        let cell = field.raw.trim_ascii();
        if file.missing.iter().any(|mark| mark.as_bytes() == cell) {
            self.push_null();
            return None;
        }
        let number = || plain_whole(cell).map(Number::Whole).or_else(|| number(cell, file.decimal));
        let (pushed, expected) = match self {
            Self::Whole(Kind::Date(order), values) => (
                moment(cell, *order).map(|(micros, _)| values.append_value(micros.div_euclid(MICROS_IN_DAY))),
                "a date",
            ),
            Self::Whole(Kind::Time(order), values) => {
                (moment(cell, *order).map(|(micros, _)| values.append_value(micros)), "a time")
            }
            Self::Whole(_, values) => {
                (number().and_then(Number::whole).map(|value| values.append_value(value)), "a whole number")
            }
            Self::Real(values) => (
                number().and_then(Number::real).map(|value| values.append_value(value)),
                "a number that a float holds",
            ),
            Self::Boolean(values) => (boolean(cell).map(|value| values.append_value(value)), "true or false"),
            Self::Text(values) => {
                let bytes = file.dialect.unescape(field);
                let text = file.text.decode(&bytes);
                let is_null = field.raw.is_empty() || field.raw == b"\\N";
                values.append_option(text.as_deref().map(composed).filter(|_| !is_null));
                return text.is_none().then(|| NOT_UTF8.to_owned());
            }
        };
        if pushed.is_some() {
            return None;
        }
        self.push_null();
        let expected = if expected.contains("number") && number().is_none() { "a number" } else { expected };
        (!is_missing(cell)).then(|| {
            let cell = excerpt(&String::from_utf8_lossy(cell));
            format!(
                "is {cell}, which is not {expected}; mend it, or name it in --missing or the column in --text"
            )
        })
    }

    pub(super) fn finish(self) -> Result<ArrayRef> {
        Ok(match self {
            Self::Whole(Kind::Empty, mut values) => {
                arrow::array::new_null_array(&DataType::Null, values.finish().len())
            }
            Self::Whole(Kind::Date(_), mut values) => {
                cast(&cast(&values.finish(), &DataType::Int32)?, &DataType::Date32)?
            }
            Self::Whole(kind, mut values) => cast(&values.finish(), &kind.data_type())?,
            Self::Real(mut values) => Arc::new(values.finish()),
            Self::Boolean(mut values) => Arc::new(values.finish()),
            Self::Text(mut values) => Arc::new(values.finish()),
        })
    }
}
