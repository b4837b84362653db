//! Some rows of a table: its gradient, or its new weights.

use std::ops::Range;

#[derive(Clone, Debug, Default)]
pub(crate) struct Rows {
    /// Rising.
    pub(crate) ids: Vec<u32>,
    /// Row after row.
    pub(crate) values: Vec<f32>,
}

#[derive(Clone, Copy)]
pub(crate) struct RowsRef<'a> {
    pub(crate) ids: &'a [u32],
    pub(crate) values: &'a [f32],
}

impl Rows {
    pub(crate) fn borrowed(&self) -> RowsRef<'_> {
        RowsRef { ids: &self.ids, values: &self.values }
    }

    /// Those with these ids.
    pub(crate) fn within(&self, ids: Range<usize>) -> RowsRef<'_> {
        let [start, end] =
            [ids.start, ids.end].map(|edge| self.ids.partition_point(|&id| (id as usize) < edge));
        let width = self.values.len().checked_div(self.ids.len()).unwrap_or(0);
        RowsRef { ids: &self.ids[start..end], values: &self.values[start * width..end * width] }
    }
}

impl<'a> RowsRef<'a> {
    pub(crate) fn iter(self) -> impl Iterator<Item = (usize, &'a [f32])> {
        let width = self.values.len().checked_div(self.ids.len()).unwrap_or(1);
        self.ids.iter().map(|&id| id as usize).zip(self.values.chunks(width))
    }

    /// A row that only one side has is copied, so the sum does not depend on what else is in the lists.
    pub(crate) fn plus(self, other: Self) -> Rows {
        let mut sum = Rows {
            ids: Vec::with_capacity(self.ids.len() + other.ids.len()),
            values: Vec::with_capacity(self.values.len() + other.values.len()),
        };
        let (mut left, mut right) = (self.iter().peekable(), other.iter().peekable());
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
