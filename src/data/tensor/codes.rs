//! Columns of ids and words, alone or in lists.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Int64Array};
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use epochflow_io::columns;
use epochflow_io::nesting::items;
use epochflow_io::schema::{canonical, cast_strictly, convert};
use twox_hash::XxHash3_64;

use crate::data::arrays::NULL;
use crate::data::samples::Samples;
use crate::{Error, Result};

/// One categorical value: an id or a word.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Code<'a> {
    Whole(i64),
    Text(&'a [u8]),
}

/// The categorical values of one column.
pub(crate) struct Codes {
    /// Each row's range of the values, if the column has lists.
    lists: Option<Vec<Range<usize>>>,
    values: Values,
}

enum Values {
    Integer(Int64Array),
    Text(BinaryArray),
}

impl Code<'_> {
    /// Calls `reader` with the value as bytes. A number gives its decimal digits.
    pub(crate) fn with_bytes<R>(self, reader: impl FnOnce(&[u8]) -> R) -> R {
        match self {
            Self::Whole(number) => reader(itoa::Buffer::new().format(number).as_bytes()),
            Self::Text(bytes) => reader(bytes),
        }
    }

    pub(crate) fn text(self) -> String {
        self.with_bytes(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    /// Text that is exactly a number's digits becomes that number.
    pub(crate) fn parsed(self) -> Self {
        let Self::Text(bytes) = self else { return self };
        let number = str::from_utf8(bytes).ok().and_then(|text| text.parse().ok()).map(Self::Whole);
        number.filter(|number| number.with_bytes(|digits| digits == bytes)).unwrap_or(self)
    }
}

impl Codes {
    /// Reads a column. Floats count if they are whole, since pandas turns ids with gaps into floats.
    pub(in crate::data) fn new(samples: &Samples, name: &str, column: &ArrayRef) -> Result<Self> {
        let (values, lists): (_, Option<Vec<_>>) = match items(column) {
            Some((values, lengths)) => {
                let mut end = 0;
                let range = |(row, len): (usize, usize)| {
                    end += len;
                    if column.is_valid(row) { end - len..end } else { 0..0 }
                };
                (values, Some(lengths.into_iter().enumerate().map(range).collect()))
            }
            None => (column.clone(), None),
        };
        if values.data_type().is_numeric() && !values.data_type().is_integer() {
            let floats = cast_strictly(&values, &DataType::Float64)?;
            let fractional =
                |(at, value): (usize, Option<f64>)| Some((at, value.filter(|value| value.fract() != 0.0)?));
            if let Some((at, value)) =
                floats.as_primitive::<Float64Type>().iter().enumerate().find_map(fractional)
            {
                let row =
                    lists.map_or(at, |lists| lists.iter().position(|list| list.contains(&at)).unwrap_or(0));
                return Err(samples.error(
                    row,
                    format!(
                        "column {name:?} is {value}, which is no id; bucketize it, or read it with --text"
                    ),
                ));
            }
        }
        let values = match canonical(values.data_type()) {
            DataType::Utf8 | DataType::Binary => {
                cast_strictly(&values, &DataType::Binary).map(|text| Values::Text(text.as_binary().clone()))
            }
            other if other.is_numeric() || matches!(other, DataType::Boolean | DataType::Null) => {
                convert(&values, &DataType::Int64)
                    .map(|integers| Values::Integer(integers.as_primitive::<Int64Type>().clone()))
            }
            other => Err(Error::data(format!("it is {other}"))),
        };
        let unusable = |cause| {
            Error::data(format!(
                "column {name:?} does not hold whole numbers or words ({cause}); choose another or convert it"
            ))
        };
        Ok(Self { lists, values: values.map_err(unusable)? })
    }

    /// Returns a row's values, without the nulls.
    pub(crate) fn of(&self, row: usize) -> impl Iterator<Item = Code<'_>> {
        let indices = self.lists.as_ref().map_or(row..row + 1, |lists| lists[row].clone());
        indices.filter_map(|at| match &self.values {
            Values::Integer(values) => values.is_valid(at).then(|| Code::Whole(values.value(at))),
            Values::Text(values) => values.is_valid(at).then(|| Code::Text(values.value(at))),
        })
    }
}

impl Samples {
    /// Returns the values of each column that `columns` names.
    pub(crate) fn codes(&self, columns: &str) -> Result<Vec<Codes>> {
        let schema = self.records().schema_ref();
        let arrays = self.records().columns();
        columns::select(schema, columns)?
            .into_iter()
            .map(|at| Codes::new(self, schema.field(at).name(), &arrays[at]))
            .collect()
    }

    /// Returns all values of the column at this index, if they are whole numbers or lists of those.
    pub(crate) fn whole_numbers(&self, column: usize) -> Option<Vec<i64>> {
        let codes = Codes::new(self, "", self.records().column(column)).ok()?;
        let whole = |code| if let Code::Whole(number) = code { Some(number) } else { None };
        (0..self.len()).flat_map(|row| codes.of(row)).map(whole).collect()
    }

    /// Maps each row's code, in a column that must have exactly one.
    pub(crate) fn map_codes<T>(
        &self,
        column: &str,
        mut map: impl FnMut(usize, Code) -> Result<T>,
    ) -> Result<Vec<T>> {
        let codes = Codes::new(self, column, self.column(column)?)?;
        let only =
            |row| {
                let mut codes = codes.of(row);
                match (codes.next(), codes.next()) {
                    (Some(code), None) => map(row, code),
                    (None, _) => Err(self.error(row, format!("column {column:?} {NULL}"))),
                    _ => Err(self
                        .error(row, format!("column {column:?} has several values; give one for each row"))),
                }
            };
        (0..self.len()).map(only).collect()
    }

    /// Returns a number for each row's code, which is the same whether a file has it as digits or as text.
    pub(crate) fn groups(&self, column: &str) -> Result<Vec<u64>> {
        self.map_codes(column, |_, code| match code.parsed() {
            Code::Whole(number) => Ok(number as u64),
            Code::Text(bytes) => Ok(XxHash3_64::oneshot(bytes)),
        })
    }
}
