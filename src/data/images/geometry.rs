//! Which part of an image goes where in the result. Pairs have the width or the column first.

use std::cell::RefCell;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};

use super::decoding::Picture;
use super::pixels::{Crop, Pixels};
use crate::order::Rng;

/// torchvision draws a rectangle so often before it gives up.
const ATTEMPTS: usize = 10;
const CROP_RATIOS: [f64; 2] = [3.0 / 4.0, 4.0 / 3.0];

thread_local! {
    /// It keeps its buffers from one image to the next.
    static RESIZER: RefCell<Resizer> = RefCell::default();
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Rectangle<T> {
    pub(super) start: [T; 2],
    pub(super) size: [T; 2],
}

/// The part `source` of the image fills the part `target` of the result, and the rest is black.
pub(super) struct View {
    source: Rectangle<f64>,
    pub(super) target: Rectangle<u32>,
}

pub(super) fn between(rng: &mut Rng, [least, most]: [f64; 2]) -> f64 {
    least + (most - least) * rng.uniform()
}

/// Draws a rectangle within `bounds`, with a share of its area and a ratio of width to height from these ranges.
pub(super) fn random_rectangle(
    rng: &mut Rng,
    bounds: [u32; 2],
    areas: [f64; 2],
    ratios: [f64; 2],
) -> Option<Rectangle<u32>> {
    let size = (0..ATTEMPTS).find_map(|_| {
        let area = f64::from(bounds[0]) * f64::from(bounds[1]) * between(rng, areas);
        let ratio = between(rng, ratios.map(f64::ln)).exp();
        let size = [area * ratio, area / ratio].map(|square| square.sqrt().round() as u32);
        [0, 1].iter().all(|&axis| (1..=bounds[axis]).contains(&size[axis])).then_some(size)
    })?;
    Some(Rectangle {
        start: [0, 1].map(|axis| rng.below(u64::from(bounds[axis] - size[axis]) + 1) as u32),
        size,
    })
}

/// Returns the largest central rectangle whose sides have an allowed ratio.
fn central_rectangle(bounds: [u32; 2]) -> Rectangle<u32> {
    let [width, height] = bounds.map(f64::from);
    let size = [width.min(height * CROP_RATIOS[1]), height.min(width / CROP_RATIOS[0])]
        .map(|side| side.round() as u32);
    Rectangle { start: [0, 1].map(|axis| (bounds[axis] - size[axis]) / 2), size }
}

impl View {
    /// `size` is that of the upright image.
    pub(super) fn choose(pixels: Pixels, size: [u32; 2], rng: &mut Rng) -> Self {
        let result = [pixels.width, pixels.height];
        let scaled = pixels.scaled_size(size).map(|side| side as i64);
        let spare = [0, 1].map(|axis| scaled[axis] - i64::from(result[axis]));
        let offset = match pixels.crop {
            Crop::RandomResized { areas } => {
                let part = random_rectangle(rng, size, areas, CROP_RATIOS)
                    .unwrap_or_else(|| central_rectangle(size));
                let source = Rectangle { start: part.start.map(f64::from), size: part.size.map(f64::from) };
                return Self { source, target: Rectangle { start: [0; 2], size: result } };
            }
            Crop::Random { padding } => spare.map(|spare| {
                rng.below(spare as u64 + 2 * u64::from(padding) + 1) as i64 - i64::from(padding)
            }),
            // torchvision rounds a half to the even side.
            Crop::Center => spare.map(|spare| (spare as f64 / 2.0).round_ties_even() as i64),
        };
        let start = [0, 1].map(|axis| offset[axis].clamp(0, scaled[axis]));
        let visible =
            [0, 1].map(|axis| (offset[axis] + i64::from(result[axis])).clamp(0, scaled[axis]) - start[axis]);
        let unscaled = |pair: [i64; 2]| {
            [0, 1].map(|axis| pair[axis] as f64 * f64::from(size[axis]) / scaled[axis] as f64)
        };
        Self {
            source: Rectangle { start: unscaled(start), size: unscaled(visible) },
            target: Rectangle {
                start: [0, 1].map(|axis| (start[axis] - offset[axis]).max(0) as u32),
                size: visible.map(|side| side as u32),
            },
        }
    }

    /// Returns how many of the image's pixels become one, along the side where they are fewest.
    pub(super) fn shrinkage(&self) -> f64 {
        let [across, down] =
            [0, 1].map(|axis| self.source.size[axis] / f64::from(self.target.size[axis].max(1)));
        across.min(down)
    }

    /// Returns the whole result, with the channels last.
    pub(super) fn render(&self, picture: &Picture, pixels: Pixels) -> Result<Vec<u8>, String> {
        let Rectangle { start, size } = self.target;
        let channels = pixels.channels as usize;
        let mut visible = vec![0; channels * size[0] as usize * size[1] as usize];
        if !visible.is_empty() {
            let resize = if channels == 3 { Self::resize::<U8x3> } else { Self::resize::<U8> };
            resize(self, picture, pixels.bicubic, &mut visible)
                .map_err(|cause| format!("cannot be scaled ({cause})"))?;
        }
        if visible.len() == pixels.len() as usize {
            return Ok(visible);
        }
        let mut padded = vec![0; pixels.len() as usize];
        let lines = padded.chunks_mut(channels * pixels.width as usize).skip(start[1] as usize);
        for (line, own) in lines.zip(visible.chunks((channels * size[0] as usize).max(1))) {
            line[channels * start[0] as usize..][..own.len()].copy_from_slice(own);
        }
        Ok(padded)
    }

    fn resize<P: PixelTrait>(
        &self,
        picture: &Picture,
        bicubic: bool,
        visible: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error>> {
        let source = TypedImageRef::<P>::from_buffer(picture.size[0], picture.size[1], &picture.bytes)?;
        let mut target = TypedImage::<P>::from_buffer(self.target.size[0], self.target.size[1], visible)?;
        let reduction = f64::from(picture.reduction);
        let start =
            [0, 1].map(|axis| (self.source.start[axis] + f64::from(picture.margin[axis])) / reduction);
        let size = [0, 1].map(|axis| {
            let size = self.source.size[axis] / reduction;
            // Rounding may put the end just past the edge, which the crate refuses.
            if start[axis] + size > f64::from(picture.size[axis]) { size - 1e-6 } else { size }
        });
        let filter = if bicubic { FilterType::CatmullRom } else { FilterType::Bilinear };
        let options = ResizeOptions::new()
            .resize_alg(ResizeAlg::Convolution(filter))
            .crop(start[0], start[1], size[0], size[1]);
        Ok(RESIZER.with_borrow_mut(|resizer| resizer.resize_typed(&source, &mut target, &options))?)
    }
}
