//! Pixels to the floats that a model takes.

use tch::{Kind, Tensor};

use crate::device::{bytes_of, vectorised, write_floats};
use crate::nn::vars::Vars;
use crate::{Error, Result};

/// torchvision's `ToTensor` and `Normalize`: `(pixel / 255 − mean) / std` for each channel. It has no parameters.
///
/// It is a layer so that images travel as bytes, also to a GPU. [`Conv2d`](super::Conv2d) has an example.
#[derive(Debug)]
pub struct Normalize {
    /// Each channel's factor and offset, and the same as tensors on the device.
    channels: Vec<[f32; 2]>,
    scale: Tensor,
    shift: Tensor,
}

impl Normalize {
    /// Creates a layer with a mean and a deviation for each channel, on the scale from 0 to 1.
    pub fn new(vars: &Vars, mean: &[f64], std: &[f64]) -> Result<Self> {
        if mean.len() != std.len()
            || mean.is_empty()
            || !mean.iter().zip(std).all(|(mean, std)| (mean / std).is_finite())
        {
            return Err(Error::settings(format!(
                "images are normalised by {mean:?} and {std:?}; give each channel a mean, and a deviation other than 0"
            )));
        }
        let channels: Vec<_> = mean
            .iter()
            .zip(std)
            .map(|(mean, std)| [(1.0 / (255.0 * std)) as f32, (-mean / std) as f32])
            .collect();
        let both = Tensor::f_from_slice(channels.as_flattened())?
            .f_view([-1, 2, 1, 1])?
            .f_to_device(vars.device())?;
        Ok(Self { scale: both.f_select(1, 0)?, shift: both.f_select(1, 1)?, channels })
    }

    /// Creates a layer with ImageNet's statistics, which most pretrained models expect.
    pub fn imagenet(vars: &Vars) -> Result<Self> {
        Self::new(vars, &[0.485, 0.456, 0.406], &[0.229, 0.224, 0.225])
    }

    /// Takes `[rows, channels, height, width]` from 0 to 255, as [`decode_images`](crate::Pipeline::decode_images) gives them.
    pub fn forward(&self, pixels: &Tensor) -> Result<Tensor> {
        let shape = pixels.size();
        let channels = self.channels.len();
        if !matches!(shape[..], [_, found, height, width] if found == channels as i64 && height * width > 0) {
            return Err(Error::user(format!(
                "Normalize takes [rows, {channels}, height, width], and got {shape:?}"
            )));
        }
        if pixels.device().is_cuda() || pixels.f_kind()? != Kind::Uint8 {
            return Ok(self.shift.f_addcmul(&pixels.f_to_kind(Kind::Float)?, &self.scale)?);
        }
        // libtorch would pass over the floats twice.
        let bytes = bytes_of(pixels)?;
        write_floats(&shape, |floats| {
            for (plane, &[scale, shift]) in
                bytes.chunks((shape[2] * shape[3]) as usize).zip(self.channels.iter().cycle())
            {
                vectorised(
                    #[inline(always)]
                    || floats.extend(plane.iter().map(|&pixel| f32::from(pixel) * scale + shift)),
                );
            }
            Ok(())
        })
    }
}
