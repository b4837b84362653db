//! A column of tokens as raw bytes. They keep their width, so a window of small tokens stays small.

use std::num::Wrapping;
use std::ops::Range;

use arrow::array::Array;
use arrow::buffer::Buffer;
use arrow::datatypes::DataType;
use epochflow_io::schema::cast_strictly;

use crate::data::samples::Samples;
use crate::order::Key;
use crate::{Error, Result};

pub(super) struct TokenColumn {
    values: Buffer,
    /// The bytes in a token.
    pub(super) width: usize,
    /// Where each row starts among the tokens, and where the last ends.
    offsets: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) width: usize,
}

/// What the audit knows of some tokens of one document.
#[derive(Clone, Copy)]
pub(crate) struct TokenSum {
    /// The source row.
    pub(crate) origin: u64,
    pub(crate) count: u64,
    pub(crate) checksum: Wrapping<i64>,
}

pub(super) fn data_type(width: usize) -> DataType {
    match width {
        1 => DataType::UInt8,
        2 => DataType::UInt16,
        _ => DataType::Int32,
    }
}

impl TokenColumn {
    /// The tokens become wide enough to have `largest` among them.
    pub(super) fn new(samples: &Samples, name: &str, largest: u32) -> Result<Self> {
        let (items, lengths) = samples.lists(name)?;
        let width = match items.data_type() {
            DataType::UInt8 if largest <= u8::MAX.into() => 1,
            DataType::UInt8 | DataType::UInt16 if largest <= u16::MAX.into() => 2,
            other if other.is_integer() || other.is_null() => 4,
            other => {
                return Err(Error::data(format!(
                    "column {name:?} holds lists of {other}; give token ids, which are whole numbers"
                )));
            }
        };
        let items = cast_strictly(&items, &data_type(width))
            .map_err(|error| error.within(format!("column {name:?}")))?;
        let mut end = 0;
        let ends = lengths.into_iter().map(|length| {
            end += length;
            end
        });
        let offsets = [0].into_iter().chain(ends).collect();
        let data = items.to_data();
        Ok(Self { values: data.buffers()[0].slice(data.offset() * width), width, offsets })
    }

    /// Returns where a row's tokens are among those of all rows.
    pub(super) fn range(&self, row: usize) -> Range<usize> {
        self.offsets[row]..self.offsets[row + 1]
    }

    pub(super) fn row(&self, row: usize) -> Tokens<'_> {
        Tokens { bytes: &self.values, width: self.width }.slice(self.range(row))
    }
}

impl Tokens<'_> {
    pub(super) fn len(self) -> usize {
        self.bytes.len() / self.width
    }

    /// Returns those in `range` that there are.
    pub(super) fn slice(self, range: Range<usize>) -> Self {
        let [start, end] = [range.start, range.end].map(|at| at.min(self.len()) * self.width);
        Self { bytes: &self.bytes[start..end], ..self }
    }

    pub(super) fn widen_into(self, places: &mut [i64]) {
        fn widen<const WIDTH: usize>(bytes: &[u8], places: &mut [i64], value: impl Fn([u8; WIDTH]) -> i64) {
            places.iter_mut().zip(bytes.as_chunks().0).for_each(|(place, &token)| *place = value(token));
        }
        match self.width {
            1 => widen(self.bytes, places, |[token]| token.into()),
            2 => widen(self.bytes, places, |token| u16::from_le_bytes(token).into()),
            _ => widen(self.bytes, places, |token| i32::from_le_bytes(token).into()),
        }
    }

    #[inline]
    fn for_each(self, mut take: impl FnMut(i64)) {
        match self.width {
            1 => self.bytes.iter().for_each(|&token| take(token.into())),
            2 => self.bytes.as_chunks().0.iter().for_each(|&token| take(u16::from_le_bytes(token).into())),
            _ => self.bytes.as_chunks().0.iter().for_each(|&token| take(i32::from_le_bytes(token).into())),
        }
    }

    /// Returns a sum over tokens that stand in `document` from `start` on. It changes if one is replaced or moved,
    /// but not if they are cut into segments.
    pub(super) fn checksum(self, document: u64, start: u64) -> Wrapping<i64> {
        let mut factor = Wrapping(Key::new(document).bits() as i64 | 1) + Wrapping(2 * start as i64);
        let mut sum = Wrapping(0);
        self.for_each(|token| {
            sum += Wrapping(token + 1) * factor;
            factor += 2;
        });
        sum
    }
}
