//! Pixels to the floats that a model takes.

use tch::{Kind, Tensor};

use crate::nn::vars::Vars;
use crate::{Error, Result};

/// torchvision's `ToTensor` and `Normalize`: `(pixel / 255 − mean) / std` for each channel. It has no parameters.
///
/// It is a layer so that images travel as bytes, also to a GPU.
#[derive(Debug)]
pub struct Normalize {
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
        let by_channel = |value: fn((&f64, &f64)) -> f64| -> Result<_> {
            let values: Vec<_> = mean.iter().zip(std).map(value).collect();
            Ok(Tensor::f_from_slice(&values)?
                .f_view([-1, 1, 1])?
                .f_to_kind(Kind::Float)?
                .f_to_device(vars.device())?)
        };
        Ok(Self {
            scale: by_channel(|(_, std)| 1.0 / (255.0 * std))?,
            shift: by_channel(|(mean, std)| -mean / std)?,
        })
    }

    /// Creates a layer with ImageNet's statistics, which most pretrained models expect.
    pub fn imagenet(vars: &Vars) -> Result<Self> {
        Self::new(vars, &[0.485, 0.456, 0.406], &[0.229, 0.224, 0.225])
    }

    /// Takes `[rows, channels, height, width]` from 0 to 255, as [`decode_images`](crate::Pipeline::decode_images) gives them.
    pub fn forward(&self, pixels: &Tensor) -> Result<Tensor> {
        let channels = self.scale.numel() as i64;
        match pixels.size()[..] {
            [_, found, _, _] if found == channels => {}
            ref shape => {
                return Err(Error::user(format!(
                    "Normalize takes [rows, {channels}, height, width], and got {shape:?}"
                )));
            }
        }
        let mut floats = pixels.f_to_dtype(Kind::Float, false, true)?;
        Ok(floats.f_mul_(&self.scale)?.f_add_(&self.shift)?)
    }
}
