//! LayerNorm over the last dimension.

use tch::Tensor;

use super::cpu::{Cpu, dispatch};
use super::function::attach;
use super::rows::{chunk_len, float_tensor, sum_over_chunks};
use super::vector::{Vector, starts};
use crate::autograd::Saved;
use crate::memory::{Floats, FloatsMut};
use crate::shim::for_each_in_parallel;
use epochflow_core::Result;

/// A row's mean, and one over its deviation.
type Moments = [f32; 2];

fn reference(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>, epsilon: f64) -> Result<Tensor> {
    Ok(input.f_layer_norm(weight.size(), Some(weight), bias, epsilon, true)?)
}

/// PyTorch's `layer_norm` over the shape of `weight`.
pub fn layer_norm(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>, epsilon: f64) -> Result<Tensor> {
    let shape = input.size();
    let fits = |tensor: &Tensor| shape.last().is_some_and(|&width| tensor.size() == [width]);
    let cpu = Cpu::taking([input, weight].into_iter().chain(bias))
        .filter(|_| fits(weight) && bias.is_none_or(fits));
    let Some(cpu) = cpu else { return reference(input, weight, bias, epsilon) };

    let saved = [Saved::new(input)?, Saved::new(weight)?];
    let (values, scale) = (saved[0].floats()?, saved[1].floats()?);
    let shift = Floats::new(bias.map_or_else(|| weight.f_zeros_like(), Tensor::f_detach)?)?;
    let (width, len) = (scale.len(), chunk_len(scale.len()));
    let mut output = FloatsMut::empty(&shape)?;
    let mut moments = vec![Moments::default(); values.len() / width];
    let chunks = values.chunks(len).zip(output.chunks_mut(len)).zip(moments.chunks_mut(len / width));
    for_each_in_parallel(chunks.collect(), |((input, output), moments)| {
        dispatch!(cpu, forward::<V>(input, [&scale, &shift], epsilon as f32, output, moments))
    });
    attach(
        output.into_tensor(),
        [Some(input), Some(weight), bias],
        move |inputs| reference(&inputs[0], &inputs[1], inputs.get(2), epsilon),
        move |gradient, _| {
            let (gradient, values, scale) = (Floats::of(gradient)?, saved[0].floats()?, saved[1].floats()?);
            let mut d_input = FloatsMut::empty(&shape)?;
            let rows = gradient.chunks(len).zip(values.chunks(len)).zip(moments.chunks(len / width));
            let sums = sum_over_chunks(
                rows.zip(d_input.chunks_mut(len)),
                2 * width,
                |(((dy, x), moments), dx), sums| {
                    dispatch!(cpu, backward::<V>([dy, x], moments, &scale, dx, sums))
                },
            );
            Ok([d_input.into_tensor(), float_tensor(&sums[..width])?, float_tensor(&sums[width..])?]
                .map(Some))
        },
    )
}

#[inline(always)]
fn forward<V: Vector>(
    input: &[f32],
    [weight, bias]: [&[f32]; 2],
    epsilon: f32,
    output: &mut [f32],
    moments: &mut [Moments],
) {
    let width = weight.len();
    for ((x, y), moments) in input.chunks_exact(width).zip(output.chunks_exact_mut(width)).zip(moments) {
        let mut sum = V::zero();
        for part in x.chunks(V::LANES) {
            sum = sum + V::load(part);
        }
        let mean = sum.sum() / width as f32;
        let mut squares = V::zero();
        for part in x.chunks(V::LANES) {
            let centred = V::load_or(part, mean) - V::splat(mean);
            squares = centred.mul_add(centred, squares);
        }
        let scale = (squares.sum() / width as f32 + epsilon).sqrt().recip();
        for at in starts::<V>(width) {
            let normal = (V::load(&x[at..]) - V::splat(mean)) * V::splat(scale);
            normal.mul_add(V::load(&weight[at..]), V::load(&bias[at..])).store(&mut y[at..]);
        }
        *moments = [mean, scale];
    }
}

/// With `g = dy · weight`, `dx = (g − mean(g) − x̂ · mean(g · x̂)) / deviation`. `sums` gets the weight's gradient and
/// then the bias's.
#[inline(always)]
fn backward<V: Vector>(
    [gradient, input]: [&[f32]; 2],
    moments: &[Moments],
    weight: &[f32],
    result: &mut [f32],
    sums: &mut [f32],
) {
    let width = weight.len();
    let (d_weight, d_bias) = sums.split_at_mut(width);
    let rows =
        gradient.chunks_exact(width).zip(input.chunks_exact(width)).zip(result.chunks_exact_mut(width));
    for (((dy, x), dx), &[mean, scale]) in rows.zip(moments) {
        let (mean, scale) = (V::splat(mean), V::splat(scale));
        let (mut sum, mut products) = (V::zero(), V::zero());
        for at in starts::<V>(width) {
            let (dy, normal) = (V::load(&dy[at..]), (V::load(&x[at..]) - mean) * scale);
            (dy * normal).add_to(&mut d_weight[at..]);
            dy.add_to(&mut d_bias[at..]);
            let weighted = dy * V::load(&weight[at..]);
            sum = sum + weighted;
            products = weighted.mul_add(normal, products);
        }
        let (shift, slope) = (V::splat(sum.sum() / width as f32), V::splat(products.sum() / width as f32));
        for at in starts::<V>(width) {
            let normal = (V::load(&x[at..]) - mean) * scale;
            let weighted = V::load(&dy[at..]) * V::load(&weight[at..]);
            ((weighted - normal.mul_add(slope, shift)) * scale).store(&mut dx[at..]);
        }
    }
}
