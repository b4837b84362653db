//! Turns a column of images into pixels, on all cores.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, UInt8Array};
use arrow::datatypes::{DataType, Float32Type, Schema};
use epochflow_io::columns;
use epochflow_io::errors::catch_decoder_panic;
use epochflow_io::formats::NpyCells;
use epochflow_io::nesting::nest;
use image::{DynamicImage, GrayImage, RgbImage, RgbaImage};
use rayon::prelude::*;

use super::colors::{erase, jitter};
use super::decoding::{Opened, format_of};
use super::geometry::View;
use super::pixels::Pixels;
use crate::Result;
use crate::data::arrays::{RejectedRows, cast_numbers};
use crate::data::samples::Samples;
use crate::device::vectorised;
use crate::order::Rng;

/// What decoding has found in a chunk.
#[derive(Default)]
pub(crate) struct Findings {
    pub(crate) rejected: RejectedRows,
    /// Each warning, with the first row that it is about.
    pub(crate) warnings: BTreeMap<&'static str, usize>,
}

/// A row's warning if it has one, or else what is wrong with it.
type Outcome = Result<Option<&'static str>, String>;

impl Findings {
    fn of(name: &str, outcomes: Vec<Outcome>) -> Self {
        let mut findings = Self::default();
        for (row, outcome) in outcomes.into_iter().enumerate() {
            match outcome {
                Ok(None) => {}
                Ok(Some(warning)) => drop(findings.warnings.entry(warning).or_insert(row)),
                Err(problem) => drop(findings.rejected.bad.insert(row, format!("column {name:?} {problem}"))),
            }
        }
        findings
    }
}

impl Pixels {
    /// Returns false if `column` is there, and is to stay as it is.
    pub(crate) fn may_apply(self, schema: &Schema, column: &str) -> bool {
        let Ok(chosen) = columns::select(schema, column) else { return true };
        self.has_transforms()
            || matches!(chosen[..], [only] if matches!(schema.field(only).data_type(), DataType::Binary | DataType::Struct(_)))
    }

    /// Returns the samples with the column decoded, and zeros in its bad rows.
    pub(crate) fn decode(self, samples: &Samples, name: &str) -> Result<(Samples, Findings)> {
        self.check()?;
        let column = samples.column(name)?;
        let encoded = encoded(column);
        if encoded.is_none() && !self.has_transforms() {
            return Ok((samples.clone(), Findings::default()));
        }
        let pixels = if samples.is_training() { self } else { self.without_randomness() };
        let rngs: Vec<_> = samples.rngs("images").collect();
        let mut result = vec![0; self.len() as usize * samples.len()];
        let rows = result.par_chunks_mut(self.len() as usize).zip(rngs).enumerate();
        let outcomes = rows.map(|(row, (target, rng))| match encoded {
            Some(encoded) => {
                with_image(column, encoded, row, Some(pixels), |image| pixels.transform(image, rng, target))
            }
            None => pixels.transform(
                Opened::plain(pixels.image_of_numbers(&samples.slice(row, 1), name)?),
                rng,
                target,
            ),
        });
        let findings = Findings::of(name, outcomes.collect());
        let shape = [self.channels, self.height, self.width].map(i64::from);
        let values = nest(Arc::new(UInt8Array::from(result)), &shape)?;
        Ok((samples.replace_records(samples.records_with(name, values)?)?, findings))
    }

    /// Writes the result with the channels first.
    fn transform(self, image: Opened, mut rng: Rng, target: &mut [u8]) -> Outcome {
        // Each transform has a generator of its own, so that adding one changes no other's draws.
        let [mut crop, mut flip, mut color, mut erasing] = [(); 4].map(|()| Rng::keyed(&[rng.bits()]));
        let view = View::choose(self, image.size()?, &mut crop);
        let picture = image.decode(self, view.shrinkage())?;
        let mut bytes = view.render(&picture, self)?;
        jitter(&mut bytes, self, &mut color);
        erase(&mut bytes, self, &mut erasing);
        if self.channels == 3 {
            deinterleave(bytes.as_chunks().0, target);
        } else {
            target.copy_from_slice(&bytes);
        }
        if self.flips && flip.uniform() < 0.5 {
            target.chunks_mut(self.width as usize).for_each(<[u8]>::reverse);
        }
        Ok(picture.warning)
    }

    /// Takes one row's numbers for an image. A flat list has the channels first, and is square unless it has this shape.
    fn image_of_numbers(self, row: &Samples, name: &str) -> Result<DynamicImage, String> {
        let numbers = || -> Result<_> {
            let flat = row.flatten(name, row.column(name)?, None)?;
            Ok((cast_numbers(name, &flat.values, &DataType::Float32)?, flat.shape))
        };
        let (values, shape) = numbers().map_err(|error| format!("is no image ({})", error.into_rows().1))?;
        let values = values.as_primitive::<Float32Type>().values();
        if let Some(value) = values.iter().find(|value| !(0.0..=255.0).contains(*value)) {
            return Err(format!("has the value {value}; give pixels from 0 to 255"));
        }
        let is_square = |len: i64| len.isqrt().pow(2) == len;
        let (channels, height, width, is_planar) = match shape[1..] {
            [len] if len as u64 == self.len() => {
                (self.channels.into(), self.height.into(), self.width.into(), true)
            }
            [len] if is_square(len) => (1, len.isqrt(), len.isqrt(), true),
            [len] if len % 3 == 0 && is_square(len / 3) => (3, (len / 3).isqrt(), (len / 3).isqrt(), true),
            [height, width] => (1, height, width, true),
            [channels @ (1 | 3), height, width] => (channels, height, width, true),
            [height, width, channels @ (1 | 3 | 4)] => (channels, height, width, false),
            _ => {
                return Err(format!(
                    "has the shape {:?}; give [height, width], or 1 or 3 channels before or after that",
                    &shape[1..]
                ));
            }
        };
        let place = |at: i64| if is_planar { at % channels * height * width + at / channels } else { at };
        let bytes = (0..values.len() as i64).map(|at| values[place(at) as usize].round() as u8).collect();
        Ok(plain_image(bytes, channels as u32, height as u32, width as u32))
    }
}

fn deinterleave(colors: &[[u8; 3]], planes: &mut [u8]) {
    for (channel, plane) in planes.chunks_exact_mut(colors.len()).enumerate() {
        vectorised(
            #[inline(always)]
            || match channel {
                0 => plane.iter_mut().zip(colors).for_each(|(value, [red, ..])| *value = *red),
                1 => plane.iter_mut().zip(colors).for_each(|(value, [_, green, _])| *value = *green),
                _ => plane.iter_mut().zip(colors).for_each(|(value, [.., blue])| *value = *blue),
            },
        );
    }
}

fn plain_image(bytes: Vec<u8>, channels: u32, height: u32, width: u32) -> DynamicImage {
    let image = match channels {
        1 => GrayImage::from_raw(width, height, bytes).map(DynamicImage::from),
        3 => RgbImage::from_raw(width, height, bytes).map(DynamicImage::from),
        _ => RgbaImage::from_raw(width, height, bytes).map(DynamicImage::from),
    };
    image.expect("the bytes have this shape")
}

/// Opens a row's image and hands it to `work`. Bytes of no format are plain pixels if they have the `plain` shape.
fn with_image(
    column: &ArrayRef,
    encoded: &BinaryArray,
    row: usize,
    plain: Option<Pixels>,
    work: impl FnOnce(Opened) -> Outcome,
) -> Outcome {
    if encoded.is_null(row) || column.is_null(row) {
        let path = column.as_struct_opt().and_then(|fields| fields.column_by_name("path"));
        return Err(match path.is_some_and(|path| path.is_valid(row)) {
            true => "holds only paths, and not the images' bytes; embed those, as push_to_hub does, or give the folders".to_owned(),
            false => "is null; replace the image".to_owned(),
        });
    }
    let bytes = encoded.value(row);
    let open = || match (format_of(bytes), plain.filter(|plain| plain.len() == bytes.len() as u64)) {
        (Some(format), _) => Opened::encoded(bytes, format),
        (None, Some(plain)) => {
            Ok(Opened::plain(plain_image(bytes.to_vec(), plain.channels, plain.height, plain.width)))
        }
        _ if bytes.is_empty() => Err("is empty".to_owned()),
        _ => {
            let or_plain =
                plain.map(|plain| format!(", nor {} plain pixels", plain.len())).unwrap_or_default();
            Err(format!("has {} bytes that are neither PNG, JPEG, WebP nor BMP{or_plain}", bytes.len()))
        }
    };
    let outcome =
        catch_decoder_panic(|| Ok(open().and_then(work))).unwrap_or_else(|panic| Err(panic.to_string()));
    outcome.map_err(|problem| format!("{problem}; replace the image"))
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

/// Whether any value is an encoded image, or all are only paths.
pub(crate) fn holds_images(column: &ArrayRef) -> bool {
    encoded(column).is_some_and(|values| {
        values.iter().flatten().any(|bytes| format_of(bytes).is_some())
            || (values.null_count() == values.len() && column.data_type().is_nested())
    })
}

/// Decodes each image of a column, as training would.
pub(crate) fn check_images(name: &str, column: &ArrayRef) -> Findings {
    let Some(encoded) = encoded(column) else { return Findings::default() };
    let decode = |image: Opened| {
        image.size().and_then(|_| image.decode(Pixels::rgb(1, 1), 1.0)).map(|picture| picture.warning)
    };
    Findings::of(
        name,
        (0..encoded.len())
            .into_par_iter()
            .map(|row| with_image(column, encoded, row, None, decode))
            .collect(),
    )
}

/// Whether the columns hold floats that lie within ±1 and are not all whole, where pixels from 0 to 255 are expected.
pub(crate) fn spans_unit_range(samples: &Samples, wanted: &str) -> bool {
    let schema = samples.records().schema_ref();
    let mut has_fraction = false;
    let is_within = columns::select(schema, wanted).unwrap_or_default().into_iter().all(|at| {
        let column = samples.records().column(at);
        let flat = samples.flatten(wanted, column, None).ok();
        flat.and_then(|flat| cast_numbers(wanted, &flat.values, &DataType::Float32).ok()).is_some_and(
            |values| {
                let values = values.as_primitive::<Float32Type>().values();
                has_fraction |= values.iter().any(|value| value.fract() != 0.0);
                values.iter().all(|value| value.abs() <= 1.0)
            },
        )
    });
    is_within && has_fraction
}
