//! The columns that a model returns for `--predict`.

use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::Field;
use tch::{Device, Kind, Tensor};

use crate::data::column_of;
use crate::{Error, Result};

/// The named columns that `--predict` writes. Each needs a row for every sample, and the same type in
/// every micro-batch. Floats are written as `f32`, and all other numbers as `i64`.
///
/// ```
/// use epochflow::prelude::*;
///
/// /// `logits` is `[rows, length, classes]`, and `mask` is from `Samples::padded`.
/// fn tags(logits: &Tensor, mask: &Tensor) -> Result<Predictions> {
///     let lengths = mask.sum_dim_intlist(1, false, None);
///     Predictions::new().unpadded("tags", &logits.argmax(2, false), mask)?.tensor("length", &lengths)
/// }
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Predictions(pub(super) Vec<(String, ArrayRef)>);

impl Predictions {
    /// Creates predictions with no columns.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor of `[rows, ...]`. Each further dimension becomes lists of a fixed size.
    pub fn tensor(self, name: &str, values: &Tensor) -> Result<Self> {
        if values.dim() == 0 {
            return Err(Error::user(format!(
                "the prediction {name:?} is one number; give a row for each sample"
            )));
        }
        Ok(self.column(name, column_of(values)?))
    }

    /// Adds a tensor of `[rows, length, ...]` as lists of any length: the items where `mask`, which is
    /// `[rows, length]`, is true. It undoes [`Samples::padded`](crate::Samples::padded).
    pub fn unpadded(self, name: &str, values: &Tensor, mask: &Tensor) -> Result<Self> {
        if mask.dim() != 2 || mask.f_kind()? != Kind::Bool || !values.size().starts_with(&mask.size()) {
            return Err(Error::user(format!(
                "the prediction {name:?} has the shape {:?} and a {:?} mask of {:?}; \
                 give [rows, length, ...] and Bool of [rows, length]",
                values.size(),
                mask.kind(),
                mask.size()
            )));
        }
        let mask = mask.f_to_device(Device::Cpu)?;
        let items = column_of(&values.f_to_device(Device::Cpu)?.f_index(&[Some(&mask)])?)?;
        let lengths = Vec::<i64>::try_from(mask.f_sum_dim_intlist(1, false, Kind::Int64)?)?;
        let offsets = OffsetBuffer::from_lengths(lengths.into_iter().map(|length| length as usize));
        let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
        Ok(self.column(name, Arc::new(ListArray::try_new(item, offsets, items, None)?)))
    }

    /// Adds any Arrow column, such as the words of a [`Vocabulary`](crate::data::Vocabulary).
    pub fn column(mut self, name: &str, values: ArrayRef) -> Self {
        self.0.push((name.to_owned(), values));
        self
    }
}
