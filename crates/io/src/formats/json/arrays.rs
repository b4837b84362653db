//! Builds Arrow arrays from JSON values, as those are parsed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, ListArray, NullArray, NullBufferBuilder, StringArray,
    StructArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, FieldRef, Fields};
use serde::de::{MapAccess, SeqAccess};

use super::keys::Keys;
use super::values::{Feed, Object, Scalar, Sink, Skip};
use crate::errors::excerpt;
use crate::formats::common::{is_missing, to_nfc};
use crate::limits::DECODED_BYTES;
use crate::{Error, Result};

/// The rows of a block, as one column of objects.
pub(super) struct RowsBuilder {
    root: Builder,
    state: State,
}

struct State {
    /// How many more values the block may have. Each object has a null for every key that it lacks.
    room: u64,
    depth: usize,
    /// The index of the column that is being read.
    column: usize,
    /// Whether each column's text keeps its code points.
    verbatim: Vec<bool>,
    /// The columns in this row with a value of another type, and what is wrong with the first in each.
    mismatches: BTreeMap<usize, String>,
}

struct Builder {
    values: Values,
    valid: NullBufferBuilder,
}

enum Values {
    Null,
    Boolean(Vec<bool>),
    Integer(Vec<i64>),
    Float(Vec<f64>),
    Text { offsets: Vec<i32>, bytes: Vec<u8> },
    List { field: FieldRef, offsets: Vec<i32>, items: Box<Builder> },
    Struct { fields: Fields, keys: Keys, columns: Vec<Builder> },
}

impl RowsBuilder {
    pub(super) fn new(columns: Fields, verbatim: Vec<bool>) -> Self {
        let state =
            State { room: DECODED_BYTES / 8, depth: 0, column: 0, verbatim, mismatches: BTreeMap::new() };
        Self { root: Builder::new(&DataType::Struct(columns)), state }
    }

    /// Adds a row, or one of nulls. Returns the index of a column that has another type, and what is wrong with it.
    pub(super) fn push(&mut self, row: Option<&Object>) -> Result<Option<(usize, String)>> {
        match row {
            Some(row) => row.feed(Push(&mut self.root, &mut self.state)),
            None => self.root.push_null(&mut self.state),
        }
        if self.state.room == 0 {
            return Err(Error::data(format!(
                "its objects would take over {} GiB, with a null for each key that one lacks; write such maps as lists",
                DECODED_BYTES >> 30
            )));
        }
        Ok(std::mem::take(&mut self.state.mismatches).pop_first())
    }

    pub(super) fn finish(self) -> Result<Vec<ArrayRef>> {
        let Values::Struct { columns, .. } = self.root.values else { unreachable!("a row is an object") };
        columns.into_iter().map(Builder::finish).collect()
    }
}

impl Builder {
    fn new(data_type: &DataType) -> Self {
        let values = match data_type {
            DataType::Boolean => Values::Boolean(Vec::new()),
            DataType::Int64 => Values::Integer(Vec::new()),
            DataType::Float64 => Values::Float(Vec::new()),
            DataType::Utf8 => Values::Text { offsets: vec![0], bytes: Vec::new() },
            DataType::List(field) => Values::List {
                field: field.clone(),
                offsets: vec![0],
                items: Box::new(Self::new(field.data_type())),
            },
            DataType::Struct(fields) => Values::Struct {
                fields: fields.clone(),
                keys: fields.iter().map(|field| &field.name()[..]).collect(),
                columns: fields.iter().map(|field| Self::new(field.data_type())).collect(),
            },
            _ => Values::Null,
        };
        Self { values, valid: NullBufferBuilder::new(0) }
    }

    fn push_null(&mut self, state: &mut State) {
        if state.room == 0 {
            return;
        }
        state.room -= 1;
        self.valid.append_null();
        match &mut self.values {
            Values::Null => {}
            Values::Boolean(values) => values.push(false),
            Values::Integer(values) => values.push(0),
            Values::Float(values) => values.push(0.0),
            Values::Text { offsets, .. } | Values::List { offsets, .. } => {
                offsets.push(offsets[offsets.len() - 1])
            }
            Values::Struct { columns, .. } => columns.iter_mut().for_each(|column| column.push_null(state)),
        }
    }

    /// Adds a null in place of a value of another type.
    fn push_mismatch(&mut self, found: &str, state: &mut State) {
        self.push_null(state);
        let expected = match self.values {
            Values::Null => return,
            Values::Boolean(_) => "true or false",
            Values::Integer(_) => "a whole number",
            Values::Float(_) => "a number that a float holds",
            Values::Text { .. } => "text",
            Values::List { .. } => "a list",
            Values::Struct { .. } => "an object",
        };
        state
            .mismatches
            .entry(state.column)
            .or_insert_with(|| format!("has {found}, which is not {expected}; mend it"));
    }

    fn truncate(&mut self, len: usize) {
        self.valid.truncate(len);
        match &mut self.values {
            Values::Null => {}
            Values::Boolean(values) => values.truncate(len),
            Values::Integer(values) => values.truncate(len),
            Values::Float(values) => values.truncate(len),
            Values::Text { offsets, bytes } => {
                offsets.truncate(len + 1);
                bytes.truncate(offsets[len] as usize);
            }
            Values::List { offsets, items, .. } => {
                offsets.truncate(len + 1);
                items.truncate(offsets[len] as usize);
            }
            Values::Struct { columns, .. } => columns.iter_mut().for_each(|column| column.truncate(len)),
        }
    }

    fn finish(mut self) -> Result<ArrayRef> {
        let len = self.valid.len();
        let nulls = self.valid.finish();
        Ok(match self.values {
            Values::Null => Arc::new(NullArray::new(len)),
            Values::Boolean(values) => Arc::new(BooleanArray::new(values.into(), nulls)),
            Values::Integer(values) => Arc::new(Int64Array::new(shrunk(values).into(), nulls)),
            Values::Float(values) => Arc::new(Float64Array::new(shrunk(values).into(), nulls)),
            Values::Text { offsets, bytes } => Arc::new(StringArray::try_new(
                OffsetBuffer::new(offsets.into()),
                shrunk(bytes).into(),
                nulls,
            )?),
            Values::List { field, offsets, items } => Arc::new(ListArray::try_new(
                field,
                OffsetBuffer::new(offsets.into()),
                items.finish()?,
                nulls,
            )?),
            Values::Struct { fields, columns, .. } => {
                let columns = columns.into_iter().map(Self::finish).collect::<Result<_>>()?;
                Arc::new(StructArray::try_new(fields, columns, nulls)?)
            }
        })
    }
}

fn shrunk<T>(mut values: Vec<T>) -> Vec<T> {
    values.shrink_to_fit();
    values
}

/// Adds one value to a builder.
struct Push<'a>(&'a mut Builder, &'a mut State);

impl Sink for Push<'_> {
    fn scalar(self, value: Scalar) {
        let Self(builder, state) = self;
        let pushed = match (&mut builder.values, &value) {
            (Values::Boolean(values), Scalar::Boolean(value)) => {
                values.push(*value);
                Some(())
            }
            (Values::Integer(values), _) => integer(&value).map(|value| values.push(value)),
            (Values::Float(values), _) => float(&value).map(|value| values.push(value)),
            (Values::Text { offsets, bytes }, _) => text(&value).map(|value| {
                let value = if state.verbatim[state.column] { Cow::from(&*value) } else { to_nfc(&value) };
                bytes.extend_from_slice(value.as_bytes());
                offsets.push(bytes.len() as i32);
            }),
            _ => None,
        };
        match (pushed, &value) {
            (Some(()), _) => builder.valid.append_non_null(),
            (None, Scalar::Null) => builder.push_null(state),
            (None, Scalar::Text(text)) if is_missing(text.as_bytes()) => builder.push_null(state),
            (None, _) => builder.push_mismatch(&excerpt(&text(&value).unwrap_or_default()), state),
        }
    }

    fn list<'de, A: SeqAccess<'de>>(self, mut source: A) -> Result<(), A::Error> {
        let Self(builder, state) = self;
        let Values::List { offsets, items, .. } = &mut builder.values else {
            builder.push_mismatch("a list", state);
            return Skip.list(source);
        };
        while source.next_element_seed(Feed(Push(items, state)))?.is_some() {}
        offsets.push(items.valid.len() as i32);
        builder.valid.append_non_null();
        Ok(())
    }

    fn object<'de, A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let Self(builder, state) = self;
        let row = builder.valid.len();
        let Values::Struct { keys, columns, .. } = &mut builder.values else {
            builder.push_mismatch("an object", state);
            return Skip.object(entries);
        };
        let mut key = String::new();
        let mut next = 0;
        state.depth += 1;
        while entries.next_key_seed(Feed(&mut key))?.is_some() {
            let Some(at) = keys.find(&key, next).filter(|_| state.room > 0) else {
                entries.next_value_seed(Feed(Skip))?;
                continue;
            };
            next = at + 1;
            if state.depth == 1 {
                state.column = at;
            }
            // Of a key that is given twice, the last value counts.
            if columns[at].valid.len() > row {
                columns[at].truncate(row);
                if state.depth == 1 {
                    state.mismatches.remove(&at);
                }
            }
            entries.next_value_seed(Feed(Push(&mut columns[at], state)))?;
        }
        state.depth -= 1;
        if state.room > 0 {
            columns
                .iter_mut()
                .filter(|column| column.valid.len() == row)
                .for_each(|column| column.push_null(state));
        }
        builder.valid.append_non_null();
        Ok(())
    }
}

fn integer(value: &Scalar) -> Option<i64> {
    match value {
        Scalar::Number(number) => number.as_i64(),
        Scalar::Text(text) => text.parse().ok(),
        _ => None,
    }
}

/// Returns `None` for an integer that would be rounded, and for NaN.
fn float(value: &Scalar) -> Option<f64> {
    match value {
        Scalar::Number(number) => {
            number.as_f64().filter(|&float| number.as_i128().is_none_or(|integer| float as i128 == integer))
        }
        Scalar::Text(text) => text.parse().ok().filter(|float: &f64| !float.is_nan()),
        _ => None,
    }
}

fn text<'a>(value: &Scalar<'a>) -> Option<Cow<'a, str>> {
    match value {
        Scalar::Text(text) => Some(Cow::Borrowed(text)),
        Scalar::Number(number) => Some(number.to_string().into()),
        Scalar::Boolean(value) => Some(value.to_string().into()),
        Scalar::Null => None,
    }
}
