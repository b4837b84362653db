//! libtorch's matrix product over Rust slices, for loops that make many small ones.

use std::ops::{Deref, DerefMut};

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

/// A borrowed matrix.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    shape: [i64; 2],
    strides: [i64; 2],
}

impl<'a> Matrix<'a> {
    /// Views values that are stored row after row.
    #[inline]
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self {
            values,
            shape: [(values.len() / columns) as i64, columns as i64],
            strides: [columns as i64, 1],
        }
    }

    #[inline]
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// Adds `self · right` to `total`, which is stored row after row.
    pub fn add_product(self, right: Self, total: &mut [f32]) -> Result<()> {
        let shape = [self.shape[0], right.shape[1]];
        assert_eq!(total.len() as i64, shape[0] * shape[1], "the total has the product's shape");
        // SAFETY: each shape lies within its slice, only `total` is written, and no tensor outlives the call.
        unsafe {
            let over = |start: *const f32, shape: &[i64], strides: &[i64]| {
                Tensor::f_from_blob(start.cast(), shape, strides, Kind::Float, Device::Cpu)
            };
            let [left, right] = [self, right].map(|one| over(one.values.as_ptr(), &one.shape, &one.strides));
            let _ = over(total.as_mut_ptr(), &shape, &[shape[1], 1])?.f_addmm_(&left?, &right?)?;
        }
        Ok(())
    }
}
