//! The 3 × 3 convolution by Winograd's F(2 × 2, 3 × 3), which takes 16 multiplications for four pixels in the place of 36.
//!
//! In the notation of Lavin and Gray, a tile of the output is `Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A`, for a kernel `g` and 4 × 4
//! inputs `d`. Summed over the channels, each of the 16 places is one matrix product. The transforms only add and
//! halve, so the error is about that of the direct sum.

use std::ops::Range;

use tch::Tensor;

use super::shape::{Image, Shape};
use crate::flat::ALIGNMENT;
use crate::kernels::copy::copy_rows;
use crate::kernels::cpu::dispatch;
use crate::kernels::prefetch::{Lines, Prefetcher};
use crate::kernels::rows::split_range;
use crate::kernels::tile::{Output, multiply_unpacked};
use crate::kernels::vector::{Vector, starts};
use crate::matrix::{Matrix, Write};
use crate::memory::FloatsMut;
use epochflow_core::Result;

const PLACES: usize = 16;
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

/// The tiles of 2 × 2 pixels that cover each image, numbered through all images.
#[derive(Clone, Copy)]
struct Tiles {
    down: usize,
    across: usize,
}

impl Tiles {
    fn new([height, width, _]: Image) -> Self {
        Self { down: height.div_ceil(2), across: width.div_ceil(2) }
    }

    fn count(self, images: usize) -> usize {
        images * self.down * self.across
    }

    /// Returns a tile's image, and its first pixel's row and column.
    #[inline(always)]
    fn corner(self, tile: usize) -> [usize; 3] {
        let row = tile / self.across;
        [row / self.down, row % self.down * 2, tile % self.across * 2]
    }

    /// Returns roughly the cache lines that some tiles cover in `values`.
    fn lines(self, tiles: Range<usize>, values: &[f32], [height, width, channels]: Image) -> Lines {
        let [start, end] = [(tiles.start, 0), (tiles.end - 1, 3)].map(|(tile, rows)| {
            let [image, y, _] = self.corner(tile);
            values.len().min((image * height + y + rows) * width * channels)
        });
        Lines::of_slice(&values[start.min(end)..end])
    }
}

/// Images with zeros around them.
struct Source<'a> {
    values: &'a [f32],
    image: Image,
    padding: [usize; 2],
    zeros: Vec<f32>,
}

impl<'a> Source<'a> {
    fn new(values: &'a [f32], image: Image, padding: [usize; 2]) -> Self {
        Self { values, image, padding, zeros: vec![0.0; image[2]] }
    }

    /// Transforms the `SIDE` × `SIDE` pixels from each tile's corner into a row of `planes`.
    #[inline(always)]
    fn transform<V: Vector, const SIDE: usize>(
        &self,
        tiles: Tiles,
        some: Range<usize>,
        along: impl Fn([V; SIDE]) -> [V; 4],
        planes: &mut Planes,
    ) {
        let [height, width, channels] = self.image;
        for (row, tile) in some.enumerate() {
            let [image, top, left] = tiles.corner(tile);
            let mut pixels = [[&self.zeros[..channels]; SIDE]; SIDE];
            for (y, pixels) in (top..).zip(&mut pixels) {
                for (x, pixel) in (left..).zip(pixels) {
                    let [y, x] = [y.wrapping_sub(self.padding[0]), x.wrapping_sub(self.padding[1])];
                    if y < height && x < width {
                        *pixel = &self.values[((image * height + y) * width + x) * channels..][..channels];
                    }
                }
            }
            for at in starts::<V>(channels) {
                let square = separably(
                    #[inline(always)]
                    |y, x| V::load(&pixels[y][x][at..at + V::LANES]),
                    &along,
                );
                planes.store(row, at, square);
            }
        }
    }
}

/// A matrix for each of the 16 places.
struct Planes {
    values: FloatsMut,
    shape: [usize; 2],
    /// Both rows and planes lie an odd number of cache lines apart, so that they do not evict one another.
    stride: usize,
    plane_len: usize,
}

impl Planes {
    fn new(rows: usize, columns: usize) -> Result<Self> {
        let stride = columns | ALIGNMENT;
        let plane_len = (rows * stride) | ALIGNMENT;
        Ok(Self {
            values: FloatsMut::scratch(PLACES * plane_len)?,
            shape: [rows, columns],
            stride,
            plane_len,
        })
    }

    fn get(&self, place: usize, rows: usize) -> Matrix<'_> {
        Matrix {
            values: &self.values[place * self.plane_len..],
            shape: [rows, self.shape[1]],
            strides: [self.stride, 1],
        }
    }

    fn get_mut(&mut self, place: usize) -> &mut [f32] {
        &mut self.values[place * self.plane_len..][..self.plane_len]
    }

    #[inline(always)]
    fn load<V: Vector>(&self, row: usize, column: usize, place: usize) -> V {
        V::load(&self.values[place * self.plane_len + row * self.stride + column..][..V::LANES])
    }

    #[inline(always)]
    fn store<V: Vector>(&mut self, row: usize, column: usize, square: [[V; 4]; 4]) {
        let values = &mut self.values[row * self.stride + column..];
        for (place, vector) in square.as_flattened().iter().enumerate() {
            vector.store(&mut values[place * self.plane_len..][..V::LANES]);
        }
    }

    /// `kernels` has a row for each row here and, within that, each tap.
    #[inline(always)]
    fn set_from_kernels<V: Vector>(&mut self, kernels: &[f32]) {
        let stride = self.stride;
        for (row, taps) in kernels.chunks(9 * stride).enumerate() {
            for at in starts::<V>(self.shape[1]) {
                let square = separably(
                    #[inline(always)]
                    |y, x| V::load(&taps[(3 * y + x) * stride + at..]),
                    transform_kernel,
                );
                self.store(row, at, square);
            }
        }
    }

    /// The gradient of [`set_from_kernels`](Self::set_from_kernels).
    #[inline(always)]
    fn to_kernels<V: Vector>(&self, kernels: &mut [f32]) {
        for (row, taps) in kernels.chunks_mut(9 * self.stride).enumerate() {
            for at in starts::<V>(self.shape[1]) {
                let square = separably(
                    #[inline(always)]
                    |y, x| self.load::<V>(row, at, 4 * y + x),
                    kernel_gradient,
                );
                for (tap, vector) in square.as_flattened().iter().enumerate() {
                    vector.store(&mut taps[tap * self.stride + at..]);
                }
            }
        }
    }

    #[inline(always)]
    fn to_pixels<V: Vector>(
        &self,
        tiles: Tiles,
        some: Range<usize>,
        bias: &[f32],
        target: Image,
        result: &mut [f32],
    ) {
        let [height, width, channels] = target;
        for (row, tile) in some.enumerate() {
            let [image, top, left] = tiles.corner(tile);
            for at in starts::<V>(channels) {
                let square = separably(
                    #[inline(always)]
                    |y, x| self.load::<V>(row, at, 4 * y + x),
                    transform_output,
                );
                let bias = V::load(&bias[at..]);
                for (pixel, &vector) in square.as_flattened().iter().enumerate() {
                    let [y, x] = [top + pixel / 2, left + pixel % 2];
                    if y < height && x < width {
                        (vector + bias).store(
                            &mut result[((image * height + y) * width + x) * channels + at..][..V::LANES],
                        );
                    }
                }
            }
        }
    }
}

/// Applies a transform down the columns of a square, and then along its rows.
#[inline(always)]
#[expect(
    clippy::needless_range_loop,
    reason = "loops over constant ranges are unrolled, so the square stays in registers"
)]
fn separably<V: Vector, const FROM: usize, const TO: usize>(
    square: impl Fn(usize, usize) -> V,
    along: impl Fn([V; FROM]) -> [V; TO],
) -> [[V; TO]; TO] {
    let mut half = [[V::zero(); FROM]; TO];
    for x in 0..FROM {
        let mut column = [V::zero(); FROM];
        for y in 0..FROM {
            column[y] = square(y, x);
        }
        let column = along(column);
        for y in 0..TO {
            half[y][x] = column[y];
        }
    }
    let mut result = [[V::zero(); TO]; TO];
    for y in 0..TO {
        result[y] = along(half[y]);
    }
    result
}

/// Multiplies by `Bᵀ`.
#[inline(always)]
fn transform_input<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 4] {
    [a - c, b + c, c - b, b - d]
}

/// Multiplies by `G`.
#[inline(always)]
fn transform_kernel<V: Vector>([a, b, c]: [V; 3]) -> [V; 4] {
    [a, (a + c + b) * V::splat(0.5), (a + c - b) * V::splat(0.5), c]
}

/// Multiplies by `Gᵀ`.
#[inline(always)]
fn kernel_gradient<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 3] {
    let mean = (b + c) * V::splat(0.5);
    [a + mean, (b - c) * V::splat(0.5), mean + d]
}

/// Multiplies by `Aᵀ`.
#[inline(always)]
fn transform_output<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 2] {
    [a + b + c, b - c - d]
}

/// Multiplies by `A`.
#[inline(always)]
fn output_gradient<V: Vector>([a, b]: [V; 2]) -> [V; 4] {
    [a, a + b, a - b, V::zero() - b]
}
