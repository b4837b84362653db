//! Tells a file's format from its first bytes, and from its name where those say nothing.

use std::sync::Arc;

use clap::ValueEnum;

use super::archive::members;
use super::csv::CsvFile;
use super::image::ImageFile;
use super::ipc::Ipc;
use super::json::JsonLines;
use super::parquet::Parquet;
use super::text::Text;
use super::tfrecord::{self, TfRecords};
use super::{NPY_MAGIC, Stored, idx, npy};
use crate::data::Source;
use crate::data::listing::{Entry, Unit};
use crate::data::storage::{Spill, Unpacked, unpack};
use crate::{Error, Result};

/// How a file is laid out, inside any compression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
#[non_exhaustive]
pub enum Format {
    /// Apache Parquet
    Parquet,
    /// An Arrow IPC file or stream, or Feather 2
    #[value(aliases = ["ipc", "feather"])]
    Arrow,
    /// Text with any separator
    #[value(alias = "tsv")]
    Csv,
    /// A JSON object on each line
    #[value(name = "jsonl", aliases = ["json", "ndjson"])]
    JsonLines,
    /// Records of tf.train.Example
    #[value(name = "tfrecord")]
    TfRecord,
    /// NumPy's npy and npz
    #[value(aliases = ["npy", "npz"])]
    Numpy,
    /// MNIST's format
    Idx,
    /// A PNG or JPEG file, as one row
    Image,
}

const FOREIGN: [(&[u8], &str); 10] = [
    (b"FEA1", "Feather 1"),
    (b"PARE", "encrypted Parquet"),
    (b"ORC\x08", "ORC"),
    (b"Obj\x01", "Avro"),
    (b"\x89HDF", "HDF5"),
    (b"SQLite format 3", "an SQLite database"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook"),
    (b"\x80\x04\x95", "a Python pickle"),
    (b"\x80\x05\x95", "a Python pickle"),
    (b"version https://git-lfs", "only a pointer of Git LFS"),
];

fn foreign(what: &str) -> Error {
    Error::data(format!(
        "is {what}; give Parquet, Arrow, CSV, JSON Lines, TFRecord, NumPy, IDX, PNG or JPEG, or leave it out"
    ))
}

/// Also gives the format and any compression, in words.
pub(in crate::data) fn open(
    unit: &Unit,
    source: &Source,
    spill: &Arc<Spill>,
) -> Result<(Arc<dyn Stored>, Format, String)> {
    let first = &unit.0[0];
    // There may be millions, so they are not read yet.
    if source.format.or(by_extension(first.name())) == Some(Format::Image) {
        return Ok((Arc::new(ImageFile(first.blob.clone())), Format::Image, "image".to_owned()));
    }
    first.blob.opening(|| {
        let (Unpacked { blob, codec, damage }, head) = content(first, spill)?;
        let named = by_extension(first.name());
        let format = source.format.or(by_magic(&head));
        if let Some((_, what)) = FOREIGN.iter().find(|(magic, _)| format.is_none() && head.starts_with(magic))
        {
            return Err(foreign(what));
        }
        let format = format.or(named);
        // Only TFRecords have checksums of their own, to tell which rows are still good.
        if let Some(damage) =
            damage.clone().filter(|_| format != Some(Format::TfRecord) || source.most_bad_rows() == 0)
        {
            return Err(damage);
        }
        let others = || {
            unit.0[1..].iter().map(|other| {
                {
                    let (Unpacked { blob, damage, .. }, _) = content(other, spill)?;
                    damage.map_or(Ok((other, blob)), Err)
                }
                .map_err(|error: Error| error.within(format!("{:?} beside it", other.path)))
            })
        };
        let (stored, format): (Arc<dyn Stored>, _) = match format {
            Some(format @ Format::Parquet) => (Arc::new(Parquet::open(blob)?), format),
            Some(format @ Format::Arrow) => (Arc::new(Ipc::open(blob, spill.clone())?), format),
            Some(format @ Format::TfRecord) => {
                (Arc::new(TfRecords::open(blob, source.prebatch_size, damage.is_some())?), format)
            }
            Some(format @ Format::Image) => (Arc::new(ImageFile(blob)), format),
            Some(format @ Format::Idx) => (Arc::new(idx::open(blob, others().next().transpose()?)?), format),
            Some(format @ Format::Numpy) if head.starts_with(b"PK") => {
                (Arc::new(npy::open_archive(members(&blob)?, source, spill)?), format)
            }
            Some(format @ Format::Numpy) => {
                let files = [Ok((first, blob))].into_iter().chain(others()).collect::<Result<_>>()?;
                (Arc::new(npy::open_files(files, source, spill)?), format)
            }
            Some(Format::Csv | Format::JsonLines) | None => {
                let text = Text::new(blob, source.encoding.as_deref(), spill)?;
                match format {
                    None if text.is_binary() => return Err(foreign("in no known format")),
                    Some(Format::JsonLines) => (Arc::new(JsonLines::open(text, source)?), Format::JsonLines),
                    None if text.is_json() => (Arc::new(JsonLines::open(text, source)?), Format::JsonLines),
                    _ => (Arc::new(CsvFile::open(text, source)?), Format::Csv),
                }
            }
        };
        let name = format.to_possible_value().expect("no format is hidden").get_name().to_owned();
        Ok((stored, format, if codec.is_empty() { name } else { format!("{name} in {codec}") }))
    })
}

/// What is inside any compression, and its first bytes.
fn content(entry: &Entry, spill: &Spill) -> Result<(Unpacked, bytes::Bytes)> {
    let head = entry.blob.read_up_to(0, 32)?;
    let plain = |blob, codec| Unpacked { blob, codec, damage: None };
    let unpacked = match &head[..] {
        _ if tfrecord::begins(&head) => None,
        [b'P', b'K', 3, 4, ..] => match &members(&entry.blob)?[..] {
            all if all.iter().all(|member| member.name.ends_with(".npy")) => None,
            all if all.iter().any(|member| member.name == "xl/workbook.xml") => {
                return Err(foreign("an Excel workbook"));
            }
            [only] => Some(plain(only.content(spill)?, "zip")),
            _ => {
                return Err(Error::data(
                    "is a zip archive of several files; unpack it, and give the directory",
                ));
            }
        },
        _ => unpack(&entry.blob, &head, spill)?,
    };
    let head = unpacked.as_ref().map_or(Ok(head), |unpacked| unpacked.blob.read_up_to(0, 32))?;
    let unpacked = unpacked.unwrap_or_else(|| plain(entry.blob.clone(), ""));
    if head.is_empty() {
        return Err(unpacked
            .damage
            .unwrap_or_else(|| Error::data("the file is empty; write it again or remove it")));
    }
    Ok((unpacked, head))
}

fn by_magic(head: &[u8]) -> Option<Format> {
    match head {
        _ if tfrecord::begins(head) => Some(Format::TfRecord),
        _ if head.starts_with(NPY_MAGIC) => Some(Format::Numpy),
        _ if idx::begins(head) => Some(Format::Idx),
        [b'P', b'A', b'R', b'1', ..=31, ..] => Some(Format::Parquet),
        [b'P', b'K', 3, 4, ..] => Some(Format::Numpy),
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] | [0xff, 0xff, 0xff, 0xff, ..] => Some(Format::Arrow),
        [0x89, b'P', b'N', b'G', ..] | [0xff, 0xd8, 0xff, ..] => Some(Format::Image),
        _ => None,
    }
}

fn by_extension(name: &str) -> Option<Format> {
    let name = name.to_lowercase();
    let mut parts = name.rsplit('.').skip_while(|part| ["gz", "zst", "bz2", "xz", "zip"].contains(part));
    match parts.next()? {
        _ if name.contains("-idx") && name.contains("ubyte") => Some(Format::Idx),
        "png" | "jpg" | "jpeg" => name.ends_with('g').then_some(Format::Image),
        tfrecord if tfrecord.starts_with("tfrec") => Some(Format::TfRecord),
        "image" | "numpy" | "idx" => None,
        other => Format::from_str(other, true).ok(),
    }
}
