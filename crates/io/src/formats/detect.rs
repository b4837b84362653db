//! Tells a file's format from its first bytes, and from its name where those say nothing.

use bytes::Bytes;
use clap::ValueEnum;

use super::npy::NPY_MAGIC;
use super::{idx, tfrecord, webdataset};
use crate::listing::{COMPRESSED, ListedFile, is_image};
use crate::options::Format;
use crate::storage::{Spill, Unpacked, members, unpack};
use crate::{Error, Result};

/// The magic bytes of formats that people may try, so that the error can name them.
const UNSUPPORTED: [(&[u8], &str); 9] = [
    (b"FEA1", "Feather 1"),
    (b"PARE", "encrypted Parquet"),
    (b"ORC\x08", "ORC"),
    (b"\x89HDF", "HDF5"),
    (b"SQLite format 3", "an SQLite database"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook"),
    (b"\x80\x04\x95", "a Python pickle"),
    (b"\x80\x05\x95", "a Python pickle"),
    (b"version https://git-lfs", "only a pointer of Git LFS"),
];

/// A tar file has its magic bytes this far in.
const HEAD_BYTES: u64 = 264;

pub(super) fn unsupported(what: &str) -> Error {
    Error::data(format!(
        "is {what}; convert it to a format that --help lists under --format, such as Parquet, or leave it out"
    ))
}

/// Returns what is inside any compression, and its first bytes.
pub(super) fn unpack_file(file: &ListedFile, spill: &Spill) -> Result<(Unpacked, Bytes)> {
    let head = file.blob.read_up_to(0, HEAD_BYTES)?;
    let plain = |blob, codec| Unpacked { blob, codec, damage: None };
    let unpacked = match &head[..] {
        _ if tfrecord::has_magic(&head) => None,
        [b'P', b'K', 3, 4, ..] => match &members(&file.blob)?[..] {
            all if all.iter().all(|member| member.name.ends_with(".npy")) => None,
            all if all.iter().any(|member| member.name == "xl/workbook.xml") => {
                return Err(unsupported("an Excel workbook"));
            }
            [only] => Some(plain(only.content(spill)?, "zip")),
            _ => {
                return Err(Error::data(
                    "is a zip archive of several files; unpack it, and give the directory",
                ));
            }
        },
        _ => unpack(&file.blob, &head, spill)?,
    };
    let head = unpacked.as_ref().map_or(Ok(head), |unpacked| unpacked.blob.read_up_to(0, HEAD_BYTES))?;
    let unpacked = unpacked.unwrap_or_else(|| plain(file.blob.clone(), ""));
    if head.is_empty() {
        return Err(unpacked
            .damage
            .unwrap_or_else(|| Error::data("the file is empty; write it again or remove it")));
    }
    Ok((unpacked, head))
}

/// Returns the format that begins with `head`, and refuses one that is known but cannot be read.
pub(super) fn by_magic(head: &[u8]) -> Result<Option<Format>> {
    Ok(match head {
        _ if tfrecord::has_magic(head) => Some(Format::TfRecord),
        _ if head.starts_with(NPY_MAGIC) => Some(Format::Numpy),
        _ if webdataset::has_magic(head) => Some(Format::WebDataset),
        [b'O', b'b', b'j', 1, ..] => Some(Format::Avro),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some(Format::Image),
        _ if idx::has_magic(head) => Some(Format::Idx),
        [b'P', b'A', b'R', b'1', ..=31, ..] => Some(Format::Parquet),
        [b'P', b'K', 3, 4, ..] => Some(Format::Numpy),
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] | [0xff, 0xff, 0xff, 0xff, ..] => Some(Format::Arrow),
        [0x89, b'P', b'N', b'G', ..] | [0xff, 0xd8, 0xff, ..] => Some(Format::Image),
        _ => match UNSUPPORTED.iter().find(|(magic, _)| head.starts_with(magic)) {
            Some((_, what)) => return Err(unsupported(what)),
            None => None,
        },
    })
}

pub(super) fn is_compressed(name: &str) -> bool {
    name.to_lowercase().rsplit('.').next().is_some_and(|ending| COMPRESSED.contains(&ending))
}

/// Returns the last part of a lowercase name, before those of any compression.
fn extension(name: &str) -> Option<&str> {
    name.rsplit('.').find(|part| !COMPRESSED.contains(part))
}

/// Returns the format of a document whose name settles it, whatever it begins with.
pub(super) fn document_by_extension(name: &str) -> Option<Format> {
    match extension(&name.to_lowercase())? {
        "txt" | "text" | "md" => Some(Format::Text),
        "bin" => Some(Format::Tokens),
        _ => None,
    }
}

pub(super) fn by_extension(name: &str) -> Option<Format> {
    let name = name.to_lowercase();
    match extension(&name)? {
        _ if name.contains("-idx") && name.contains("ubyte") => Some(Format::Idx),
        _ if is_image(&name) => Some(Format::Image),
        tfrecord if tfrecord.starts_with("tfrec") => Some(Format::TfRecord),
        "image" | "webdataset" | "numpy" | "idx" | "text" | "lines" | "tokens" | "tokens32" => None,
        other => Format::from_str(other, true).ok(),
    }
}
