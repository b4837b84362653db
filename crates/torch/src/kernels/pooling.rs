//! Max pooling over images whose channels are last in memory.

use tch::Tensor;

use super::cpu::{Cpu, dispatch};
use super::function::attach;
use super::vector::{Vector, starts};
use super::window::{Axis, CHANNELS_LAST, Window};
use crate::memory::{Floats, FloatsMut};
use crate::shim::for_each_in_parallel;
use epochflow_core::Result;

fn reference(input: &Tensor, kernel: [i64; 2], window: Window) -> Result<Tensor> {
    Ok(input.f_max_pool2d(kernel, window.stride, window.padding, window.dilation, false)?)
}

/// PyTorch's `max_pool2d`. Of equal values, the first gets the gradient.
pub fn max_pool2d(input: &Tensor, kernel: [i64; 2], window: Window) -> Result<Tensor> {
    let checked = Cpu::taking([input]).and_then(|cpu| {
        let (rows, channels, height, width) = input.size4().ok()?;
        let axes = window.axes([height, width], kernel)?;
        let fits = input.f_permute(CHANNELS_LAST).ok()?.is_contiguous()
            && channels as usize >= cpu.lanes() / 2
            && window.dilation == [1, 1]
            && (0..2).all(|at| window.padding[at] <= kernel[at] / 2);
        fits.then_some((cpu, rows as usize, channels as usize, axes))
    });
    let Some((cpu, rows, channels, axes)) = checked else { return reference(input, kernel, window) };
    let windows = Windows::new(axes, channels);
    let shape = input.size();
    let values = Floats::of(&input.f_permute(CHANNELS_LAST)?)?;
    let mut output = FloatsMut::permuted(
        &[rows, channels, axes[0].outputs, axes[1].outputs].map(|size| size as i64),
        &CHANNELS_LAST,
    )?;
    let mut chosen = FloatsMut::scratch(output.len())?;
    let (input_len, output_len) = (values.len() / rows, output.len() / rows);
    let images =
        values.chunks(input_len).zip(output.chunks_mut(output_len)).zip(chosen.chunks_mut(output_len));
    for_each_in_parallel(images.collect(), |((input, output), chosen)| {
        dispatch!(cpu, windows.forward::<V>(input, output, chosen))
    });
    attach(
        output.into_tensor(),
        [Some(input)],
        move |inputs| reference(&inputs[0], kernel, window),
        move |gradient, _| {
            let gradient = Floats::of(&gradient.f_permute(CHANNELS_LAST)?)?;
            let mut result = FloatsMut::permuted(&shape, &CHANNELS_LAST)?;
            let images =
                gradient.chunks(output_len).zip(chosen.chunks(output_len)).zip(result.chunks_mut(input_len));
            for_each_in_parallel(images.collect(), |((gradient, chosen), result)| {
                dispatch!(cpu, windows.backward::<V>(gradient, chosen, result))
            });
            Ok([Some(result.into_tensor())])
        },
    )
}

struct Windows {
    channels: usize,
    /// The offsets of the pixels in each window of an image, one window after the other.
    offsets: Vec<usize>,
    ends: Vec<usize>,
}

impl Windows {
    fn new([down, across]: [Axis; 2], channels: usize) -> Self {
        let inputs = |axis: Axis, output| (0..axis.taps).filter_map(move |tap| axis.input(output, tap));
        let mut windows = Self { channels, offsets: Vec::new(), ends: vec![0] };
        for (y, x) in (0..down.outputs).flat_map(|y| (0..across.outputs).map(move |x| (y, x))) {
            for y in inputs(down, y) {
                windows.offsets.extend(inputs(across, x).map(|x| (y * across.inputs + x) * channels));
            }
            windows.ends.push(windows.offsets.len());
        }
        windows
    }

    fn iter(&self) -> impl Iterator<Item = &[usize]> {
        self.ends.windows(2).map(|ends| &self.offsets[ends[0]..ends[1]])
    }

    /// `chosen` gets the index of each highest value within its window.
    #[inline(always)]
    fn forward<V: Vector>(&self, input: &[f32], output: &mut [f32], chosen: &mut [f32]) {
        for (window, (output, chosen)) in self
            .iter()
            .zip(output.chunks_exact_mut(self.channels).zip(chosen.chunks_exact_mut(self.channels)))
        {
            for at in starts::<V>(self.channels) {
                let (mut highest, mut best, mut index) = (V::splat(f32::NEG_INFINITY), V::zero(), V::zero());
                for offset in window {
                    let value = V::load(&input[offset + at..]);
                    best = highest.if_less(value, index, best);
                    // A NaN takes over, and stays.
                    highest = value.if_equal(value, value.max(highest), value);
                    index = index + V::splat(1.0);
                }
                highest.store(&mut output[at..]);
                best.store(&mut chosen[at..]);
            }
        }
    }

    #[inline(always)]
    fn backward<V: Vector>(&self, gradient: &[f32], chosen: &[f32], result: &mut [f32]) {
        result.fill(0.0);
        for (window, (gradient, chosen)) in
            self.iter().zip(gradient.chunks_exact(self.channels).zip(chosen.chunks_exact(self.channels)))
        {
            for at in starts::<V>(self.channels) {
                let (gradient, best, mut index) =
                    (V::load(&gradient[at..]), V::load(&chosen[at..]), V::zero());
                for offset in window {
                    best.if_equal(index, gradient, V::zero())
                        .add_to(&mut result[offset + at..offset + self.channels]);
                    index = index + V::splat(1.0);
                }
            }
        }
    }
}
