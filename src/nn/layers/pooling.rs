//! Pooling over `[rows, channels, height, width]`. These layers have no parameters, and keep the channels last in memory.

use tch::Tensor;

use crate::Result;
use crate::device::{Window, max_pool2d};

/// The equivalent of `torch.nn.MaxPool2d`. [`Conv2d`](super::Conv2d) has an example.
#[derive(Clone, Copy, Debug)]
pub struct MaxPool2d([i64; 3]);

/// The equivalent of `torch.nn.AvgPool2d`.
#[derive(Clone, Copy, Debug)]
pub struct AvgPool2d([i64; 3]);

/// The equivalent of `torch.nn.AdaptiveAvgPool2d`. [`Conv2d`](super::Conv2d) has an example.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "GlobalAveragePooling2D")]
pub struct AdaptiveAvgPool2d(i64);

impl MaxPool2d {
    /// Creates a layer with a square window.
    pub fn new(kernel: i64, stride: i64, padding: i64) -> Self {
        Self([kernel, stride, padding])
    }

    /// Returns each window's highest value.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let [kernel, stride, padding] = self.0;
        max_pool2d(
            input,
            [kernel; 2],
            Window { stride: [stride; 2], padding: [padding; 2], dilation: [1; 2] },
        )
    }
}

impl AvgPool2d {
    /// Creates a layer with a square window. The padding counts towards the mean.
    pub fn new(kernel: i64, stride: i64, padding: i64) -> Self {
        Self([kernel, stride, padding])
    }

    /// Returns each window's mean.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let [kernel, stride, padding] = self.0;
        Ok(input.f_avg_pool2d(kernel, stride, padding, false, true, None)?)
    }
}

impl AdaptiveAvgPool2d {
    /// Creates a layer whose result has this height and width, whatever the input's.
    pub fn new(side: i64) -> Self {
        Self(side)
    }

    /// Returns the mean of each cell of the grid.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        Ok(input.f_adaptive_avg_pool2d([self.0; 2])?)
    }
}
