//! Which sample was in which step, as Parquet files that are named after their first step, and their index.

use std::fs::{self, File};
use std::iter::repeat_n;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, RecordBatch, UInt64Array};
use arrow::datatypes::UInt64Type;
use parquet::arrow::ArrowWriter;
use parquet::basic::Encoding;
use parquet::file::properties::WriterProperties;

use super::log::{Log, LogOpener};
use crate::run::directory::{
    Checksum, RunDirectory, SAMPLE_INDEX, SAMPLE_SOURCES, SAMPLES, SampleFile, numbered, sample_file,
};
use crate::state::Step;
use crate::whole_file::Synced;
use crate::wording::counted;
use crate::{Error, Result};

/// A file is written when it has this many rows, at a checkpoint, and when the run ends.
const FILE_ROWS: usize = 1 << 18;

pub(super) struct SampleLog {
    directory: RunDirectory,
    pub(super) index: Log,
    /// The columns are the epoch, the step, the position and the id.
    columns: [Vec<u64>; 4],
    /// Each sample's source rows. It is empty while all samples are source rows themselves.
    source_rows: Vec<Vec<[u64; 3]>>,
    /// The files that may not be on the disk yet.
    pub(super) unsynced: Vec<PathBuf>,
}

impl SampleLog {
    /// Removes what an earlier start logged from `first_step` on, and checks the rest.
    pub(super) fn open(opener: &mut LogOpener, first_step: u64) -> Result<Self> {
        let directory = opener.directory.clone();
        let mut files = numbered(&directory.join(SAMPLES)?, ".parquet")?;
        for later in files.split_off(&first_step).into_values() {
            fs::remove_file(&later).map_err(|cause| Error::file("remove", &later, cause))?;
        }
        let is_earlier = |step: u64| step < first_step;
        let mut index =
            opener.open(SAMPLE_INDEX, None, |_, line| line["step"].as_u64().is_some_and(is_earlier))?;

        let listed = File::open(&index.path).and_then(SampleFile::read_all);
        let mut damaged = Vec::new();
        for SampleFile { step, checksum } in
            listed.map_err(|cause| Error::file("read", &index.path, cause))?
        {
            files.remove(&step);
            let path = directory.join(sample_file(step))?;
            if !checksum.matches(&path).unwrap_or(false) {
                damaged.push(path);
            }
        }
        if let Some(first) = damaged.first() {
            opener.warnings.push(format!(
                "the sample log has {} missing or damaged, which does not affect the model; the first is {first:?}",
                counted(damaged.len(), "file")
            ));
        }
        // Format 1 has no index, and a damaged one may have lost lines.
        for (step, path) in files {
            let checksum = File::open(&path).and_then(Checksum::of);
            let checksum = checksum.map_err(|cause| Error::file("read", &path, cause))?;
            index.append(&SampleFile { step, checksum })?;
        }
        Ok(Self {
            directory,
            index,
            columns: Default::default(),
            source_rows: Vec::new(),
            unsynced: Vec::new(),
        })
    }

    pub(super) fn add(&mut self, step: &Step) -> Result<()> {
        let [epochs, steps, positions, ids] = &mut self.columns;
        // A file has the same columns throughout, so beside other samples a source row names itself.
        let itself = |&id: &u64| vec![[id, 0, 0]];
        if !step.source_rows.is_empty() {
            self.source_rows.extend(ids[self.source_rows.len()..].iter().map(itself));
            self.source_rows.extend_from_slice(&step.source_rows);
        } else if !self.source_rows.is_empty() {
            self.source_rows.extend(step.sample_ids.iter().map(itself));
        }
        epochs.extend(repeat_n(step.epoch, step.sample_ids.len()));
        steps.extend(repeat_n(step.step, step.sample_ids.len()));
        positions.extend((step.position..).take(step.sample_ids.len()));
        ids.extend(&step.sample_ids);
        if ids.len() >= FILE_ROWS { self.flush() } else { Ok(()) }
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let Some(&step) = self.columns[1].first() else { return Ok(()) };
        let name = sample_file(step);
        let bytes = encode(std::mem::take(&mut self.columns), &std::mem::take(&mut self.source_rows))
            .map_err(std::io::Error::other)?;
        self.directory.write(&name, Synced::Later, |file| file.write_all(&bytes))?;
        self.unsynced.extend([self.directory.join(name)?, self.directory.join(SAMPLES)?]);
        self.index.append(&SampleFile { step, checksum: Checksum::of(&bytes[..])? })
    }
}

/// The steps before a failure are those that one wants to look at.
impl Drop for SampleLog {
    fn drop(&mut self) {
        let _ = self.flush();
    }
}

fn encode(columns: [Vec<u64>; 4], source_rows: &[Vec<[u64; 3]>]) -> parquet::errors::Result<Vec<u8>> {
    let arrays = columns.map(|values| Arc::new(UInt64Array::from(values)) as ArrayRef);
    let lists =
        SAMPLE_SOURCES.into_iter().enumerate().filter(|_| !source_rows.is_empty()).map(|(at, name)| {
            let lists = source_rows.iter().map(|rows| Some(rows.iter().map(|row| Some(row[at]))));
            (name, Arc::new(ListArray::from_iter_primitive::<UInt64Type, _, _>(lists)) as ArrayRef)
        });
    let records = RecordBatch::try_from_iter(
        ["epoch", "step", "position", "sample_id"].into_iter().zip(arrays).chain(lists),
    )?;
    let properties = WriterProperties::builder().set_dictionary_enabled(false);
    let properties = properties.set_encoding(Encoding::DELTA_BINARY_PACKED).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), records.schema(), Some(properties))?;
    writer.write(&records)?;
    writer.into_inner()
}
