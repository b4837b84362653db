//! Winograd's transforms between pixels or kernels and the 16 places of a tile.

use std::ops::Range;

use crate::flat::ALIGNMENT;
use crate::kernels::convolution::shape::Image;
use crate::kernels::prefetch::Lines;
use crate::kernels::vector::{Vector, starts};
use crate::matrix::Matrix;
use crate::memory::FloatsMut;
use epochflow_core::Result;

pub(super) const PLACES: usize = 16;

/// The tiles of 2 × 2 pixels that cover each image, numbered through all images.
#[derive(Clone, Copy)]
pub(super) struct Tiles {
    down: usize,
    across: usize,
}

impl Tiles {
    pub(super) fn new([height, width, _]: Image) -> Self {
        Self { down: height.div_ceil(2), across: width.div_ceil(2) }
    }

    pub(super) fn count(self, images: usize) -> usize {
        images * self.down * self.across
    }

    /// Returns a tile's image, and its first pixel's row and column.
    #[inline(always)]
    fn corner(self, tile: usize) -> [usize; 3] {
        let row = tile / self.across;
        [row / self.down, row % self.down * 2, tile % self.across * 2]
    }

    /// Returns roughly the cache lines that some tiles cover in `values`.
    pub(super) fn lines(
        self,
        tiles: Range<usize>,
        values: &[f32],
        [height, width, channels]: Image,
    ) -> Lines {
        let [start, end] = [(tiles.start, 0), (tiles.end - 1, 3)].map(|(tile, rows)| {
            let [image, y, _] = self.corner(tile);
            values.len().min((image * height + y + rows) * width * channels)
        });
        Lines::of_slice(&values[start.min(end)..end])
    }
}

/// Images with zeros around them.
pub(super) struct Source<'a> {
    pub(super) values: &'a [f32],
    pub(super) image: Image,
    pub(super) padding: [usize; 2],
    zeros: Vec<f32>,
}

impl<'a> Source<'a> {
    pub(super) fn new(values: &'a [f32], image: Image, padding: [usize; 2]) -> Self {
        Self { values, image, padding, zeros: vec![0.0; image[2]] }
    }

    /// Transforms the `SIDE` × `SIDE` pixels from each tile's corner into a row of `planes`.
    #[inline(always)]
    pub(super) fn transform<V: Vector, const SIDE: usize>(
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
pub(super) struct Planes {
    pub(super) values: FloatsMut,
    pub(super) shape: [usize; 2],
    /// Both rows and planes lie an odd number of cache lines apart, so that they do not evict one another.
    pub(super) stride: usize,
    plane_len: usize,
}

impl Planes {
    pub(super) fn new(rows: usize, columns: usize) -> Result<Self> {
        let stride = columns | ALIGNMENT;
        let plane_len = (rows * stride) | ALIGNMENT;
        Ok(Self {
            values: FloatsMut::scratch(PLACES * plane_len)?,
            shape: [rows, columns],
            stride,
            plane_len,
        })
    }

    pub(super) fn get(&self, place: usize, rows: usize) -> Matrix<'_> {
        Matrix {
            values: &self.values[place * self.plane_len..],
            shape: [rows, self.shape[1]],
            strides: [self.stride, 1],
        }
    }

    pub(super) fn get_mut(&mut self, place: usize) -> &mut [f32] {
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
    pub(super) fn set_from_kernels<V: Vector>(&mut self, kernels: &[f32]) {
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
    pub(super) fn to_kernels<V: Vector>(&self, kernels: &mut [f32]) {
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
    pub(super) fn to_pixels<V: Vector>(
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
pub(super) fn transform_input<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 4] {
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
pub(super) fn output_gradient<V: Vector>([a, b]: [V; 2]) -> [V; 4] {
    [a, a + b, a - b, V::zero() - b]
}
