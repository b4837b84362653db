//! Predictions as Parquet files, in the order of the rows. The folder appears whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use crate::{Error, Result};

/// A row group waits in memory until it has this many bytes, and then ends its file.
const FILE_BYTES: usize = 64 << 20;

pub(super) struct Predictions {
    finished: PathBuf,
    unfinished: PathBuf,
    files: usize,
    writer: Option<ArrowWriter<File>>,
}

impl Predictions {
    pub(super) fn create(run: &Path) -> Result<Self> {
        let (finished, unfinished) = (run.join("predictions"), run.join(".predictions"));
        if finished.exists() {
            return Err(Error::settings(format!(
                "{finished:?} holds earlier predictions; move or remove it"
            )));
        }
        let _ = fs::remove_dir_all(&unfinished);
        fs::create_dir(&unfinished).map_err(|cause| Error::file("create", &unfinished, cause))?;
        Ok(Self { finished, unfinished, files: 0, writer: None })
    }

    pub(super) fn add(&mut self, records: &RecordBatch) -> Result<()> {
        self.write(records).map_err(|cause| Error::file("write", &self.finished, cause))
    }

    pub(super) fn finish(mut self) -> Result<()> {
        let renamed = self.close().and_then(|()| fs::rename(&self.unfinished, &self.finished));
        renamed.map_err(|cause| Error::file("write", &self.finished, cause))
    }

    fn write(&mut self, records: &RecordBatch) -> io::Result<()> {
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => {
                let file = File::create(self.unfinished.join(format!("part-{:06}.parquet", self.files)))?;
                let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
                self.files += 1;
                none.insert(ArrowWriter::try_new(file, records.schema(), Some(properties))?)
            }
        };
        writer.write(records)?;
        if writer.bytes_written() + writer.in_progress_size() >= FILE_BYTES { self.close() } else { Ok(()) }
    }

    fn close(&mut self) -> io::Result<()> {
        self.writer.take().map_or(Ok(()), |writer| writer.into_inner()?.sync_all())
    }
}
