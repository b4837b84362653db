//! The flags for augmenting images, which `resnet` and `finetune` share.

use epochflow::data::Pixels;
use epochflow::nn::{Meter, Mixup};
use epochflow::prelude::*;

/// The hue changes by so much less than the other three do.
const HUE: f64 = 0.25;

#[derive(clap::Args, Clone, Copy, Debug)]
#[command(next_help_heading = "Images")]
pub struct Augmentation {
    /// The least share of an image's area in a random crop; 0 takes the centre, as evaluation does
    #[arg(long, value_name = "SHARE", default_value_t = 0.35)]
    crop_scale: f64,

    /// Instead of that crop, pad the scaled image by so many pixels and cut it at a random place
    #[arg(long, value_name = "PIXELS", conflicts_with = "crop_scale")]
    crop_padding: Option<u32>,

    /// Never mirror an image
    #[arg(long)]
    no_flip: bool,

    /// Change brightness, contrast and saturation by up to this share, and the hue by a quarter of it
    #[arg(long, value_name = "SHARE", default_value_t = 0.0)]
    color_jitter: f64,

    /// The probability of erasing a rectangle
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    random_erasing: f64,

    /// Blend pairs of images, such as with 0.2
    #[arg(long, value_name = "ALPHA", default_value_t = 0.0)]
    mixup: f64,

    /// Paste a part of one image into another, such as with 1
    #[arg(long, value_name = "ALPHA", default_value_t = 0.0)]
    cutmix: f64,

    /// The share of each training target that is spread over all classes
    #[arg(long, value_name = "SHARE", default_value_t = 0.1)]
    label_smoothing: f64,
}

impl Augmentation {
    /// Adds the random transforms to those of evaluation.
    pub fn add_to(self, pixels: Pixels) -> Pixels {
        let pixels = match self.crop_padding {
            Some(padding) => pixels.random_crop_with_padding(padding),
            None if self.crop_scale == 0.0 => pixels,
            None => pixels.random_resized_crop(self.crop_scale..=1.0),
        };
        let pixels = if self.no_flip { pixels } else { pixels.random_horizontal_flip() };
        let jitter = self.color_jitter;
        pixels.color_jitter(jitter, jitter, jitter, HUE * jitter).random_erasing(self.random_erasing)
    }

    /// Returns the loss of a `network` with `count` classes. An evaluation has the plain cross-entropy, and the `meters`.
    pub fn loss(
        self,
        network: impl FnOnce(&Tensor) -> Result<Tensor>,
        [images, classes]: [&Tensor; 2],
        count: i64,
        meters: &[Meter],
        batch: &MicroBatch,
    ) -> Result<Loss> {
        let (images, targets) =
            Mixup::new(self.mixup, self.cutmix)?.forward(images, classes, count, batch)?;
        let logits = network(&images)?;
        meters.iter().try_for_each(|meter| meter.update(&logits, classes, batch))?;
        Loss::smoothed_cross_entropy(
            &logits,
            &targets,
            if batch.is_training() { self.label_smoothing } else { 0.0 },
        )
    }
}
