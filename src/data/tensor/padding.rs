//! Lists and texts of any length, as one tensor and a mask.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use epochflow_io::nesting::{rows_with_nulls, unnest};
use tch::{Device, Kind, Tensor};

use crate::data::arrays::NULL;
use crate::data::arrays::vectors::is_npy;
use crate::data::samples::{Request, Samples};
use crate::{Error, Result};

impl Samples {
    /// Returns columns of lists, each filled up with zeros to `[rows, length, ...]`, and a `Bool` mask of
    /// `[rows, length]` that is true for the real items. A text counts as the list of its UTF-8 bytes. Name
    /// together the columns that go item by item, such as words and their tags: a row in which they differ in
    /// length is an error.
    ///
    /// `length` is that of the longest of these rows, and at least 1. So it depends on the workers, and
    /// a model must leave the padding out of its result, as [`Loss::masked_cross_entropy`] does. Items that
    /// are lists themselves should be of a fixed size, or rows that are all empty cannot show their shape.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use epochflow::arrow::array::{ArrayRef, RecordBatch, StringArray};
    /// # use epochflow::prelude::*;
    /// let texts: ArrayRef = Arc::new(StringArray::from(vec!["abc", "a"]));
    /// let samples = Source::batches([RecordBatch::try_from_iter([("text", texts)])?]).load()?;
    /// let ([bytes], mask) = samples.padded(["text"])?;
    /// assert_eq!(Vec::<Vec<u8>>::try_from(bytes)?, [[97, 98, 99], [97, 0, 0]]);
    /// assert_eq!(Vec::<Vec<bool>>::try_from(mask)?, [[true, true, true], [true, false, false]]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// [`Loss::masked_cross_entropy`]: crate::nn::Loss::masked_cross_entropy
    #[doc(alias = "pad_sequence")]
    pub fn padded<const N: usize>(&self, columns: [&str; N]) -> Result<([Tensor; N], Tensor)> {
        const { assert!(N > 0, "name a column to pad") };
        columns[1..].iter().try_for_each(|other| self.expect_equal_lengths(columns[0], other))?;
        let padded = columns.iter().map(|&column| self.fetch(Request::Padded(column.to_owned())));
        let padded = padded.collect::<Result<Vec<_>>>()?.try_into().expect("each column has a tensor");
        Ok((padded, self.fetch(Request::Mask(columns[0].to_owned()))?))
    }

    pub(in crate::data) fn expect_equal_lengths(&self, first: &str, other: &str) -> Result<()> {
        let pairs = self.lists(first)?.1.into_iter().zip(self.lists(other)?.1);
        match pairs.enumerate().find(|(_, (left, right))| left != right) {
            Some((row, (left, right))) => Err(self.error(
                row,
                format!("column {first:?} has {left} items and {other:?} has {right}; mend the row, or pad them apart"),
            )),
            None => Ok(()),
        }
    }

    pub(super) fn make_padded(&self, column: &str) -> Result<Tensor> {
        let (items, lengths) = self.lists(column)?;
        // The items become samples of their own, so that an error about an item names its row.
        let rows: Vec<_> =
            lengths.iter().enumerate().flat_map(|(row, &length)| std::iter::repeat_n(row, length)).collect();
        let items = self.derive("padded", RecordBatch::try_from_iter([(column, items)])?, &rows)?;
        let items = items.make_tensor(column)?;
        let mask = mask(&lengths)?;
        let shape = [&mask.size()[..], &items.size()[1..]].concat();
        let mut padded = Tensor::f_zeros(shape, (items.f_kind()?, Device::Cpu))?;
        Ok(padded.f_index_put_(&[Some(mask)], &items, false)?)
    }

    pub(super) fn make_mask(&self, column: &str) -> Result<Tensor> {
        mask(&self.lists(column)?.1)
    }

    /// Returns how many items each row has, as [`padded`](Self::padded) counts them.
    pub(crate) fn lengths(&self, column: &str) -> Result<Vec<usize>> {
        Ok(self.lists(column)?.1)
    }

    /// Returns all rows' items, and how many each row has.
    pub(in crate::data) fn lists(&self, name: &str) -> Result<(ArrayRef, Vec<usize>)> {
        let column = self.column(name)?;
        if let Some(&row) = rows_with_nulls(column).first() {
            return Err(self.error(row, format!("column {name:?} {NULL}")));
        }
        if is_npy(column) {
            return Err(Error::data(format!(
                "column {name:?} holds npy values, which are not padded; take it with Samples::tensor, or store lists"
            )));
        }
        let lists = match column.data_type() {
            DataType::Utf8
            | DataType::LargeUtf8
            | DataType::Utf8View
            | DataType::LargeBinary
            | DataType::BinaryView => &cast(column, &DataType::Binary)?,
            _ => column,
        };
        unnest(lists).ok_or_else(|| {
            Error::data(format!(
                "column {name:?} holds {}, not lists or text; take it with Samples::tensor",
                column.data_type()
            ))
        })
    }
}

fn mask(lengths: &[usize]) -> Result<Tensor> {
    let lengths: Vec<_> = lengths.iter().map(|&length| length as i64).collect();
    let positions = Tensor::f_arange(lengths.iter().copied().fold(1, i64::max), (Kind::Int64, Device::Cpu))?;
    Ok(positions.f_lt_tensor(&Tensor::f_from_slice(&lengths)?.f_unsqueeze(1)?)?)
}
