//! Decodes PNG and JPEG to pixels.

use std::io::Cursor;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, UInt8Array};
use arrow::datatypes::{DataType, Schema};
use epochflow_io::columns;
use epochflow_io::errors::catch_decoder_panic;
use epochflow_io::formats::NpyCells;
use epochflow_io::limits::IMAGE_BYTES;
use epochflow_io::nesting::nest;
use image::imageops::{FilterType, crop_imm, resize};
use image::{DynamicImage, GrayImage, ImageBuffer, ImageFormat, ImageReader, Limits, Pixel};
use memchr::memmem::rfind;

use crate::data::arrays::RejectedRows;
use crate::data::samples::Samples;
use crate::{Error, Result};

/// The shape that images are decoded to. One of another size is scaled to it, with a triangle filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pixels {
    channels: u32,
    height: u32,
    width: u32,
    /// The size that an image is scaled to before its centre is cut out.
    resize: Option<Resize>,
    bicubic: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Resize {
    Exact { height: u32, width: u32 },
    ShorterSide(u32),
}

impl Pixels {
    /// Decodes to `[1, height, width]`. Colours are weighed as in Pillow.
    #[doc(alias = "grayscale")]
    pub fn grey(height: u32, width: u32) -> Self {
        Self { channels: 1, ..Self::rgb(height, width) }
    }

    /// Decodes to `[3, height, width]`. Any transparency is dropped.
    pub fn rgb(height: u32, width: u32) -> Self {
        Self { channels: 3, height, width, resize: None, bicubic: false }
    }

    /// Scales each image to this size instead, and then cuts out its centre.
    #[doc(alias = "CenterCrop")]
    pub fn crop_from(self, height: u32, width: u32) -> Self {
        Self { resize: Some(Resize::Exact { height, width }), ..self }
    }

    /// Scales each image in proportion, until its shorter side has this length, and then cuts out its centre.
    #[doc(alias("Resize", "shortest_edge"))]
    pub fn crop_from_shorter_side(self, side: u32) -> Self {
        Self { resize: Some(Resize::ShorterSide(side)), ..self }
    }

    /// Scales with a bicubic filter.
    pub fn bicubic(self) -> Self {
        Self { bicubic: true, ..self }
    }

    /// Returns the height and the width that an image is scaled to, rounded down as in torchvision.
    fn scaled_size(self, height: u32, width: u32) -> (u64, u64) {
        let shorter = u64::from(height.min(width).max(1));
        match self.resize {
            None => (self.height.into(), self.width.into()),
            Some(Resize::Exact { height, width }) => (height.into(), width.into()),
            Some(Resize::ShorterSide(side)) => {
                [height, width].map(|length| u64::from(length) * u64::from(side) / shorter).into()
            }
        }
    }

    fn len(self) -> u64 {
        u64::from(self.channels) * u64::from(self.height) * u64::from(self.width)
    }

    /// Returns false if `column` is there, and holds something other than encoded images.
    pub(crate) fn may_apply(schema: &Schema, column: &str) -> bool {
        let Ok(chosen) = columns::select(schema, column) else { return true };
        matches!(chosen[..], [only] if matches!(schema.field(only).data_type(), DataType::Binary | DataType::Struct(_)))
    }

    /// Returns the samples with the column decoded, and zeros in its bad rows.
    pub(crate) fn decode(self, samples: &Samples, column: &str) -> Result<(Samples, RejectedRows)> {
        let (least_height, least_width) = self.scaled_size(1, 1);
        let is_covered = least_height >= self.height.into() && least_width >= self.width.into();
        if !(1..=IMAGE_BYTES).contains(&self.len()) || !is_covered {
            return Err(Error::settings(format!(
                "images cannot be decoded to {self:?}; choose another size"
            )));
        }
        let mut rejected = RejectedRows::default();
        let Some(encoded) = encoded(samples.column(column)?) else { return Ok((samples.clone(), rejected)) };
        let mut pixels = vec![0; self.len() as usize * samples.len()];
        for (row, (value, target)) in encoded.iter().zip(pixels.chunks_mut(self.len() as usize)).enumerate() {
            let decoded = value.ok_or_else(|| "is null".to_owned()).and_then(|value| {
                catch_decoder_panic(|| Ok(self.decode_one(value, target)))
                    .unwrap_or_else(|panic| Err(panic.to_string()))
            });
            rejected.bad.extend(
                decoded.err().map(|problem| (row, format!("column {column:?} {problem}; replace the image"))),
            );
        }
        let shape = [self.channels, self.height, self.width].map(i64::from);
        let values = nest(Arc::new(UInt8Array::from(pixels)), &shape)?;
        Ok((samples.replace_records(samples.records_with(column, values)?)?, rejected))
    }

    fn decode_one(self, value: &[u8], target: &mut [u8]) -> Result<(), String> {
        let format = match value {
            [0x89, b'P', b'N', b'G', ..] => ImageFormat::Png,
            // The decoder would fill in grey for what is missing after the last scan's start.
            [0xff, 0xd8, 0xff, ..] if rfind(value, b"\xff\xd9") < rfind(value, b"\xff\xda") => {
                return Err("is a JPEG that is cut short".to_owned());
            }
            [0xff, 0xd8, 0xff, ..] => ImageFormat::Jpeg,
            raw if raw.len() == target.len() => {
                self.deinterleave(raw, target);
                return Ok(());
            }
            other => {
                return Err(format!(
                    "has {} bytes that are neither PNG, JPEG nor {} plain pixels",
                    other.len(),
                    target.len()
                ));
            }
        };
        let mut reader = ImageReader::with_format(Cursor::new(value), format);
        let mut limits = Limits::no_limits();
        limits.max_alloc = Some(IMAGE_BYTES);
        reader.limits(limits);
        let image = reader.decode().map_err(|cause| format!("cannot be decoded ({cause})"))?;
        let interleaved =
            if self.channels == 3 { self.fit(image.into_rgb8()) } else { self.fit(grey(image)) }?;
        self.deinterleave(&interleaved, target);
        Ok(())
    }

    /// Scales and crops an image to this shape.
    fn fit<P: Pixel<Subpixel = u8> + 'static>(
        self,
        mut image: ImageBuffer<P, Vec<u8>>,
    ) -> Result<Vec<u8>, String> {
        let (height, width) = self.scaled_size(image.height(), image.width());
        if self.resize.is_some() && height.saturating_mul(width) > IMAGE_BYTES / 16 {
            return Err(format!("is too narrow to be scaled to {height} × {width}"));
        }
        let size = (width as u32, height as u32);
        if image.dimensions() != size {
            image = resize(
                &image,
                size.0,
                size.1,
                if self.bicubic { FilterType::CatmullRom } else { FilterType::Triangle },
            );
        }
        if size != (self.width, self.height) {
            // torchvision rounds a half to the even side.
            let margin = |spare: u32| (f64::from(spare) / 2.0).round_ties_even() as u32;
            image = crop_imm(
                &image,
                margin(size.0 - self.width),
                margin(size.1 - self.height),
                self.width,
                self.height,
            )
            .to_image();
        }
        Ok(image.into_raw())
    }

    /// Copies from `[height, width, channels]` to `[channels, height, width]`.
    fn deinterleave(self, interleaved: &[u8], target: &mut [u8]) {
        for (channel, plane) in target.chunks_mut((self.height * self.width) as usize).enumerate() {
            plane
                .iter_mut()
                .zip(interleaved[channel..].iter().step_by(self.channels as usize))
                .for_each(|(pixel, value)| *pixel = *value);
        }
    }
}

/// Finds the encoded images: a binary column that is not Petastorm's arrays, or the `bytes` of Hugging Face's
/// image struct.
fn encoded(column: &ArrayRef) -> Option<&BinaryArray> {
    let values = column
        .as_struct_opt()
        .map_or(Some(column), |fields| fields.column_by_name("bytes"))?
        .as_binary_opt()?;
    (values.is_empty() || !NpyCells::recognises(values.value(0))).then_some(values)
}

/// Converts to grey with the weights of ITU-R 601.
fn grey(image: DynamicImage) -> GrayImage {
    if !image.color().has_color() {
        return image.into_luma8();
    }
    let colours = image.into_rgb8();
    let weigh =
        |[red, green, blue]: [u32; 3]| ((19_595 * red + 38_470 * green + 7471 * blue + 0x8000) >> 16) as u8;
    GrayImage::from_fn(colours.width(), colours.height(), |x, y| {
        [weigh(colours[(x, y)].0.map(u32::from))].into()
    })
}
