//! BatchNorm's four passes, with a ReLU, for channels that are last in memory.
//!
//! The sums over the whole batch come between the passes, so the layer puts them together and holds their reference.

use tch::Tensor;

use super::cpu::{Cpu, dispatch};
use super::rows::{chunk_len, sum_over_chunks};
use super::vector::{Vector, starts};
use crate::memory::{Floats, FloatsMut};
use crate::shim::for_each_in_parallel;
use epochflow_core::Result;

const SAMPLED_ROWS: usize = 32;

/// The input of a BatchNorm. Its output is `(x − mean) · scale + shift` in each channel, and `Affine` has those three.
pub struct ChannelsLast {
    cpu: Cpu,
    values: Floats,
    shape: Vec<i64>,
    layout: Vec<i64>,
    channels: usize,
}

type Affine<'a> = [&'a [f32]; 3];

impl ChannelsLast {
    /// Returns `None` unless the kernels take `input`, of `[rows, channels, ...]`, as it lies.
    pub fn new(input: &Tensor) -> Result<Option<Self>> {
        let shape = input.size();
        let Some(cpu) = Cpu::taking([input]) else { return Ok(None) };
        let layout: Vec<_> = [0].into_iter().chain(2..shape.len() as i64).chain([1]).collect();
        let permuted = input.f_detach()?.f_permute(&layout)?;
        // libtorch keeps the channels last only for images and volumes.
        let keeps_layout = matches!(shape.len(), 4 | 5) || input.is_contiguous();
        if !(keeps_layout && permuted.is_contiguous()) || (shape[1] as usize) < cpu.lanes() / 2 {
            return Ok(None);
        }
        Ok(Some(Self { cpu, values: Floats::new(permuted)?, channels: shape[1] as usize, shape, layout }))
    }

    /// Returns each channel's mean, and then each one's biased variance.
    pub fn moments(&self) -> Vec<f64> {
        let &Self { cpu, channels, .. } = self;
        // Squares of the distance from a typical value lose no digits to a large mean.
        let rows = self.values.chunks(channels).step_by((self.values.len() / channels / SAMPLED_ROWS) | 1);
        let mut origin = vec![0.0; channels];
        let share = (rows.len() as f32).recip();
        rows.for_each(|row| origin.iter_mut().zip(row).for_each(|(mean, value)| *mean += share * value));
        let origin = &origin[..];
        let mut moments =
            sum_over_chunks(self.values.chunks(chunk_len(channels)), 2 * channels, |rows, sums| {
                dispatch!(cpu, add_moments::<V>(rows, origin, sums))
            });
        let count = (self.values.len() / channels) as f64;
        let (means, variances) = moments.split_at_mut(channels);
        for ((mean, variance), &origin) in means.iter_mut().zip(variances).zip(origin) {
            *variance = (*variance / count - (*mean / count).powi(2)).abs();
            *mean = *mean / count + f64::from(origin);
        }
        moments
    }

    pub fn normalise(&self, affine: Affine, has_relu: bool) -> Result<Tensor> {
        let len = chunk_len(self.channels);
        let mut output = FloatsMut::permuted(&self.shape, &self.layout)?;
        for_each_in_parallel(
            self.values.chunks(len).zip(output.chunks_mut(len)).collect(),
            |(input, output)| dispatch!(self.cpu, normalise::<V>(input, affine, has_relu, output)),
        );
        Ok(output.into_tensor())
    }

    /// Returns the input's gradient, `dy · scale + (x − mean) · slope + offset`, where `dy` has passed the ReLU.
    ///
    /// `correct` gets each channel's sum of `dy · (x − mean)` and then each one's of `dy`. It returns the slopes and the offsets.
    pub fn backward(
        &self,
        gradient: &Tensor,
        affine: Affine,
        has_relu: bool,
        correct: impl FnOnce(Vec<f64>) -> Result<[Vec<f32>; 2]>,
    ) -> Result<Tensor> {
        let len = chunk_len(self.channels);
        let gradient = Floats::of(&gradient.f_permute(&self.layout)?)?;
        let chunks = || gradient.chunks(len).zip(self.values.chunks(len));
        let [slopes, offsets] = correct(sum_over_chunks(chunks(), 2 * self.channels, |(dy, x), sums| {
            dispatch!(self.cpu, add_gradients::<V>([dy, x], affine, has_relu, sums))
        }))?;
        let mut result = FloatsMut::permuted(&self.shape, &self.layout)?;
        for_each_in_parallel(chunks().zip(result.chunks_mut(len)).collect(), |((dy, x), dx)| {
            dispatch!(self.cpu, input_gradient::<V>([dy, x], affine, has_relu, [&slopes, &offsets], dx))
        });
        Ok(result.into_tensor())
    }
}

#[inline(always)]
fn add_moments<V: Vector>(rows: &[f32], origin: &[f32], sums: &mut [f32]) {
    let (sums, squares) = sums.split_at_mut(origin.len());
    for row in rows.chunks_exact(origin.len()) {
        for at in starts::<V>(row.len()) {
            let distance = V::load(&row[at..]) - V::load(&origin[at..]);
            distance.add_to(&mut sums[at..]);
            (distance * distance).add_to(&mut squares[at..]);
        }
    }
}

/// Returns `x − mean`, and the output before the ReLU.
#[inline(always)]
fn centred<V: Vector>(x: &[f32], [mean, scale, shift]: Affine, at: usize) -> (V, V) {
    let centred = V::load(&x[at..]) - V::load(&mean[at..]);
    (centred, centred.mul_add(V::load(&scale[at..]), V::load(&shift[at..])))
}

/// Returns `x − mean`, and the gradient before the ReLU.
#[inline(always)]
fn passed<V: Vector>([dy, x]: [&[f32]; 2], affine: Affine, has_relu: bool, at: usize) -> (V, V) {
    let ((centred, output), dy) = (centred::<V>(x, affine, at), V::load(&dy[at..]));
    (centred, if has_relu { V::zero().if_less(output, dy, V::zero()) } else { dy })
}

#[inline(always)]
fn normalise<V: Vector>(input: &[f32], affine: Affine, has_relu: bool, output: &mut [f32]) {
    let channels = affine[0].len();
    for (x, y) in input.chunks_exact(channels).zip(output.chunks_exact_mut(channels)) {
        for at in starts::<V>(channels) {
            let (_, output) = centred::<V>(x, affine, at);
            (if has_relu { V::zero().max(output) } else { output }).store(&mut y[at..]);
        }
    }
}

#[inline(always)]
fn add_gradients<V: Vector>(
    [gradient, input]: [&[f32]; 2],
    affine: Affine,
    has_relu: bool,
    sums: &mut [f32],
) {
    let channels = affine[0].len();
    let (products, sums) = sums.split_at_mut(channels);
    for (dy, x) in gradient.chunks_exact(channels).zip(input.chunks_exact(channels)) {
        for at in starts::<V>(channels) {
            let (centred, dy) = passed::<V>([dy, x], affine, has_relu, at);
            (dy * centred).add_to(&mut products[at..]);
            dy.add_to(&mut sums[at..]);
        }
    }
}

#[inline(always)]
fn input_gradient<V: Vector>(
    [gradient, input]: [&[f32]; 2],
    affine: Affine,
    has_relu: bool,
    [slopes, offsets]: [&[f32]; 2],
    result: &mut [f32],
) {
    let channels = affine[0].len();
    for ((dy, x), dx) in gradient
        .chunks_exact(channels)
        .zip(input.chunks_exact(channels))
        .zip(result.chunks_exact_mut(channels))
    {
        for at in starts::<V>(channels) {
            let (centred, dy) = passed::<V>([dy, x], affine, has_relu, at);
            let rest = centred.mul_add(V::load(&slopes[at..]), V::load(&offsets[at..]));
            dy.mul_add(V::load(&affine[1][at..]), rest).store(&mut dx[at..]);
        }
    }
}
