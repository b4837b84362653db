//! How images are scaled, cropped and augmented, as the user says it.

use std::ops::RangeInclusive;

use epochflow_io::limits::IMAGE_BYTES;

use crate::{Error, Result};

/// The shape that images are decoded to, and their transforms. One of another size is scaled with a bilinear filter.
///
/// The random transforms are torchvision's. They apply in training only, and their draws depend on the seed, the epoch and
/// the sample alone. Evaluation takes the centre. The result stays in bytes, so [normalise](crate::nn::Normalize) it in the model.
///
/// ```
/// use epochflow::data::Pixels;
///
/// let imagenet = Pixels::rgb(224, 224).resize_shorter_side(256).random_resized_crop(0.08..=1.0).random_horizontal_flip();
/// let cifar = Pixels::rgb(32, 32).random_crop_with_padding(4).random_horizontal_flip().random_erasing(0.25);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(alias("transforms", "Compose"))]
#[must_use]
pub struct Pixels {
    pub(super) channels: u32,
    pub(super) height: u32,
    pub(super) width: u32,
    /// The size that an image is scaled to before a part is cut out.
    pub(super) resize: Option<Resize>,
    pub(super) bicubic: bool,
    pub(super) background: [u8; 3],
    pub(super) crop: Crop,
    pub(super) flips: bool,
    /// The ranges of brightness, contrast, saturation and hue.
    pub(super) jitter: [f64; 4],
    pub(super) erasing: f64,
}

// Only a NaN is unequal to itself, and `check` refuses that.
impl Eq for Pixels {}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Resize {
    Exact { height: u32, width: u32 },
    ShorterSide(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Crop {
    Center,
    Random { padding: u32 },
    RandomResized { areas: [f64; 2] },
}

impl Pixels {
    /// Decodes to `[1, height, width]`. Colours are weighed as in Pillow.
    #[doc(alias = "grayscale")]
    pub fn grey(height: u32, width: u32) -> Self {
        Self { channels: 1, ..Self::rgb(height, width) }
    }

    /// Decodes to `[3, height, width]`.
    pub fn rgb(height: u32, width: u32) -> Self {
        Self {
            channels: 3,
            height,
            width,
            resize: None,
            bicubic: false,
            background: [0; 3],
            crop: Crop::Center,
            flips: false,
            jitter: [0.0; 4],
            erasing: 0.0,
        }
    }

    /// Scales each image to this size instead, and then cuts out its centre.
    #[doc(alias = "CenterCrop")]
    pub fn resize(self, height: u32, width: u32) -> Self {
        Self { resize: Some(Resize::Exact { height, width }), ..self }
    }

    /// Scales each image in proportion, until its shorter side has this length, and then cuts out its centre.
    #[doc(alias("Resize", "shortest_edge"))]
    pub fn resize_shorter_side(self, side: u32) -> Self {
        Self { resize: Some(Resize::ShorterSide(side)), ..self }
    }

    /// Scales with a bicubic filter.
    pub fn bicubic(self) -> Self {
        Self { bicubic: true, ..self }
    }

    /// Sets the colour behind transparent pixels. The default is black.
    pub fn background(self, color: [u8; 3]) -> Self {
        Self { background: color, ..self }
    }

    /// Takes a random part of the image instead, with a share of its area within `scale` and sides from 3:4 to 4:3.
    #[doc(alias = "RandomResizedCrop")]
    pub fn random_resized_crop(self, scale: RangeInclusive<f64>) -> Self {
        Self { crop: Crop::RandomResized { areas: scale.into_inner().into() }, ..self }
    }

    /// Puts so many black pixels around the scaled image, and cuts at a random place instead of the centre.
    #[doc(alias = "RandomCrop")]
    pub fn random_crop_with_padding(self, padding: u32) -> Self {
        Self { crop: Crop::Random { padding }, ..self }
    }

    /// Mirrors every other image.
    #[doc(alias = "RandomHorizontalFlip")]
    pub fn random_horizontal_flip(self) -> Self {
        Self { flips: true, ..self }
    }

    /// Scales the first three by factors within 1 ± these, and turns the hue by up to that part of the circle, in a random order.
    #[doc(alias = "ColorJitter")]
    pub fn color_jitter(self, brightness: f64, contrast: f64, saturation: f64, hue: f64) -> Self {
        Self { jitter: [brightness, contrast, saturation, hue], ..self }
    }

    /// With this probability, fills a rectangle of 2% to 33% of the result with noise.
    #[doc(alias("RandomErasing", "cutout"))]
    pub fn random_erasing(self, probability: f64) -> Self {
        Self { erasing: probability, ..self }
    }

    pub(super) fn without_randomness(self) -> Self {
        Self { crop: Crop::Center, flips: false, jitter: [0.0; 4], erasing: 0.0, ..self }
    }

    /// Whether it says more than a shape, so that it applies to images that are stored as numbers too.
    pub(crate) fn has_transforms(self) -> bool {
        self.resize.is_some() || self != self.without_randomness()
    }

    /// Returns the width and the height that an image is scaled to, rounded down as in torchvision.
    pub(super) fn scaled_size(self, size: [u32; 2]) -> [u64; 2] {
        let shorter = u64::from(size[0].min(size[1]).max(1));
        match self.resize {
            None => [self.width, self.height].map(u64::from),
            Some(Resize::Exact { height, width }) => [width, height].map(u64::from),
            Some(Resize::ShorterSide(side)) => {
                size.map(|length| u64::from(length) * u64::from(side) / shorter)
            }
        }
    }

    pub(super) fn len(self) -> u64 {
        u64::from(self.channels).saturating_mul(u64::from(self.height) * u64::from(self.width))
    }

    pub(super) fn check(self) -> Result<()> {
        let [width, height] = self.scaled_size([1, 1]);
        let [brightness, contrast, saturation, hue] = self.jitter;
        let problem = match self.crop {
            _ if !(1..=IMAGE_BYTES).contains(&self.len())
                || width < self.width.into()
                || height < self.height.into() =>
            {
                format!(
                    "images cannot be cut to {} × {} from {height} × {width}; choose another size",
                    self.height, self.width
                )
            }
            Crop::RandomResized { areas: [least, most] }
                if !(0.0 < least && least <= most && most <= 1.0) =>
            {
                format!(
                    "a random crop has from {least} to {most} of the area; choose a range above 0 and up to 1"
                )
            }
            _ if ![brightness, contrast, saturation].iter().all(|range| (0.0..f64::MAX).contains(range))
                || !(0.0..=0.5).contains(&hue) =>
            {
                format!(
                    "the colour jitter is {:?}; choose numbers from 0 up, and for the hue up to 0.5",
                    self.jitter
                )
            }
            _ if !(0.0..=1.0).contains(&self.erasing) => {
                format!("random erasing has the probability {}; choose from 0 to 1", self.erasing)
            }
            _ => return Ok(()),
        };
        Err(Error::settings(problem))
    }
}
