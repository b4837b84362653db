//! Encoded images to upright, opaque pixels of eight bits.

use std::fmt::Display;
use std::io::Cursor;

use epochflow_io::limits::IMAGE_BYTES;
use image::metadata::Orientation::{self, *};
use image::{DynamicImage, GrayImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};
use memchr::memmem;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, JpegScale};

use super::pixels::Pixels;

/// A JPEG is decoded at a reduced scale only while so many pixels are left for each one of the result, along a side.
/// With fewer, the result would differ visibly from that of scaling the whole image.
const LEAST_SHRINKAGE: f64 = 2.0;
const REDUCTIONS: [(u32, JpegScale); 3] =
    [(8, JpegScale::Eighth), (4, JpegScale::Quarter), (2, JpegScale::Half)];

const TRANSPARENT: &str = "has transparent pixels, which are put on a background; Pixels::background sets its colour, by default black";
const PROFILE: &str = "has a colour profile other than sRGB, which is not applied, as in torchvision; convert such images if their colours matter";

/// Pixels with the channels last. Sizes have the width first.
pub(super) struct Picture {
    pub(super) bytes: Vec<u8>,
    pub(super) size: [u32; 2],
    /// How many of the stored pixels each of these stands for, along a side.
    pub(super) reduction: u32,
    /// How many stored pixels would fit before the image's start. A reduced image has whole pixels, and turning it may bring
    /// the spare part of its last ones to the front.
    pub(super) margin: [u32; 2],
    /// What the user should know of how it was read.
    pub(super) warning: Option<&'static str>,
}

/// An image whose header has been read.
pub(super) struct Opened<'a> {
    decoder: Decoder<'a>,
    orientation: Orientation,
    stored_size: [u32; 2],
    has_other_profile: bool,
}

enum Decoder<'a> {
    Jpeg(Box<JpegDecoder<ZCursor<&'a [u8]>>>),
    Other(Box<dyn ImageDecoder + 'a>),
    Done(DynamicImage),
}

fn undecodable(cause: impl Display) -> String {
    format!("cannot be decoded ({})", cause.to_string().trim())
}

/// Returns the format that `bytes` begin with. Some magic numbers are so short that plain pixels have them too.
pub(super) fn format_of(bytes: &[u8]) -> Option<ImageFormat> {
    image::guess_format(bytes).ok().filter(|format| match format {
        ImageFormat::Bmp => {
            bytes.get(6..10) == Some(&[0; 4]) && matches!(bytes.get(14..18), Some([12..=124, 0, 0, 0]))
        }
        other => [
            ImageFormat::Jpeg,
            ImageFormat::Png,
            ImageFormat::WebP,
            ImageFormat::Gif,
            ImageFormat::Tiff,
            ImageFormat::Avif,
        ]
        .contains(other),
    })
}

/// Whether an end marker follows the start of the first scan. Thumbnails come before that, and a phone's trailer after the marker.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    let mut at = 2;
    loop {
        match bytes.get(at..) {
            Some([0xff, 0xda, scans @ ..]) => return memmem::find(scans, b"\xff\xd9").is_some(),
            Some([0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..]) => {
                at += 2 + usize::from(u16::from_be_bytes([*high, *low]))
            }
            Some([_, ..]) => at += 1,
            _ => return false,
        }
    }
}

fn is_other_profile(profile: Option<Vec<u8>>) -> bool {
    let names: [&[u8]; 2] = [b"sRGB", b"\0s\0R\0G\0B"];
    profile.is_some_and(|profile| {
        profile.get(16..20) != Some(b"GRAY")
            && names.iter().all(|name| memmem::find(&profile, name).is_none())
    })
}

impl<'a> Opened<'a> {
    pub(super) fn encoded(bytes: &'a [u8], format: ImageFormat) -> Result<Self, String> {
        match format {
            ImageFormat::Jpeg => Self::jpeg(bytes),
            ImageFormat::Png | ImageFormat::WebP | ImageFormat::Bmp => {
                Self::other(bytes, format).map_err(undecodable)
            }
            _ => Err(format!(
                "is in the format {}, and not PNG, JPEG, WebP or BMP",
                format.extensions_str()[0].to_uppercase()
            )),
        }
    }

    pub(super) fn plain(image: DynamicImage) -> Self {
        let stored_size = [image.width(), image.height()];
        Self {
            decoder: Decoder::Done(image),
            orientation: NoTransforms,
            stored_size,
            has_other_profile: false,
        }
    }

    fn jpeg(bytes: &'a [u8]) -> Result<Self, String> {
        // The decoder would fill in grey for what is missing.
        if !is_whole_jpeg(bytes) {
            return Err("is a JPEG that is cut short".to_owned());
        }
        let options = DecoderOptions::default()
            .set_strict_mode(false)
            .set_max_width(usize::MAX)
            .set_max_height(usize::MAX);
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
        decoder.decode_headers().map_err(undecodable)?;
        let is_grey = decoder.input_colorspace() == Some(ColorSpace::Luma);
        decoder.set_options(options.jpeg_set_out_colorspace(if is_grey {
            ColorSpace::Luma
        } else {
            ColorSpace::RGB
        }));
        let (width, height) = decoder.dimensions().unwrap_or_default();
        Ok(Self {
            orientation: decoder
                .exif()
                .and_then(|exif| Orientation::from_exif_chunk(exif))
                .unwrap_or(NoTransforms),
            stored_size: [width as u32, height as u32],
            has_other_profile: is_other_profile(decoder.icc_profile()),
            decoder: Decoder::Jpeg(Box::new(decoder)),
        })
    }

    fn other(bytes: &'a [u8], format: ImageFormat) -> image::ImageResult<Self> {
        let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
        let mut limits = Limits::no_limits();
        limits.max_alloc = Some(IMAGE_BYTES);
        reader.limits(limits);
        let mut decoder = reader.into_decoder()?;
        Ok(Self {
            orientation: decoder.orientation()?,
            stored_size: decoder.dimensions().into(),
            has_other_profile: is_other_profile(decoder.icc_profile().ok().flatten()),
            decoder: Decoder::Other(Box::new(decoder)),
        })
    }

    /// Returns the size of the upright image, unless it has no pixels or too many.
    pub(super) fn size(&self) -> Result<[u32; 2], String> {
        let [width, height] = self.stored_size;
        let pixel_bytes = if let Decoder::Other(decoder) = &self.decoder {
            decoder.color_type().bytes_per_pixel()
        } else {
            3
        };
        if !(1..=IMAGE_BYTES / u64::from(pixel_bytes)).contains(&(u64::from(width) * u64::from(height))) {
            return Err(format!(
                "cannot be decoded, since {height} × {width} pixels are none or past the limit of {} GiB",
                IMAGE_BYTES >> 30
            ));
        }
        let is_turned = matches!(self.orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        Ok(if is_turned { [height, width] } else { [width, height] })
    }

    /// Decodes the image, which is then to be made smaller by the factor `shrinkage`.
    pub(super) fn decode(self, pixels: Pixels, shrinkage: f64) -> Result<Picture, String> {
        let upright = self.size()?;
        let (mut image, reduction) = match self.decoder {
            Decoder::Jpeg(mut decoder) => decode_jpeg(&mut decoder, shrinkage).map_err(undecodable)?,
            Decoder::Other(decoder) => (DynamicImage::from_decoder(decoder).map_err(undecodable)?, 1),
            Decoder::Done(image) => (image, 1),
        };
        image.apply_orientation(self.orientation);
        let size = [image.width(), image.height()];
        let is_reversed = [[FlipHorizontal, Rotate90], [FlipVertical, Rotate270]].map(|own| {
            own.contains(&self.orientation) || matches!(self.orientation, Rotate180 | Rotate270FlipH)
        });
        let margin = [0, 1].map(|axis| {
            if is_reversed[axis] { (size[axis] * reduction).saturating_sub(upright[axis]) } else { 0 }
        });
        let mut warning = self.has_other_profile.then_some(PROFILE);
        let bytes = if image.color().has_alpha() {
            let colors = image.into_rgba8().into_raw();
            let colors = colors.as_chunks::<4>().0;
            warning = colors.iter().any(|[.., alpha]| *alpha < 255).then_some(TRANSPARENT).or(warning);
            with_channels(
                colors.iter().flat_map(|&color| over(color, pixels.background)).collect(),
                pixels.channels,
            )
        } else if image.color().has_color() || pixels.channels == 3 {
            with_channels(image.into_rgb8().into_raw(), pixels.channels)
        } else {
            image.into_luma8().into_raw()
        };
        Ok(Picture { bytes, size, reduction, margin, warning })
    }
}

fn decode_jpeg(
    decoder: &mut JpegDecoder<ZCursor<&[u8]>>,
    shrinkage: f64,
) -> Result<(DynamicImage, u32), Box<dyn std::error::Error>> {
    let reduced =
        REDUCTIONS.into_iter().find(|(reduction, _)| shrinkage >= LEAST_SHRINKAGE * f64::from(*reduction));
    let (bytes, size, reduction) = match reduced {
        Some((reduction, scale)) => {
            let mut bytes = vec![0; decoder.scaled_output_buffer_size(scale).unwrap_or(0)];
            decoder.decode_scaled_into(scale, &mut bytes)?;
            (bytes, decoder.scaled_dimensions(scale), reduction)
        }
        None => (decoder.decode()?, decoder.dimensions(), 1),
    };
    let (width, height) = size.unwrap_or_default();
    let image = match decoder.output_colorspace() {
        Some(ColorSpace::Luma) => {
            GrayImage::from_raw(width as u32, height as u32, bytes).map(DynamicImage::from)
        }
        _ => RgbImage::from_raw(width as u32, height as u32, bytes).map(DynamicImage::from),
    };
    Ok((image.ok_or("it has fewer pixels than its header says")?, reduction))
}

fn over([red, green, blue, alpha]: [u8; 4], background: [u8; 3]) -> [u8; 3] {
    let blend = |own: u8, behind: u8| {
        ((u32::from(own) * u32::from(alpha) + u32::from(behind) * u32::from(255 - alpha) + 127) / 255) as u8
    };
    [blend(red, background[0]), blend(green, background[1]), blend(blue, background[2])]
}

fn with_channels(colors: Vec<u8>, channels: u32) -> Vec<u8> {
    if channels == 3 { colors } else { colors.as_chunks().0.iter().map(|&color| luma(color)).collect() }
}

/// Converts to grey with the weights of ITU-R 601.
pub(super) fn luma(color: [u8; 3]) -> u8 {
    let [red, green, blue] = color.map(u32::from);
    ((19_595 * red + 38_470 * green + 7471 * blue + 0x8000) >> 16) as u8
}
