//! ReLU and GELU, as passes that other kernels end with.

use std::f32::consts::FRAC_1_SQRT_2;

use tch::Tensor;

use super::cpu::{Cpu, dispatch};
use super::rows::{ROWS_AT_ONCE, add_rows, chunk_len, sum_over_chunks};
use super::vector::{Vector, starts};
use crate::autograd::Saved;
use crate::memory::{Floats, FloatsMut};
use crate::shim::for_each_in_parallel;
use epochflow_core::Result;

const CHUNK: usize = 1 << 15;

/// A function that a layer applies to its output, in fewer passes over memory than a call of its own takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `torch.nn.ReLU`.
    Relu,
    /// `torch.nn.GELU`, without the approximation by tanh.
    Gelu,
}

/// The reference, which is also what applies an activation by itself.
pub fn activate(input: Tensor, activation: Option<Activation>) -> Result<Tensor> {
    Ok(match activation {
        None => input,
        Some(Activation::Relu) => input.f_relu()?,
        Some(Activation::Gelu) => input.f_gelu("none")?,
    })
}

/// What an activation leaves for the backward pass.
pub(super) struct SavedActivation {
    activation: Activation,
    /// A ReLU's output, or a GELU's derivative.
    saved: Saved,
}

impl SavedActivation {
    /// Returns the room that [`activate`](Self::activate) needs for so many values.
    pub(super) fn room(activation: Option<Activation>, len: usize) -> Result<Option<FloatsMut>> {
        (activation == Some(Activation::Gelu)).then(|| FloatsMut::scratch(len)).transpose()
    }

    /// Applies the activation in place.
    pub(super) fn activate(
        cpu: Cpu,
        mut values: FloatsMut,
        activation: Activation,
        mut derivatives: Option<FloatsMut>,
    ) -> Result<(Tensor, Self)> {
        if activation == Activation::Gelu {
            let derivatives = derivatives.as_mut().expect("a GELU has room");
            let chunks = values.chunks_mut(CHUNK).zip(derivatives.chunks_mut(CHUNK));
            for_each_in_parallel(chunks.collect(), |(values, derivatives)| {
                dispatch!(cpu, gelu::<V>(values, derivatives))
            });
        } else {
            for_each_in_parallel(values.chunks_mut(CHUNK).collect(), |values| {
                dispatch!(cpu, relu::<V>(values))
            });
        }
        let output = values.into_tensor();
        let saved = Saved::new(derivatives.map(FloatsMut::into_tensor).as_ref().unwrap_or(&output))?;
        Ok((output, Self { activation, saved }))
    }

    /// Returns the gradient before the activation, and its sums over all but the last dimension.
    pub(super) fn backward(&self, cpu: Cpu, gradient: &Tensor) -> Result<(Tensor, Vec<f64>)> {
        let shape = gradient.size();
        let width = shape.last().map_or(1, |&width| width as usize);
        let mut result = FloatsMut::empty(&shape)?;
        let (gradient, saved) = (Floats::of(gradient)?, self.saved.floats()?);
        let (len, is_relu) = (chunk_len(width), self.activation == Activation::Relu);
        let chunks = result.chunks_mut(len).zip(gradient.chunks(len).zip(saved.chunks(len)));
        let sums = sum_over_chunks(chunks, width, |(result, (gradient, saved)), sums| {
            dispatch!(cpu, backward::<V>(is_relu, gradient, saved, result, sums))
        });
        Ok((result.into_tensor(), sums))
    }
}

#[inline(always)]
fn relu<V: Vector>(values: &mut [f32]) {
    for part in values.chunks_mut(V::LANES) {
        V::zero().max(V::load(part)).store(part);
    }
}

/// The value and the derivative share one exponential. The error function is formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn gelu<V: Vector>(values: &mut [f32], derivatives: &mut [f32]) {
    const TAIL: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8];
    const DENSITY_AT_0: f32 = 0.398_942_3;
    let one = V::splat(1.0);
    for (value, derivative) in values.chunks_mut(V::LANES).zip(derivatives.chunks_mut(V::LANES)) {
        let x = V::load(value);
        let bell = (x * x * V::splat(-0.5)).exp();
        let t = one / x.max(V::zero() - x).mul_add(V::splat(0.327_591_1 * FRAC_1_SQRT_2), one);
        let tail = t.polynomial(TAIL) * t * bell;
        let cumulative = x.if_less(V::zero(), tail, one - tail);
        (x * cumulative).store(value);
        (x * bell).mul_add(V::splat(DENSITY_AT_0), cumulative).store(derivative);
    }
}

#[inline(always)]
fn backward<V: Vector>(is_relu: bool, gradient: &[f32], saved: &[f32], result: &mut [f32], sums: &mut [f32]) {
    let len = ROWS_AT_ONCE * sums.len();
    for (result, (gradient, saved)) in result.chunks_mut(len).zip(gradient.chunks(len).zip(saved.chunks(len)))
    {
        for at in starts::<V>(result.len()) {
            let (gradient, saved) = (V::load(&gradient[at..]), V::load(&saved[at..]));
            let passed =
                if is_relu { saved.if_equal(V::zero(), V::zero(), gradient) } else { gradient * saved };
            passed.store(&mut result[at..]);
        }
        // Adding in the loop above would make each sum wait for a store that has missed the cache.
        add_rows::<V>(result, sums);
    }
}
