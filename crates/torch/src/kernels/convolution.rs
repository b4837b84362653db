//! The convolution over images whose channels are last in memory.
//!
//! Pixels are grouped by which of the kernel's taps meet the image, and each group is one product without the others.
//! So no padding is multiplied, which is over half of the work on the smallest maps of a ResNet.

use std::collections::BTreeMap;
use std::ops::Range;

use tch::Tensor;

use super::copy::copy_rows;
use super::cpu::Cpu;
use super::function::attach;
use super::rows::{column_sums, float_tensor, split_range};
use super::tile::{self, Panels, Terms, panel_width};
use crate::autograd::Saved;
use crate::matrix::{Matrix, Write};
use crate::memory::{Floats, FloatsMut};
use epochflow_core::Result;

/// The dimensions of `[rows, channels, height, width]`, from the outermost in memory.
pub(super) const CHANNELS_LAST: [i64; 4] = [0, 2, 3, 1];
/// The floats of the output's gradient that stay in the first-level cache while a weight's gradient is summed.
const CHUNK_FLOATS: usize = 6 << 10;

/// How a kernel moves over an image, down and across.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub stride: [i64; 2],
    pub padding: [i64; 2],
    pub dilation: [i64; 2],
}

impl Window {
    /// Returns `None` for settings that the reference has an error for.
    pub(super) fn axes(self, image: [i64; 2], kernel: [i64; 2]) -> Option<[Axis; 2]> {
        let [down, across] = [0, 1].map(|at| {
            let (stride, padding, dilation) = (self.stride[at], self.padding[at], self.dilation[at]);
            let is_valid =
                [kernel[at], stride, dilation, padding + 1].iter().all(|size| (1..1 << 20).contains(size));
            let room = is_valid
                .then(|| image[at] + 2 * padding - dilation * (kernel[at] - 1) - 1)
                .filter(|&room| room >= 0)?;
            let [inputs, outputs, taps, stride, padding, dilation] =
                [image[at], room / stride + 1, kernel[at], stride, padding, dilation]
                    .map(|size| size as usize);
            Some(Axis { inputs, outputs, taps, stride, padding, dilation })
        });
        Some([down?, across?])
    }
}

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) taps: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

impl Axis {
    /// Returns the input that a tap joins to an output.
    pub(super) fn input(self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap * self.dilation)
            .checked_sub(self.padding)
            .filter(|&input| input < self.inputs)
    }

    fn output(self, input: usize, tap: usize) -> Option<usize> {
        let moved = (input + self.padding).checked_sub(tap * self.dilation)?;
        Some(moved / self.stride).filter(|&output| moved % self.stride == 0 && output < self.outputs)
    }
}

fn reference(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    window: Window,
    groups: i64,
) -> Result<Tensor> {
    let channels_last = input.f_permute(CHANNELS_LAST)?.f_contiguous()?.f_permute([0, 3, 1, 2])?;
    Ok(channels_last.f_conv2d(weight, bias, window.stride, window.padding, window.dilation, groups)?)
}

/// PyTorch's `conv2d` of `[rows, channels, height, width]`. In memory the channels of its result are last.
pub fn conv2d(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    window: Window,
    groups: i64,
) -> Result<Tensor> {
    // oneDNN divides a convolution among threads, which ours does not.
    let cpu = Cpu::taking([input, weight].into_iter().chain(bias))
        .filter(|_| groups == 1 && tch::get_num_threads() == 1);
    let Some(shape) = cpu.and_then(|cpu| Shape::new(cpu, [input, weight], bias, window)) else {
        return reference(input, weight, bias, window, groups);
    };
    let saved =
        [Saved::new(&input.f_detach()?.f_permute(CHANNELS_LAST)?.f_contiguous()?)?, Saved::new(weight)?];
    let shift = bias.map(Floats::of).transpose()?;
    let output = shape.forward(&saved[0].floats()?, &saved[1].floats()?, shift.as_deref())?;
    attach(
        output.into_tensor(),
        [Some(input), Some(weight), bias],
        move |inputs| reference(&inputs[0], &inputs[1], inputs.get(2), window, groups),
        move |gradient, wanted| {
            let gradient = Floats::of(&gradient.f_permute(CHANNELS_LAST)?)?;
            let d_input = wanted[0].then(|| shape.input_gradient(&gradient, &saved[1].floats()?));
            let d_weight = wanted[1].then(|| shape.weight_gradient(&gradient, &saved[0].floats()?));
            let d_bias = wanted[2].then(|| float_tensor(&column_sums(shape.cpu, &gradient, shape.outputs)));
            Ok([d_input.transpose()?, d_weight.transpose()?, d_bias.transpose()?])
        },
    )
}

/// Pixels of a target image that the same taps join to a source image.
struct Group {
    /// Each tap, and the offset of its source from a pixel's first.
    taps: Vec<(usize, usize)>,
    /// The offset of each pixel's first source, and its own.
    pixels: Vec<[usize; 2]>,
}

/// The sizes of an image: its height, width and channels.
type Image = [usize; 3];

#[derive(Clone, Copy)]
struct Shape {
    cpu: Cpu,
    rows: usize,
    inputs: usize,
    outputs: usize,
    axes: [Axis; 2],
}

impl Shape {
    fn new(cpu: Cpu, [input, weight]: [&Tensor; 2], bias: Option<&Tensor>, window: Window) -> Option<Self> {
        let (rows, channels, height, width) = input.size4().ok()?;
        let (outputs, inputs, down, across) = weight.size4().ok()?;
        let axes = window.axes([height, width], [down, across])?;
        // With little padding to skip, libtorch is faster for a kernel of one tap, and with AVX2 for a deep and large map.
        let pays =
            down * across > 1 && (cpu.has_avx512() || inputs < 32 || axes[0].outputs * axes[1].outputs <= 64);
        let fits = channels == inputs && pays && bias.is_none_or(|bias| bias.size() == [outputs]);
        fits.then_some(Self {
            cpu,
            rows: rows as usize,
            inputs: inputs as usize,
            outputs: outputs as usize,
            axes,
        })
    }

    fn taps(self) -> usize {
        self.axes[0].taps * self.axes[1].taps
    }

    fn input_image(self) -> Image {
        [self.axes[0].inputs, self.axes[1].inputs, self.inputs]
    }

    fn output_image(self) -> Image {
        [self.axes[0].outputs, self.axes[1].outputs, self.outputs]
    }

    fn empty(self, [height, width, channels]: Image) -> Result<FloatsMut> {
        FloatsMut::permuted(&[self.rows, channels, height, width].map(|size| size as i64), &CHANNELS_LAST)
    }

    /// Returns the floats in a row of a panel, for so many channels in all.
    fn panel_width(self, channels: usize) -> usize {
        panel_width(self.cpu).min(channels.next_multiple_of(self.cpu.lanes()))
    }

    /// `source_of` gives the place in the source that a tap joins to a place in the target.
    fn groups(
        self,
        source: Image,
        target: Image,
        source_of: fn(Axis, usize, usize) -> Option<usize>,
    ) -> Vec<Group> {
        let [down, across] = [0, 1].map(|at| {
            let axis = self.axes[at];
            let mut by_taps = BTreeMap::<Vec<_>, Vec<_>>::new();
            for place in 0..target[at] {
                let taps = || (0..axis.taps).filter_map(move |tap| Some((tap, source_of(axis, place, tap)?)));
                let first = taps().map(|(_, source)| source).min().unwrap_or(0);
                by_taps
                    .entry(taps().map(|(tap, source)| (tap, source - first)).collect())
                    .or_default()
                    .push((first, place));
            }
            by_taps
        });
        let offset = |[height, width, channels]: Image, row: usize, y: usize, x: usize| {
            ((row * height + y) * width + x) * channels
        };
        let mut groups = Vec::new();
        for ((taps_down, lines), (taps_across, columns)) in
            down.iter().flat_map(|down| across.iter().map(move |across| (down, across)))
        {
            let mut group = Group {
                taps: Vec::new(),
                pixels: Vec::with_capacity(self.rows * lines.len() * columns.len()),
            };
            for &(tap_down, y) in taps_down {
                group.taps.extend(
                    taps_across
                        .iter()
                        .map(|&(tap, x)| (tap_down * self.axes[1].taps + tap, offset(source, 0, y, x))),
                );
            }
            for &(from_y, y) in lines {
                group.pixels.extend(
                    columns
                        .iter()
                        .map(|&(from_x, x)| [offset(source, 0, from_y, from_x), offset(target, 0, y, x)]),
                );
            }
            let (first_row, steps) =
                (group.pixels.clone(), [source, target].map(|image| offset(image, 1, 0, 0)));
            for row in 1..self.rows {
                group
                    .pixels
                    .extend(first_row.iter().map(|&[from, to]| [from + row * steps[0], to + row * steps[1]]));
            }
            groups.push(group);
        }
        groups
    }

    /// Computes an image from another. `pack` fills a panel for some of its channels, with a row for each tap and, within
    /// that, each channel of the source.
    fn convolve(
        self,
        (values, source): (&[f32], Image),
        target: Image,
        source_of: fn(Axis, usize, usize) -> Option<usize>,
        pack: impl Fn(Range<usize>, &mut [f32]),
        write: Write,
    ) -> Result<FloatsMut> {
        let (depth, width) = (source[2], self.panel_width(target[2]));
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
        for channels in split_range(0..target[2], width) {
            pack(channels.clone(), &mut panel);
            let right = Panels { values: &panel, columns: channels.len(), stride: 0 };
            for (group, terms) in groups.iter().zip(&terms) {
                let result = &mut result[channels.start..];
                tile::multiply(
                    self.cpu,
                    values,
                    &group.pixels,
                    terms,
                    right,
                    result,
                    write.for_columns(channels.start),
                );
            }
        }
        Ok(result)
    }

    fn forward(self, input: &[f32], weight: &[f32], bias: Option<&[f32]>) -> Result<FloatsMut> {
        let (taps, width) = (self.taps(), self.panel_width(self.outputs));
        let weight = Matrix::new(weight, self.inputs * taps).transposed();
        let places: Vec<_> = (0..self.inputs)
            .flat_map(|input| (0..taps).map(move |tap| (tap * self.inputs + input) * width))
            .collect();
        let pack = |outputs, panel: &mut [f32]| {
            copy_rows(self.cpu, weight.block(0..places.len(), outputs), panel, |row| places[row])
        };
        self.convolve(
            (input, self.input_image()),
            self.output_image(),
            Axis::input,
            pack,
            bias.map_or(Write::Set, Write::Bias),
        )
    }

    fn input_gradient(self, gradient: &[f32], weight: &[f32]) -> Result<Tensor> {
        let (taps, width) = (self.taps(), self.panel_width(self.inputs));
        let pack = |inputs: Range<usize>, panel: &mut [f32]| {
            for (output, kernels) in weight.chunks(self.inputs * taps).enumerate() {
                let kernels = Matrix::new(&kernels[inputs.start * taps..inputs.end * taps], taps);
                copy_rows(self.cpu, kernels.transposed(), panel, |tap| (tap * self.outputs + output) * width);
            }
        };
        Ok(self
            .convolve((gradient, self.output_image()), self.input_image(), Axis::output, pack, Write::Set)?
            .into_tensor())
    }

    fn weight_gradient(self, gradient: &[f32], input: &[f32]) -> Result<Tensor> {
        let Self { cpu, inputs, outputs, axes: [down, across], .. } = self;
        let (taps, width) = (self.taps(), self.panel_width(outputs));
        let groups = self.groups(self.input_image(), self.output_image(), Axis::input);
        let rows_of = |group: &Group| -> Vec<_> {
            let rows = |&(tap, offset): &(usize, usize)| {
                (0..inputs).map(move |input| [offset + input, (input * taps + tap) * width])
            };
            group.taps.iter().flat_map(rows).collect()
        };
        let rows: Vec<_> = groups.iter().map(rows_of).collect();
        let mut result =
            FloatsMut::empty(&[outputs, inputs, down.taps, across.taps].map(|size| size as i64))?;
        let mut sums = FloatsMut::scratch(inputs * taps * width)?;
        let mut chunk = FloatsMut::scratch(CHUNK_FLOATS)?;
        for (channels, result) in split_range(0..outputs, width).zip(result.chunks_mut(width * inputs * taps))
        {
            sums.fill(0.0);
            for (group, rows) in groups.iter().zip(&rows) {
                let count = group.pixels.len();
                for pixels in group.pixels.chunks(count.div_ceil(count.div_ceil(CHUNK_FLOATS / width))) {
                    let (terms, values) = if width == outputs {
                        (pixels.to_vec(), gradient)
                    } else {
                        for (&[_, own], copy) in pixels.iter().zip(chunk.chunks_mut(width)) {
                            copy[..channels.len()].copy_from_slice(&gradient[own..][channels.clone()]);
                        }
                        (
                            pixels.iter().enumerate().map(|(at, &[first, _])| [first, at * width]).collect(),
                            &chunk[..],
                        )
                    };
                    let terms = Terms::new(terms);
                    let right = Panels { values, columns: channels.len(), stride: 0 };
                    tile::multiply(cpu, input, rows, &terms, right, &mut sums, Write::Add);
                }
            }
            let sums = Matrix::new(&sums, width).transposed();
            copy_rows(cpu, sums.block(0..channels.len(), 0..inputs * taps), result, |output| {
                output * inputs * taps
            });
        }
        Ok(result.into_tensor())
    }
}
