//! Zip archives, which npz files are.

use std::io::{Read, Seek};

use zip::ZipArchive;
use zip::read::{ArchiveOffset, Config};
use zip::result::ZipResult;

use super::blob::Blob;
use super::spill::Spill;
use crate::errors::damaged;
use crate::{Error, Result};

/// A file in an archive.
pub(crate) struct Member {
    pub(crate) name: String,
    stored: Blob,
    deflated: bool,
    pub(crate) checksum: u32,
}

impl Member {
    pub(crate) fn content(&self, spill: &Spill) -> Result<Blob> {
        if self.deflated { spill.keep_inflated(&self.stored, self.checksum) } else { Ok(self.stored.clone()) }
    }
}

pub(crate) fn members(blob: &Blob) -> Result<Vec<Member>> {
    let broken = |cause| damaged("a zip archive", cause);
    let mut archive = open_zip(blob.stream()).map_err(broken)?;
    let mut members = Vec::new();
    for index in 0..archive.len() {
        let file = archive.by_index_raw(index).map_err(broken)?;
        let name = file.name().map_err(broken)?.into_owned();
        let deflated = file.compression() == zip::CompressionMethod::Deflated;
        if file.encrypted() || !(deflated || file.compression() == zip::CompressionMethod::Stored) {
            return Err(Error::data(format!(
                "{name:?} in it is encrypted or unusually packed; unpack it yourself"
            )));
        }
        let start = file.data_start().unwrap_or(u64::MAX);
        if !file.is_dir() && !name.starts_with("__MACOSX/") {
            let stored = blob.slice(start..start.saturating_add(file.compressed_size()))?;
            members.push(Member { name, stored, deflated, checksum: file.crc32() });
        }
    }
    Ok(members)
}

/// Opens a zip file that starts at the start of `source`.
///
/// The crate would otherwise guess where it starts, and guesses wrong for some with zip64 records that they do not need.
pub fn open_zip<R: Read + Seek>(source: R) -> ZipResult<ZipArchive<R>> {
    ZipArchive::with_config(Config { archive_offset: ArchiveOffset::Known(0) }, source)
}
