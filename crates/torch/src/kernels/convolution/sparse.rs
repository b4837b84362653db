//! A convolution's backward pass where the output's gradient is mostly zeros, as it is before a max pooling.
//!
//! A part of one output pixel's inputs stays in registers, and meets the weights of only those channels that have a
//! gradient at that pixel.

use std::ops::Range;

use tch::Tensor;

use super::groups::{Group, floats_of};
use super::shape::Shape;
use crate::flat::ALIGNMENT;
use crate::kernels::copy::copy_rows;
use crate::kernels::cpu::dispatch;
use crate::kernels::rows::split_range;
use crate::kernels::sparse::density;
use crate::kernels::vector::{Vector, starts};
use crate::kernels::window::Axis;
use crate::matrix::Matrix;
use crate::memory::FloatsMut;
use epochflow_core::Result;

/// The vectors in a part, which take 13 of AVX2's 16 registers.
const PART: usize = 13;
/// The highest share of non-zeros at which this is faster than the dense kernel.
const DENSEST: f64 = 0.25;
/// With more outputs, the weights of a part outgrow the nearest caches.
const OUTPUTS: Range<usize> = 16..129;
/// Each group of pixels has its weights copied, which fewer pixels do not pay for.
const FEWEST_PIXELS: usize = 256;
/// So many pixels stay in the cache for all their parts, and are few enough to be summed in `f32`.
const PIXELS_AT_ONCE: usize = 1 << 11;

/// The non-zeros of an output's gradient, pixel by pixel.
pub(super) struct SparseGradient {
    shape: Shape,
    groups: Vec<SparseGroup>,
    values: FloatsMut,
    /// Each value's channel, as the bits of an integer.
    channels: FloatsMut,
}

struct SparseGroup {
    taps: Vec<(usize, usize)>,
    pixels: Vec<Pixel>,
}

/// A pixel that has non-zeros: the offset of its first input, and their range.
type Pixel = (usize, Range<usize>);

impl SparseGroup {
    /// `ends` has the number of non-zeros before each pixel, and then that of all.
    fn new(shape: Shape, group: Group, ends: &[usize]) -> Self {
        let mut pixels = Vec::new();
        for images in split_range(0..shape.rows, shape.images_at_once()) {
            let input = floats_of(&images, shape.input_image()).start;
            let output = floats_of(&images, shape.output_image()).start;
            for &[first, own] in group.pixels(images.len()) {
                let pixel = (output + own) / shape.outputs;
                if ends[pixel] < ends[pixel + 1] {
                    pixels.push((input + first, ends[pixel]..ends[pixel + 1]));
                }
            }
        }
        Self { taps: group.taps, pixels }
    }
}

/// Up to [`PART`] vectors of a pixel's inputs. Each has its offset in the image, and in a [reordered](Shape::by_taps) kernel.
type Part<'a> = &'a [[usize; 2]];

impl SparseGradient {
    /// Returns `None` where the dense kernel is faster.
    pub(super) fn new(shape: Shape, gradient: &[f32]) -> Result<Option<Self>> {
        let Shape { cpu, inputs, outputs, .. } = shape;
        let fits = inputs % cpu.lanes() == 0 && OUTPUTS.contains(&outputs);
        if !fits || density(Matrix::new(gradient, outputs)) > DENSEST {
            return Ok(None);
        }
        let groups = shape.groups(shape.input_image(), shape.output_image(), Axis::input);
        if gradient.len() / outputs < FEWEST_PIXELS * groups.len() {
            return Ok(None);
        }
        let room = || FloatsMut::scratch(gradient.len() + ALIGNMENT);
        let mut sparse = Self { shape, groups: Vec::new(), values: room()?, channels: room()? };
        let ends = dispatch!(cpu, sparse.fill::<V>(gradient));
        sparse.groups = groups.into_iter().map(|group| SparseGroup::new(shape, group, &ends)).collect();
        Ok(Some(sparse))
    }

    /// Returns the number of non-zeros before each pixel, and then that of all.
    #[inline(always)]
    fn fill<V: Vector>(&mut self, gradient: &[f32]) -> Vec<usize> {
        let mut ends = vec![0];
        let all_channels: Vec<_> = (0..self.shape.outputs as u32).map(f32::from_bits).collect();
        let mut len = 0;
        for pixel in gradient.chunks_exact(all_channels.len()) {
            for at in starts::<V>(pixel.len()) {
                let (values, channels, count) = V::load(&pixel[at..]).compress(V::load(&all_channels[at..]));
                values.store(&mut self.values[len..]);
                channels.store(&mut self.channels[len..]);
                len += count;
            }
            ends.push(len);
        }
        ends
    }

    pub(super) fn input_gradient(&self, weight: &[f32]) -> Result<Tensor> {
        let Shape { cpu, inputs, .. } = self.shape;
        let len = self.shape.taps() * inputs;
        let kernels = self.shape.by_taps(weight)?;
        let mut result = self.shape.empty(self.shape.input_image())?;
        result.fill(0.0);
        self.for_each_part(|pixels, part, packed| {
            for (kernel, packed) in kernels.chunks(len).zip(packed.chunks_mut(PART * cpu.lanes())) {
                for (&[_, at], vector) in part.iter().zip(packed.chunks_mut(cpu.lanes())) {
                    vector.copy_from_slice(&kernel[at..][..cpu.lanes()]);
                }
            }
            dispatch!(cpu, self.add_to_images::<V>(pixels, part, packed, &mut result));
        })?;
        Ok(result.into_tensor())
    }

    pub(super) fn weight_gradient(&self, input: &[f32]) -> Result<Tensor> {
        let Shape { cpu, inputs, outputs, .. } = self.shape;
        let len = self.shape.taps() * inputs;
        let mut kernels = vec![0.0; outputs * len];
        self.for_each_part(|pixels, part, packed| {
            dispatch!(cpu, self.add_to_weights::<V>(pixels, part, input, packed));
            for (kernel, packed) in kernels.chunks_mut(len).zip(packed.chunks(PART * cpu.lanes())) {
                for (&[_, at], vector) in part.iter().zip(packed.chunks(cpu.lanes())) {
                    kernel[at..].iter_mut().zip(vector).for_each(|(total, sum)| *total += sum);
                }
            }
        })?;
        let mut result = self.shape.empty_weight()?;
        for (kernel, own) in kernels.chunks(len).zip(result.chunks_mut(len)) {
            copy_rows(cpu, Matrix::new(kernel, inputs).transposed(), own, |input| input * self.shape.taps());
        }
        Ok(result.into_tensor())
    }

    /// `work` also gets [`PART`] vectors of zeros for each output.
    fn for_each_part(&self, mut work: impl FnMut(&[Pixel], Part, &mut [f32])) -> Result<()> {
        let Shape { cpu, inputs, outputs, .. } = self.shape;
        let mut packed = FloatsMut::scratch(outputs * PART * cpu.lanes())?;
        for group in &self.groups {
            let vectors = |&(tap, offset): &(usize, usize)| {
                (0..inputs)
                    .step_by(cpu.lanes())
                    .map(move |channel| [offset + channel, tap * inputs + channel])
            };
            let vectors: Vec<_> = group.taps.iter().flat_map(vectors).collect();
            for pixels in group.pixels.chunks(PIXELS_AT_ONCE) {
                for part in vectors.chunks(PART) {
                    packed.fill(0.0);
                    work(pixels, part, &mut packed);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn add_to_images<V: Vector>(&self, pixels: &[Pixel], part: Part, packed: &[f32], images: &mut [f32]) {
        for (first, entries) in pixels.iter().cloned() {
            let mut sums = [V::zero(); PART];
            for (&value, channel) in self.values[entries.clone()].iter().zip(&self.channels[entries]) {
                let weights = &packed[channel.to_bits() as usize * PART * V::LANES..][..PART * V::LANES];
                for (at, sum) in sums.iter_mut().enumerate() {
                    *sum = V::splat(value).mul_add(V::load(&weights[at * V::LANES..]), *sum);
                }
            }
            for (at, sum) in sums.iter().enumerate() {
                if let Some([offset, _]) = part.get(at) {
                    sum.add_to(&mut images[first + offset..][..V::LANES]);
                }
            }
        }
    }

    #[inline(always)]
    fn add_to_weights<V: Vector>(&self, pixels: &[Pixel], part: Part, images: &[f32], packed: &mut [f32]) {
        for (first, entries) in pixels.iter().cloned() {
            let mut inputs = [V::zero(); PART];
            for (at, input) in inputs.iter_mut().enumerate() {
                if let Some([offset, _]) = part.get(at) {
                    *input = V::load(&images[first + offset..][..V::LANES]);
                }
            }
            for (&value, channel) in self.values[entries.clone()].iter().zip(&self.channels[entries]) {
                let sums = &mut packed[channel.to_bits() as usize * PART * V::LANES..][..PART * V::LANES];
                for (input, sum) in inputs.iter().zip(sums.chunks_exact_mut(V::LANES)) {
                    V::splat(value).mul_add(*input, V::load(sum)).store(sum);
                }
            }
        }
    }
}

impl Shape {
    /// Returns each output's kernel with its channels last.
    fn by_taps(self, weight: &[f32]) -> Result<FloatsMut> {
        let len = self.taps() * self.inputs;
        let mut kernels = FloatsMut::scratch(weight.len())?;
        for (own, kernel) in weight.chunks(len).zip(kernels.chunks_mut(len)) {
            copy_rows(self.cpu, Matrix::new(own, self.taps()).transposed(), kernel, |tap| tap * self.inputs);
        }
        Ok(kernels)
    }
}
