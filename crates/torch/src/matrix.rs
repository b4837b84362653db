//! Matrices over Rust slices, and libtorch's product of them.

use std::ops::{Deref, DerefMut, Range};

use bytemuck::{Pod, Zeroable};
use tch::{Device, Kind, Tensor};

use crate::flat::ALIGNMENT;
use epochflow_core::Result;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; ALIGNMENT]);

/// Floats that start on a cache line, since kernels may round differently at another alignment.
pub struct Aligned {
    lines: Vec<Line>,
    len: usize,
}

impl Aligned {
    #[inline]
    pub fn zeros(len: usize) -> Self {
        Self { lines: vec![Line::zeroed(); len.div_ceil(ALIGNMENT)], len }
    }
}

impl Deref for Aligned {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Aligned {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}

/// What a product does with its result's memory.
#[derive(Clone, Copy)]
pub(crate) enum Write<'a> {
    Set,
    /// It sets the product, plus this in every row.
    Bias(&'a [f32]),
    Add,
}

impl Write<'_> {
    /// Returns the same for the result's columns from `first` on.
    pub(crate) fn for_columns(self, first: usize) -> Self {
        if let Self::Bias(bias) = self { Self::Bias(&bias[first..]) } else { self }
    }
}

/// A borrowed matrix. Its values may go on past its last element.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) values: &'a [f32],
    pub(crate) shape: [usize; 2],
    pub(crate) strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    /// Views values that are stored row after row.
    #[inline]
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, shape: [values.len() / columns, columns], strides: [columns, 1] }
    }

    #[inline]
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    pub(crate) fn rows(self) -> usize {
        self.shape[0]
    }

    pub(crate) fn columns(self) -> usize {
        self.shape[1]
    }

    #[inline(always)]
    pub(crate) fn offset(self, row: usize, column: usize) -> usize {
        row * self.strides[0] + column * self.strides[1]
    }

    #[inline(always)]
    pub(crate) fn get(self, row: usize, column: usize) -> f32 {
        self.values[self.offset(row, column)]
    }

    /// Returns a row of a matrix that is stored row after row.
    #[inline(always)]
    pub(crate) fn row(self, row: usize) -> &'a [f32] {
        &self.values[row * self.strides[0]..][..self.columns()]
    }

    pub(crate) fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows() && columns.end <= self.columns());
        Self {
            values: &self.values[self.offset(rows.start, columns.start)..],
            shape: [rows.len(), columns.len()],
            ..self
        }
    }

    /// Adds `self · right` to `total`, which is stored row after row.
    pub fn add_product(self, right: Self, total: &mut [f32]) -> Result<()> {
        self.product_by_libtorch(right, total, Write::Add)
    }

    pub(crate) fn product_by_libtorch(self, right: Self, result: &mut [f32], write: Write) -> Result<()> {
        let shape = [self.rows(), right.columns()];
        assert_eq!(result.len(), shape[0] * shape[1], "the result has the product's shape");
        let fits = |one: Self| {
            one.shape.contains(&0) || one.offset(one.rows() - 1, one.columns() - 1) < one.values.len()
        };
        assert!(fits(self) && fits(right));
        if let Write::Bias(bias) = write {
            result.chunks_mut(shape[1]).for_each(|row| row.copy_from_slice(bias));
        }
        // SAFETY: each shape lies within its slice, only `result` is written, and no tensor outlives the call.
        unsafe {
            let over = |start: *const f32, shape: [usize; 2], strides: [usize; 2]| {
                let [shape, strides] = [shape, strides].map(|sizes| sizes.map(|size| size as i64));
                Tensor::f_from_blob(start.cast(), &shape, &strides, Kind::Float, Device::Cpu)
            };
            let [left, right] = [self, right].map(|one| over(one.values.as_ptr(), one.shape, one.strides));
            let mut result = over(result.as_mut_ptr(), shape, [shape[1], 1])?;
            let _ = match write {
                Write::Set => left?.f_mm_out(&result, &right?)?,
                _ => result.f_addmm_(&left?, &right?)?,
            };
        }
        Ok(())
    }
}
