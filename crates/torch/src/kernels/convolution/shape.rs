//! The sizes of a convolution that the kernels take.

use tch::Tensor;

use crate::kernels::cpu::Cpu;
use crate::kernels::window::{Axis, CHANNELS_LAST, Window};
use crate::memory::FloatsMut;
use epochflow_core::Result;

/// The sizes of an image: its height, width and channels.
pub(super) type Image = [usize; 3];

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) cpu: Cpu,
    pub(super) rows: usize,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) axes: [Axis; 2],
}

impl Shape {
    pub(super) fn new(
        cpu: Cpu,
        [input, weight]: [&Tensor; 2],
        bias: Option<&Tensor>,
        window: Window,
    ) -> Option<Self> {
        let (rows, channels, height, width) = input.size4().ok()?;
        let (outputs, inputs, down, across) = weight.size4().ok()?;
        let axes = window.axes([height, width], [down, across])?;
        let fits = channels == inputs && bias.is_none_or(|bias| bias.size() == [outputs]);
        fits.then_some(Self {
            cpu,
            rows: rows as usize,
            inputs: inputs as usize,
            outputs: outputs as usize,
            axes,
        })
    }

    pub(super) fn taps(self) -> usize {
        self.axes[0].taps * self.axes[1].taps
    }

    pub(super) fn input_image(self) -> Image {
        [self.axes[0].inputs, self.axes[1].inputs, self.inputs]
    }

    pub(super) fn output_image(self) -> Image {
        [self.axes[0].outputs, self.axes[1].outputs, self.outputs]
    }

    pub(super) fn empty(self, [height, width, channels]: Image) -> Result<FloatsMut> {
        FloatsMut::permuted(&[self.rows, channels, height, width].map(|size| size as i64), &CHANNELS_LAST)
    }

    pub(super) fn empty_weight(self) -> Result<FloatsMut> {
        FloatsMut::empty(
            &[self.outputs, self.inputs, self.axes[0].taps, self.axes[1].taps].map(|size| size as i64),
        )
    }
}
