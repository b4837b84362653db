//! Predictions as Parquet files, in the order of the rows. The folder appears whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use crate::panics::catch;
use crate::run::directory::RunDirectory;
use crate::{Error, Result, Samples};

/// A row group waits in memory until it has this many bytes, and then ends its file.
const FILE_BYTES: usize = 64 << 20;

pub(in crate::run) type Reshape = Arc<dyn Fn(&Samples) -> Result<RecordBatch> + Send + Sync>;

pub(in crate::run) struct PredictionFiles {
    directory: RunDirectory,
    reshape: Option<Reshape>,
    /// The schema of the first rows, which all others must have.
    schema: Option<SchemaRef>,
    rows: u64,
    finished: PathBuf,
    unfinished: PathBuf,
    files: usize,
    writer: Option<ArrowWriter<File>>,
}

impl PredictionFiles {
    pub(in crate::run) fn create(
        directory: &RunDirectory,
        reshape: Option<Reshape>,
        replaces: bool,
    ) -> Result<Self> {
        let finished = directory.join("predictions")?;
        let unfinished = directory.join(".predictions")?;
        if finished.exists() && !replaces {
            return Err(Error::settings(format!(
                "{finished:?} holds earlier predictions; move it, or give --replace-predictions"
            )));
        }
        let _ = fs::remove_dir_all(&unfinished);
        fs::create_dir(&unfinished).map_err(|cause| Error::file("create", &unfinished, cause))?;
        let directory = directory.clone();
        Ok(Self { directory, reshape, schema: None, rows: 0, finished, unfinished, files: 0, writer: None })
    }

    pub(in crate::run) fn add(&mut self, samples: &Samples) -> Result<()> {
        let records = match &self.reshape {
            Some(reshape) => nullable(
                &catch(|| reshape(samples)).map_err(|error| error.within("reshaping the predictions"))?,
            )?,
            None => samples.records().clone(),
        };
        let first = self.schema.get_or_insert_with(|| records.schema());
        let own = records.schema_ref();
        if first.fields() != own.fields() {
            return Err(Error::user(format!(
                "some predictions have the columns [{first}] and others [{own}]; give the same each time, \
                 and rows of any length to Predictions::unpadded"
            )));
        }
        self.rows += records.num_rows() as u64;
        self.write(&records).map_err(|cause| self.failed(cause))
    }

    /// Puts the folder in place, and returns the number of rows in it.
    pub(in crate::run) fn finish(mut self) -> Result<u64> {
        let earlier = self.unfinished.with_extension("replaced");
        let renamed = self.close().and_then(|()| {
            self.directory.check().map_err(io::Error::other)?;
            let _ = fs::remove_dir_all(&earlier);
            let _ = fs::rename(&self.finished, &earlier);
            fs::rename(&self.unfinished, &self.finished).inspect(|()| drop(fs::remove_dir_all(&earlier)))
        });
        renamed.map(|()| self.rows).map_err(|cause| self.failed(cause))
    }

    fn write(&mut self, records: &RecordBatch) -> io::Result<()> {
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => {
                self.directory.check().map_err(io::Error::other)?;
                let file = File::create(self.unfinished.join(format!("part-{:06}.parquet", self.files)))?;
                let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
                self.files += 1;
                none.insert(ArrowWriter::try_new(file, records.schema(), Some(properties))?)
            }
        };
        writer.write(records)?;
        if writer.bytes_written() + writer.in_progress_size() >= FILE_BYTES { self.close() } else { Ok(()) }
    }

    fn failed(&self, cause: io::Error) -> Error {
        cause.downcast().unwrap_or_else(|cause| Error::file("write", &self.finished, cause))
    }

    fn close(&mut self) -> io::Result<()> {
        self.writer.take().map_or(Ok(()), |writer| writer.into_inner()?.sync_all())
    }
}

/// Marks all columns as nullable, since Arrow's constructors infer that from each batch's own values.
fn nullable(records: &RecordBatch) -> Result<RecordBatch> {
    let fields = records.schema_ref().fields().iter().map(|field| Field::clone(field).with_nullable(true));
    let schema =
        Schema::new_with_metadata(fields.collect::<Vec<_>>(), records.schema_ref().metadata().clone());
    Ok(RecordBatch::try_new(Arc::new(schema), records.columns().to_vec())?)
}
