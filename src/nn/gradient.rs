//! A parameter's gradient: dense, or only the rows of an embedding table that were looked up.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tch::Tensor;

use crate::device::ProductSum;

/// One micro-batch's gradient of one parameter.
pub(crate) enum Gradient {
    Dense(Tensor),
    /// A dense gradient on the host, which has yet to be computed.
    Product(ProductSum),
    /// The gradient of a table on the host.
    Rows(Rows),
    /// The gradient of a table on a GPU. Each lookup gives its ids, repeats included, and a row for each id.
    Lookups(Vec<(Vec<u32>, Tensor)>),
}

/// Some rows of a table: their gradient, or their new weights.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Rows {
    /// The rows' ids, in ascending order.
    pub(crate) ids: Vec<u32>,
    /// The rows' values, in row-major order.
    pub(crate) values: Vec<f32>,
}

/// A borrowed view of [`Rows`].
#[derive(Clone, Copy)]
pub(crate) struct RowsRef<'a> {
    pub(crate) ids: &'a [u32],
    pub(crate) values: &'a [f32],
}

impl Rows {
    pub(crate) fn borrowed(&self) -> RowsRef<'_> {
        RowsRef { ids: &self.ids, values: &self.values }
    }

    /// Returns the rows whose ids are in this range.
    pub(crate) fn within(&self, ids: Range<usize>) -> RowsRef<'_> {
        let [start, end] =
            [ids.start, ids.end].map(|edge| self.ids.partition_point(|&id| (id as usize) < edge));
        let width = self.values.len().checked_div(self.ids.len()).unwrap_or(0);
        RowsRef { ids: &self.ids[start..end], values: &self.values[start * width..end * width] }
    }
}

impl<'a> RowsRef<'a> {
    pub(crate) fn to_rows(self) -> Rows {
        Rows { ids: self.ids.to_vec(), values: self.values.to_vec() }
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = (usize, &'a [f32])> {
        let width = self.values.len().checked_div(self.ids.len()).unwrap_or(1);
        self.ids.iter().map(|&id| id as usize).zip(self.values.chunks(width))
    }

    /// Adds the rows that have equal ids. A row that only one side has is copied, so the sum does not depend
    /// on what else is in the lists.
    pub(crate) fn plus(self, other: Self) -> Rows {
        let mut sum = Rows {
            ids: Vec::with_capacity(self.ids.len() + other.ids.len()),
            values: Vec::with_capacity(self.values.len() + other.values.len()),
        };
        let mut left = self.iter().peekable();
        let mut right = other.iter().peekable();
        while let Some(id) = [left.peek(), right.peek()].into_iter().flatten().map(|(id, _)| *id).min() {
            sum.ids.push(id as u32);
            match (left.next_if(|(next, _)| *next == id), right.next_if(|(next, _)| *next == id)) {
                (Some((_, left)), Some((_, right))) => {
                    sum.values.extend(left.iter().zip(right).map(|(left, right)| left + right));
                }
                (left, right) => sum.values.extend_from_slice(left.or(right).expect("one has the id").1),
            }
        }
        sum
    }
}
