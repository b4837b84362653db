//! Opens a file with the reader of its format.

use std::borrow::Cow;
use std::sync::Arc;

use clap::ValueEnum;

use super::common::Text;
use super::csv::CsvFile;
use super::detect::{self, unsupported};
use super::image::ImageFile;
use super::ipc::IpcFile;
use super::json::JsonFile;
use super::parquet::ParquetFile;
use super::plain_text::PlainText;
use super::tfrecord::TfRecordFile;
use super::tokens::TokenFile;
use super::webdataset::Shard;
use super::{idx, npy};
use crate::fragment::Fragment;
use crate::listing::{FileGroup, GroupKind, ListedFile};
use crate::options::{Format, ReadOptions};
use crate::storage::{Blob, Spill, Unpacked, members};
use crate::{Error, Result};

pub struct OpenedFragment {
    pub fragment: Arc<dyn Fragment>,
    /// This is `None` for a Zarr store and for a Delta table's file, whose paths say nothing of their rows.
    pub format: Option<Format>,
    /// The format and any compression in words, such as "csv in gzip".
    pub description: Cow<'static, str>,
}

/// Detects the format of `files` and reads their metadata. What has to be unpacked goes to `spill`.
pub fn open(files: &FileGroup, options: &ReadOptions, spill: &Arc<Spill>) -> Result<OpenedFragment> {
    let (fragment, description): (Arc<dyn Fragment>, _) = match &files.kind {
        GroupKind::Files => return open_files(files, options, spill),
        #[cfg(feature = "zarr")]
        GroupKind::Zarr => (Arc::new(super::zarr::ZarrTable::open(files, options)?), "zarr"),
        #[cfg(not(feature = "zarr"))]
        GroupKind::Zarr => (Err(crate::errors::needs_feature("a Zarr store", "zarr"))?, "zarr"),
        #[cfg(feature = "delta")]
        GroupKind::Delta(entry) => {
            let blob = &files.first().blob;
            (
                Arc::new(blob.with_prefetch(|| super::delta::DeltaFile::open(blob.clone(), entry.clone()))?),
                "delta",
            )
        }
    };
    Ok(OpenedFragment { fragment, format: None, description: description.into() })
}

fn open_files(files: &FileGroup, options: &ReadOptions, spill: &Arc<Spill>) -> Result<OpenedFragment> {
    let first = files.first();
    let by_name = detect::by_extension(first.name());
    // There may be millions of image files, so they are not read yet.
    if options.format.or(by_name) == Some(Format::Image) {
        let fragment = Arc::new(ImageFile(first.blob.clone()));
        return Ok(OpenedFragment { fragment, format: Some(Format::Image), description: "image".into() });
    }
    first.blob.with_prefetch(|| {
        let by_document_name =
            options.document_column.as_ref().and(detect::document_by_extension(first.name()));
        let given = options.format.or(by_document_name);
        // Tokens may begin with any format's magic bytes, and an empty text is a document too.
        let is_plain = match given {
            Some(Format::Tokens | Format::Tokens32) => {
                first.blob.len() > 0 && !detect::is_compressed(first.name())
            }
            Some(Format::Text | Format::Lines) => first.blob.len() == 0,
            _ => first.blob.len() == 0 && options.document_column.is_some() && given.or(by_name).is_none(),
        };
        let (content, head) = match is_plain {
            true => (Unpacked { blob: first.blob.clone(), codec: "", damage: None }, Default::default()),
            false => detect::unpack_file(first, spill)?,
        };
        let format = match given {
            Some(given) => Some(given),
            None => detect::by_magic(&head)?.or(by_name),
        };
        // Only TFRecords have checksums of their own, to tell which rows are still good.
        let may_salvage = format == Some(Format::TfRecord) && options.skips_bad_rows;
        if let Some(damage) = &content.damage
            && !may_salvage
        {
            return Err(damage.clone());
        }
        let codec = content.codec;
        let (fragment, format) = open_as(format, content, &head, files, options, spill)?;
        let name = format.to_possible_value().expect("no format is hidden").get_name().to_owned();
        let description = if codec.is_empty() { name } else { format!("{name} in {codec}") };
        Ok(OpenedFragment { fragment, format: Some(format), description: description.into() })
    })
}

/// Opens the `content` of the first of `files`, which begins with `head`. With no `format` it must be text.
fn open_as(
    format: Option<Format>,
    content: Unpacked,
    head: &[u8],
    files: &FileGroup,
    options: &ReadOptions,
    spill: &Arc<Spill>,
) -> Result<(Arc<dyn Fragment>, Format)> {
    let Unpacked { blob, damage, .. } = content;
    let Some(format) = format else { return open_text(None, blob, options, spill) };
    let mut companions = files.companions().iter().map(|file| unpack_companion(file, spill));
    let fragment: Arc<dyn Fragment> = match format {
        Format::Csv | Format::JsonLines | Format::Text | Format::Lines => {
            return open_text(Some(format), blob, options, spill);
        }
        Format::Tokens => Arc::new(TokenFile::open(blob, 2, options)?),
        Format::Tokens32 => Arc::new(TokenFile::open(blob, 4, options)?),
        #[cfg(feature = "avro")]
        Format::Avro => Arc::new(super::avro::AvroFile::open(blob)?),
        #[cfg(not(feature = "avro"))]
        Format::Avro => return Err(crate::errors::needs_feature("Avro", "avro")),
        Format::WebDataset => Arc::new(Shard::open(blob, options)?),
        Format::Parquet => Arc::new(ParquetFile::open(blob)?),
        Format::Arrow => Arc::new(IpcFile::open(blob, spill.clone())?),
        Format::TfRecord => Arc::new(TfRecordFile::open(blob, options.prebatch_size, damage.is_some())?),
        Format::Image => Arc::new(ImageFile(blob)),
        Format::Idx => Arc::new(idx::open(blob, companions.next().transpose()?)?),
        Format::Numpy if head.starts_with(b"PK") => {
            Arc::new(npy::open_archive(members(&blob)?, options, spill)?)
        }
        Format::Numpy => {
            let arrays = [Ok((files.first(), blob))].into_iter().chain(companions).collect::<Result<_>>()?;
            Arc::new(npy::open_files(arrays, options, spill)?)
        }
    };
    Ok((fragment, format))
}

fn open_text(
    format: Option<Format>,
    blob: Blob,
    options: &ReadOptions,
    spill: &Spill,
) -> Result<(Arc<dyn Fragment>, Format)> {
    let text = Text::open(blob.clone(), options, spill)?;
    if format.is_none() && text.is_binary() {
        // These three letters may begin a text too.
        if blob.read_up_to(0, 3)? == b"ORC"[..] {
            return Err(unsupported("ORC"));
        }
        return Err(unsupported(
            "in no known format (token ids need --format tokens, and UTF-16 with no byte order mark --encoding)",
        ));
    }
    text.check_encoding()?;
    let otherwise = if options.document_column.is_some() { Format::Text } else { Format::Csv };
    let format = format.unwrap_or(if text.is_json() { Format::JsonLines } else { otherwise });
    let fragment: Arc<dyn Fragment> = match format {
        Format::JsonLines => Arc::new(JsonFile::open(text, options)?),
        Format::Csv => Arc::new(CsvFile::open(text, options)?),
        _ => Arc::new(PlainText::open(text, format == Format::Lines, options)?),
    };
    Ok((fragment, format))
}

fn unpack_companion<'a>(file: &'a ListedFile, spill: &Spill) -> Result<(&'a ListedFile, Blob)> {
    detect::unpack_file(file, spill)
        .and_then(|(content, _)| content.damage.map_or(Ok((file, content.blob)), Err))
        .map_err(|error: Error| error.within(format!("{:?} beside it", file.path)))
}
