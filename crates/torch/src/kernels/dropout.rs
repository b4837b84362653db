//! Dropout by keyed generators. The backward pass draws the mask again, so none is kept.

use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::cpu::{Cpu, dispatch};
use super::vector::Vector;
use crate::autograd::attach_differentiable_backward;
use crate::cuda::upload;
use crate::memory::{Floats, FloatsMut};
use crate::shim::for_each_in_parallel;
use crate::writer::write_floats;
use epochflow_core::Result;
use epochflow_core::order::{GOLDEN_RATIO, MIXING, Rng, rng_state};

/// Turns draws into the factors of a mask.
#[derive(Clone, Copy)]
pub(super) struct Rate {
    threshold: u32,
    scale: f32,
}

impl Rate {
    pub(super) fn new(probability: f64) -> Self {
        Self { threshold: (probability * 2_f64.powi(32)) as u32, scale: (1.0 / (1.0 - probability)) as f32 }
    }

    #[inline(always)]
    pub(super) fn factor(self, rng: &mut Rng) -> f32 {
        if (rng.bits() >> 32) as u32 >= self.threshold { self.scale } else { 0.0 }
    }
}

fn reference(input: &Tensor, rate: Rate, rngs: &[Rng]) -> Result<Tensor> {
    let shape = input.size();
    let width = input.numel() / rngs.len();
    let mask = match input.device() {
        Device::Cpu => write_floats(&shape, |mask| {
            for mut rng in rngs.iter().cloned() {
                mask.extend((0..width).map(|_| rate.factor(&mut rng)));
            }
            Ok(())
        })?,
        gpu => high_bits(rngs, width, gpu)?
            .f_ge(i64::from(rate.threshold))?
            .f_to_kind(Kind::Float)?
            .f_mul_scalar_(f64::from(rate.scale))?
            .f_view(&shape[..])?,
    };
    Ok(input.f_mul(&mask.f_to_kind(input.f_kind()?)?)?)
}

/// Returns the high halves of each generator's first `count` draws, computed on `device`.
pub(super) fn high_bits(rngs: &[Rng], count: usize, device: Device) -> Result<Tensor> {
    // libtorch's integers wrap as ours do, but its shift keeps the sign.
    let shifted = |bits: &Tensor, by: u32| {
        bits.f_bitwise_right_shift_tensor_scalar(i64::from(by))?.f_bitwise_and_((u64::MAX >> by) as i64)
    };
    let states = Tensor::f_from_slice(&rngs.iter().map(|rng| rng_state(rng) as i64).collect::<Vec<_>>())?;
    let steps = Tensor::f_arange_start(1, count as i64 + 1, (Kind::Int64, device))?
        .f_mul_scalar_(GOLDEN_RATIO as i64)?;
    let mut bits = upload(states, device)?.f_unsqueeze(1)?.f_add(&steps)?;
    for (shift, factor) in MIXING {
        bits = bits.f_bitwise_xor_tensor_(&shifted(&bits, shift)?)?;
        if factor != 1 {
            bits = bits.f_mul_scalar_(factor as i64)?;
        }
    }
    Ok(shifted(&bits, 32)?)
}

/// Zeroes elements with a `probability` below 1, and scales the others. Each generator draws for an equal stretch of
/// the elements, in their order.
pub fn dropout(input: &Tensor, probability: f64, rngs: Arc<[Rng]>) -> Result<Tensor> {
    #[inline(always)]
    fn stretch<V: Vector>(input: &[f32], output: &mut [f32], rate: Rate, mut rng: Rng) {
        for (output, input) in output.iter_mut().zip(input) {
            *output = input * rate.factor(&mut rng);
        }
    }

    assert!(input.numel().is_multiple_of(rngs.len()), "the stretches are equal");
    let rate = Rate::new(probability);
    let Some(cpu) = Cpu::taking([input]).filter(|_| input.is_contiguous()) else {
        return reference(input, rate, &rngs);
    };
    let values = Floats::of(input)?;
    let mut output = FloatsMut::empty(&input.size())?;
    let len = values.len() / rngs.len();
    let stretches = values.chunks(len).zip(output.chunks_mut(len)).zip(rngs.iter().cloned());
    for_each_in_parallel(stretches.collect(), |((input, output), rng)| {
        dispatch!(cpu, stretch::<V>(input, output, rate, rng))
    });
    attach_differentiable_backward(output.into_tensor(), &[input], move |gradient| {
        Ok(vec![Some(dropout(gradient, probability, rngs.clone())?)])
    })
}
