//! The 3 × 3 convolution by Winograd's F(2 × 2, 3 × 3), which takes 16 multiplications for four pixels in the place of 36.
//!
//! In the notation of Lavin and Gray, a tile of the output is `Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A`, for a kernel `g` and 4 × 4
//! inputs `d`. Summed over the channels, each of the 16 places is one matrix product. The transforms only add and
//! halve, so the error is about that of the direct sum.

mod transforms;

use std::ops::Range;

use tch::Tensor;

use crate::flat::ALIGNMENT;
use crate::kernels::convolution::shape::{Image, Shape};
use crate::kernels::copy::copy_rows;
use crate::kernels::cpu::dispatch;
use crate::kernels::prefetch::Prefetcher;
use crate::kernels::rows::split_range;
use crate::kernels::tile::{Output, multiply_unpacked};
use crate::matrix::{Matrix, Write};
use crate::memory::FloatsMut;
use epochflow_core::Result;

use transforms::{PLACES, Planes, Source, Tiles, output_gradient, transform_input};

const TILES_AT_ONCE: usize = 96;
/// With small weights, fewer tiles go at once, so that their transforms stay in the cache.
const WEIGHTS_PER_TILE: usize = 192;
const FEWEST_TILES_AT_ONCE: usize = 24;
/// With fewer channels the transforms outweigh the products, and with more the weights outgrow the cache.
const CHANNELS: Range<usize> = 64..257;
/// With fewer tiles, transforming the weights costs more than it saves.
const FEWEST_TILES_PER_CHANNEL: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Winograd(Shape);

impl Winograd {
    /// Returns `None` for the convolutions that it does not take, or does not speed up.
    pub(super) fn new(shape: Shape) -> Option<Self> {
        let fits = shape
            .axes
            .iter()
            .all(|axis| (axis.taps, axis.stride, axis.dilation) == (3, 1, 1) && axis.padding <= 2);
        let has_channels = [shape.inputs, shape.outputs]
            .iter()
            .all(|count| CHANNELS.contains(count) && count % ALIGNMENT == 0);
        let tiles = Tiles::new(shape.output_image()).count(shape.rows);
        (fits && has_channels && tiles >= FEWEST_TILES_PER_CHANNEL * shape.inputs.max(shape.outputs))
            .then_some(Self(shape))
    }

    pub(super) fn forward(self, input: &[f32], weight: &[f32], bias: Option<&[f32]>) -> Result<FloatsMut> {
        let Self(shape) = self;
        let padding = shape.axes.map(|axis| axis.padding);
        let source = Source::new(input, shape.input_image(), padding);
        self.convolve(&source, &self.transformed(weight)?, shape.output_image(), bias)
    }

    /// This is a convolution with each kernel turned around, which swaps the outer places of its transform.
    pub(super) fn input_gradient(self, gradient: &[f32], weight: &[f32]) -> Result<Tensor> {
        const TURNED: [usize; 4] = [3, 1, 2, 0];
        let Self(shape) = self;
        let forward = self.transformed(weight)?;
        let mut backward = Planes::new(shape.outputs, shape.inputs)?;
        let stride = backward.stride;
        for place in 0..PLACES {
            let turned = forward.get(4 * TURNED[place / 4] + TURNED[place % 4], shape.inputs);
            copy_rows(shape.cpu, turned.transposed(), backward.get_mut(place), |row| row * stride);
        }
        let source = Source::new(gradient, shape.output_image(), shape.axes.map(|axis| 2 - axis.padding));
        Ok(self.convolve(&source, &backward, shape.input_image(), None)?.into_tensor())
    }

    pub(super) fn weight_gradient(self, gradient: &[f32], input: &[f32]) -> Result<Tensor> {
        let Self(shape @ Shape { cpu, rows, inputs, outputs, .. }) = self;
        let tiles = Tiles::new(shape.output_image());
        let input = Source::new(input, shape.input_image(), shape.axes.map(|axis| axis.padding));
        let gradient = Source::new(gradient, shape.output_image(), [0, 0]);
        let mut left = Planes::new(TILES_AT_ONCE, inputs)?;
        let mut right = Planes::new(TILES_AT_ONCE, outputs)?;
        let mut sums = Planes::new(inputs, outputs)?;
        for some in split_range(0..tiles.count(rows), TILES_AT_ONCE) {
            dispatch!(cpu, input.transform::<V, 4>(tiles, some.clone(), transform_input, &mut left));
            dispatch!(cpu, gradient.transform::<V, 2>(tiles, some.clone(), output_gradient, &mut right));
            let next = some.end..some.end + TILES_AT_ONCE;
            let later =
                [&input, &gradient].map(|source| tiles.lines(next.clone(), source.values, source.image));
            let mut prefetcher = Prefetcher { later, ..Prefetcher::default() };
            let write = if some.start == 0 { Write::Set } else { Write::Add };
            for place in 0..PLACES {
                let [left, right] = [&left, &right].map(|planes| planes.get(place, some.len()));
                let stride = sums.stride;
                let output = Output { values: sums.get_mut(place), write, is_cached: false };
                multiply_unpacked(cpu, left.transposed(), right, output, stride, &mut prefetcher);
            }
        }
        let mut kernels = FloatsMut::scratch(inputs * 9 * sums.stride)?;
        dispatch!(cpu, sums.to_kernels::<V>(&mut kernels));
        let mut result = shape.empty_weight()?;
        let kernels = Matrix::new(&kernels, sums.stride).block(0..inputs * 9, 0..outputs);
        copy_rows(cpu, kernels.transposed(), &mut result, |output| output * inputs * 9);
        Ok(result.into_tensor())
    }

    /// Returns `G g Gᵀ`, with a row for each input and a column for each output.
    fn transformed(self, weight: &[f32]) -> Result<Planes> {
        let Shape { cpu, inputs, outputs, .. } = self.0;
        let mut planes = Planes::new(inputs, outputs)?;
        let mut kernels = FloatsMut::scratch(inputs * 9 * planes.stride)?;
        copy_rows(cpu, Matrix::new(weight, inputs * 9).transposed(), &mut kernels, |row| row * planes.stride);
        dispatch!(cpu, planes.set_from_kernels::<V>(&kernels));
        Ok(planes)
    }

    fn convolve(
        self,
        source: &Source,
        weights: &Planes,
        target: Image,
        bias: Option<&[f32]>,
    ) -> Result<FloatsMut> {
        let Shape { cpu, rows, .. } = self.0;
        let tiles = Tiles::new(target);
        let no_bias = vec![0.0; target[2]];
        let at_once = (source.image[2] * target[2] / WEIGHTS_PER_TILE)
            .next_multiple_of(6)
            .clamp(FEWEST_TILES_AT_ONCE, TILES_AT_ONCE);
        let mut result = self.0.empty(target)?;
        let mut inputs = Planes::new(at_once, source.image[2])?;
        let mut products = Planes::new(at_once, target[2])?;
        for some in split_range(0..tiles.count(rows), at_once) {
            dispatch!(cpu, source.transform::<V, 4>(tiles, some.clone(), transform_input, &mut inputs));
            let later = [
                tiles.lines(some.clone(), &result, target),
                tiles.lines(some.end..some.end + at_once, source.values, source.image),
            ];
            let mut prefetcher = Prefetcher { later, ..Prefetcher::default() };
            for place in 0..PLACES {
                let left = inputs.get(place, some.len());
                let stride = products.stride;
                let output = Output { values: products.get_mut(place), write: Write::Set, is_cached: true };
                multiply_unpacked(
                    cpu,
                    left,
                    weights.get(place, left.columns()),
                    output,
                    stride,
                    &mut prefetcher,
                );
            }
            dispatch!(
                cpu,
                products.to_pixels::<V>(tiles, some, bias.unwrap_or(&no_bias), target, &mut result)
            );
        }
        Ok(result)
    }
}
