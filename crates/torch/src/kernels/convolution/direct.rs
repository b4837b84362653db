//! The convolution as products that read the image where it lies.
//!
//! Each group of pixels is one product without its padding, which is over half of the work on the smallest maps of a
//! ResNet.

use std::ops::Range;

use tch::Tensor;

use super::groups::{Group, floats_of};
use super::shape::{Image, Shape};
use crate::kernels::copy::copy_rows;
use crate::kernels::prefetch::{Lines, Prefetcher};
use crate::kernels::rows::{split_evenly, split_range};
use crate::kernels::tile::{self, Output, Panels, Terms, packed_width};
use crate::kernels::window::Axis;
use crate::matrix::{Matrix, Write};
use crate::memory::FloatsMut;
use epochflow_core::Result;

/// The floats of the output's gradient that stay in the first-level cache while a weight's gradient is summed.
const CHUNK_FLOATS: usize = 6 << 10;

/// Returns the cache lines of the images that follow, or of as many as there are.
fn lines_after(images: &Range<usize>, image: Image, values: &[f32]) -> Lines {
    let floats = floats_of(images, image);
    Lines::of_slice(&values[floats.end..values.len().min(floats.end + floats.len())])
}

impl Shape {
    /// With little padding to skip, libtorch is faster for a kernel of one tap, and with AVX2 for a deep and large map.
    pub(super) fn direct_pays(self) -> bool {
        let pixels = self.axes[0].outputs * self.axes[1].outputs;
        self.taps() > 1 && (self.cpu.has_avx512() || self.inputs < 32 || pixels <= 64)
    }

    /// Returns how many of `channels` are taken at once, so that their weights and the next ones fit the cache.
    fn block_depth(self, channels: usize, width: usize) -> usize {
        let most = self.cpu.cached_floats() / (2 * self.taps() * width);
        let divides = |depth: &usize| {
            *depth == channels || (depth.is_multiple_of(16) && channels.is_multiple_of(*depth))
        };
        (1..=most.min(channels)).rev().find(divides).unwrap_or(channels)
    }

    /// Computes an image from another.
    ///
    /// `weights` returns the weights between some channels of the source and some of the target. `pack` makes a panel
    /// of those, with a row for each tap and, within that, each channel of the source.
    fn convolve<'a>(
        self,
        (values, source): (&[f32], Image),
        target: Image,
        source_of: fn(Axis, usize, usize) -> Option<usize>,
        weights: impl Fn(Range<usize>, Range<usize>) -> Matrix<'a>,
        pack: impl Fn(Matrix, &mut [f32]),
        write: Write,
    ) -> Result<FloatsMut> {
        let width = packed_width(self.cpu, target[2]);
        let depth = self.block_depth(source[2], width);
        let groups = self.groups(source, target, source_of);
        let terms_of = |group: &Group| {
            let mut terms = Vec::with_capacity(group.taps.len() * depth);
            for &(tap, offset) in &group.taps {
                terms.extend((0..depth).map(|channel| [offset + channel, (tap * depth + channel) * width]));
            }
            Terms::new(terms)
        };
        let terms: Vec<_> = groups.iter().map(terms_of).collect();
        let mut result = self.empty(target)?;
        let mut panel = FloatsMut::scratch(self.taps() * depth * width)?;
        let mut prefetcher = Prefetcher::default();
        let mut blocks = channel_blocks([source[2], target[2]], [depth, width]).peekable();
        while let Some([from, to]) = blocks.next() {
            pack(weights(from.clone(), to.clone()), &mut panel);
            let next = blocks.peek().cloned();
            prefetcher.soon = next.map(|[from, to]| Lines::of(weights(from, to))).unwrap_or_default();
            let right = Panels { values: &panel, columns: to.len(), stride: 0 };
            let write = if from.start == 0 { write.for_columns(to.start) } else { Write::Add };
            for images in split_range(0..self.rows, self.images_at_once()) {
                prefetcher.later[0] = lines_after(&images, source, values);
                let left = &values[floats_of(&images, source)][from.start..];
                let result = &mut result[floats_of(&images, target)][to.start..];
                for (group, terms) in groups.iter().zip(&terms) {
                    let output = Output { values: result, write, is_cached: false };
                    tile::multiply(
                        self.cpu,
                        left,
                        group.pixels(images.len()),
                        terms,
                        right,
                        output,
                        &mut prefetcher,
                    );
                }
            }
        }
        Ok(result)
    }

    /// Returns a block of the weight, with a row for each output and, within that, a kernel for each input.
    fn weights(self, weight: &[f32], inputs: Range<usize>, outputs: Range<usize>) -> Matrix<'_> {
        let taps = self.taps();
        Matrix::new(weight, self.inputs * taps).block(outputs, inputs.start * taps..inputs.end * taps)
    }

    pub(super) fn forward(self, input: &[f32], weight: &[f32], bias: Option<&[f32]>) -> Result<FloatsMut> {
        let taps = self.taps();
        let width = packed_width(self.cpu, self.outputs);
        let depth = self.block_depth(self.inputs, width);
        let places: Vec<_> =
            (0..depth).flat_map(|input| (0..taps).map(move |tap| (tap * depth + input) * width)).collect();
        self.convolve(
            (input, self.input_image()),
            self.output_image(),
            Axis::input,
            |inputs, outputs| self.weights(weight, inputs, outputs),
            |block, panel| copy_rows(self.cpu, block.transposed(), panel, |row| places[row]),
            bias.map_or(Write::Set, Write::Bias),
        )
    }

    pub(super) fn input_gradient(self, gradient: &[f32], weight: &[f32]) -> Result<Tensor> {
        let width = packed_width(self.cpu, self.inputs);
        let pack = |block: Matrix, panel: &mut [f32]| {
            for output in 0..block.rows() {
                let kernels = Matrix::new(block.row(output), self.taps());
                copy_rows(self.cpu, kernels.transposed(), panel, |tap| (tap * block.rows() + output) * width);
            }
        };
        let weights = |outputs, inputs| self.weights(weight, inputs, outputs);
        let source = (gradient, self.output_image());
        Ok(self.convolve(source, self.input_image(), Axis::output, weights, pack, Write::Set)?.into_tensor())
    }

    pub(super) fn weight_gradient(self, gradient: &[f32], input: &[f32]) -> Result<Tensor> {
        let Self { cpu, inputs, outputs, .. } = self;
        let taps = self.taps();
        let width = packed_width(self.cpu, outputs);
        let depth = self.block_depth(inputs, width);
        let groups = self.groups(self.input_image(), self.output_image(), Axis::input);
        let rows_of = |group: &Group| -> Vec<_> {
            let rows = |&(tap, offset): &(usize, usize)| {
                (0..depth).map(move |input| [offset + input, (input * taps + tap) * width])
            };
            group.taps.iter().flat_map(rows).collect()
        };
        let rows: Vec<_> = groups.iter().map(rows_of).collect();
        let mut result = self.empty_weight()?;
        let mut sums = FloatsMut::scratch(depth * taps * width)?;
        let mut chunk = FloatsMut::scratch(CHUNK_FLOATS)?;
        let mut prefetcher = Prefetcher::default();
        for [from, to] in channel_blocks([inputs, outputs], [depth, width]) {
            sums.fill(0.0);
            prefetcher.soon = Lines::of(self.weights(&result, from.clone(), to.clone()));
            for images in split_range(0..self.rows, self.images_at_once()) {
                prefetcher.later = [
                    lines_after(&images, self.input_image(), input),
                    lines_after(&images, self.output_image(), gradient),
                ];
                let left = &input[floats_of(&images, self.input_image())][from.start..];
                let gradient = &gradient[floats_of(&images, self.output_image())];
                for (group, rows) in groups.iter().zip(&rows) {
                    let pixels = group.pixels(images.len());
                    for some in split_evenly(0..pixels.len(), CHUNK_FLOATS / width, 1) {
                        let (terms, values) = match width == outputs {
                            true => (pixels[some].to_vec(), gradient),
                            false => (gather(&pixels[some], gradient, &to, &mut chunk, width), &chunk[..]),
                        };
                        let right = Panels { values, columns: to.len(), stride: 0 };
                        let output = Output { values: &mut sums, write: Write::Add, is_cached: true };
                        tile::multiply(cpu, left, rows, &Terms::new(terms), right, output, &mut prefetcher);
                    }
                }
            }
            let sums = Matrix::new(&sums, width).transposed().block(0..to.len(), 0..depth * taps);
            copy_rows(cpu, sums, &mut result, |output| ((to.start + output) * inputs + from.start) * taps);
        }
        Ok(result.into_tensor())
    }
}

/// Returns each pair of some of a source's channels and some of a target's. The source's change fastest.
fn channel_blocks(
    [source, target]: [usize; 2],
    [depth, width]: [usize; 2],
) -> impl Iterator<Item = [Range<usize>; 2]> {
    split_range(0..target, width)
        .flat_map(move |to| split_range(0..source, depth).map(move |from| [from, to.clone()]))
}

/// Copies some channels of these pixels into rows of `width`, and returns the pixels with their offsets in the copy.
fn gather(
    pixels: &[[usize; 2]],
    image: &[f32],
    channels: &Range<usize>,
    copy: &mut [f32],
    width: usize,
) -> Vec<[usize; 2]> {
    for (&[_, own], row) in pixels.iter().zip(copy.chunks_mut(width)) {
        row[..channels.len()].copy_from_slice(&image[own..][channels.clone()]);
    }
    pixels.iter().enumerate().map(|(at, &[first, _])| [first, at * width]).collect()
}
