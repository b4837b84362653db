//! Attention's inputs and options, in the forms that the kernel reads.

use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use crate::autograd::Saved;
use crate::kernels::cpu::Cpu;
use crate::kernels::dropout::Rate;
use crate::matrix::Matrix;
use crate::memory::{Floats, FloatsMut, bytes_of};
use epochflow_core::Result;
use epochflow_core::order::Key;

/// A result of `[rows, heads, length, width]` has its heads side by side in memory, as the next layer wants them.
const LAYOUT: [i64; 4] = [0, 2, 1, 3];

pub struct AttentionOptions {
    /// Which keys each query may see: `Bool`, in a shape that broadcasts to `[rows, heads, queries, keys]`.
    pub visible: Option<Tensor>,
    pub is_causal: bool,
    /// The factor of the scores, by default one over the root of the width.
    pub scale: Option<f64>,
    /// The probability, and a key for each row. With a head and a query, that gives the generator of their weights.
    pub dropout: Option<(f64, Arc<[Key]>)>,
}

impl AttentionOptions {
    pub(super) fn scale(&self, query: &Tensor) -> f64 {
        self.scale.unwrap_or_else(|| query.size().last().map_or(1.0, |&width| (width as f64).sqrt().recip()))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) cpu: Cpu,
    pub(super) rows: usize,
    pub(super) heads: usize,
    pub(super) key_heads: usize,
    pub(super) queries: usize,
    pub(super) keys: usize,
    pub(super) width: usize,
    pub(super) value_width: usize,
}

impl Shape {
    /// Returns `None` for what the kernel does not take. It gives each thread whole rows, so it needs enough of those.
    pub(super) fn new(cpu: Cpu, inputs: [&Tensor; 3], options: &AttentionOptions) -> Option<Self> {
        let sizes =
            |tensor: &Tensor| Some(<[i64; 4]>::try_from(tensor.size()).ok()?.map(|size| size as usize));
        let [rows, heads, queries, width] = sizes(inputs[0])?;
        let [_, key_heads, keys, value_width] = sizes(inputs[2])?;
        let broadcasts = |mask: &Tensor| {
            let leading = |[mask @ .., last]: [usize; 4]| {
                last == keys
                    && mask
                        .into_iter()
                        .zip([rows, heads, queries])
                        .all(|(size, full)| size == 1 || size == full)
            };
            mask.kind() == Kind::Bool && mask.device() == Device::Cpu && sizes(mask).is_some_and(leading)
        };
        let fits = sizes(inputs[1])? == [rows, key_heads, keys, width]
            && sizes(inputs[2])?[0] == rows
            && heads.is_multiple_of(key_heads)
            && options.visible.as_ref().is_none_or(broadcasts)
            && options.scale(inputs[0]) > 0.0
            && rows >= tch::get_num_threads() as usize;
        fits.then_some(Self { cpu, rows, heads, key_heads, queries, keys, width, value_width })
    }

    pub(super) fn empty(self, heads: usize, length: usize, width: usize) -> Result<FloatsMut> {
        FloatsMut::permuted(&[self.rows, heads, length, width].map(|size| size as i64), &LAYOUT)
    }
}

/// A tensor of `[rows, heads, length, width]`, read where it lies.
pub(super) struct Heads {
    pub(super) values: Floats,
    pub(super) strides: Vec<usize>,
    pub(super) shape: [usize; 2],
}

impl Heads {
    pub(super) fn new(tensor: &Tensor) -> Result<Self> {
        let (_, _, length, width) = tensor.size4()?;
        let (values, strides) = Floats::strided(tensor)?;
        Ok(Self { values, strides, shape: [length as usize, width as usize] })
    }

    pub(super) fn all([query, key, value]: &[Saved; 3]) -> Result<[Self; 3]> {
        Ok([Self::new(query.get()?)?, Self::new(key.get()?)?, Self::new(value.get()?)?])
    }

    pub(super) fn get(&self, row: usize, head: usize) -> Matrix<'_> {
        let values = &self.values[row * self.strides[0] + head * self.strides[1]..];
        Matrix { values, shape: self.shape, strides: [self.strides[2], self.strides[3]] }
    }
}

/// A mask, with a stride of 0 where it is broadcast.
pub(super) struct Visible {
    flags: Vec<u8>,
    pub(super) strides: [usize; 3],
    pub(super) keys: usize,
}

impl Visible {
    pub(super) fn new(mask: &Tensor) -> Result<Self> {
        let mut mask = mask.shallow_clone();
        for (dimension, _) in (0..3).zip(mask.stride()).filter(|(_, stride)| *stride == 0) {
            mask = mask.f_narrow(dimension, 0, 1)?;
        }
        let shape = mask.size();
        let stride =
            |at: usize| if shape[at] == 1 { 0 } else { shape[at + 1..].iter().product::<i64>() as usize };
        Ok(Self { flags: bytes_of(&mask)?, strides: [0, 1, 2].map(stride), keys: shape[3] as usize })
    }

    #[inline(always)]
    pub(super) fn get(&self, row: usize, head: usize, query: usize) -> &[u8] {
        &self.flags[row * self.strides[0] + head * self.strides[1] + query * self.strides[2]..][..self.keys]
    }
}

pub(super) struct Rules {
    pub(super) visible: Option<Visible>,
    pub(super) is_causal: bool,
    pub(super) scale: f32,
    pub(super) dropout: Option<(Rate, Arc<[Key]>)>,
}
