//! Which sample was in which step, as Parquet files that are named after their first step.

use std::fs;
use std::iter::repeat_n;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use parquet::arrow::ArrowWriter;
use parquet::basic::Encoding;
use parquet::file::properties::WriterProperties;

use crate::run::directory::numbered;
use crate::state::Step;
use crate::whole_file::{self, Synced};
use crate::{Error, Result};

/// A file is written when it has this many rows, at a checkpoint, and when the run ends.
const FILE_ROWS: usize = 1 << 18;

pub(super) struct SampleLog {
    directory: PathBuf,
    /// The columns are the epoch, the step, the position and the id.
    columns: [Vec<u64>; 4],
    /// The files that may not be on the disk yet.
    pub(super) unsynced: Vec<PathBuf>,
}

impl SampleLog {
    /// Removes what an earlier start logged from `first_step` on.
    pub(super) fn new(directory: PathBuf, first_step: u64) -> Result<Self> {
        for later in numbered(&directory, ".parquet")?.split_off(&first_step).into_values() {
            fs::remove_file(&later).map_err(|cause| Error::file("remove", &later, cause))?;
        }
        Ok(Self { directory, columns: Default::default(), unsynced: Vec::new() })
    }

    pub(super) fn add(&mut self, step: &Step) -> Result<()> {
        let [epochs, steps, positions, ids] = &mut self.columns;
        epochs.extend(repeat_n(step.epoch, step.sample_ids.len()));
        steps.extend(repeat_n(step.step, step.sample_ids.len()));
        positions.extend((step.position..).take(step.sample_ids.len()));
        ids.extend(&step.sample_ids);
        if ids.len() >= FILE_ROWS { self.flush() } else { Ok(()) }
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let Some(first_step) = self.columns[1].first() else { return Ok(()) };
        let path = self.directory.join(format!("step-{first_step:012}.parquet"));
        let bytes = encode(std::mem::take(&mut self.columns)).map_err(std::io::Error::other)?;
        fs::create_dir_all(&self.directory).map_err(|cause| Error::file("create", &self.directory, cause))?;
        whole_file::write(&path, &bytes, Synced::Later)?;
        self.unsynced.extend([path, self.directory.clone()]);
        Ok(())
    }
}

/// The steps before a failure are those that one wants to look at.
impl Drop for SampleLog {
    fn drop(&mut self) {
        let _ = self.flush();
    }
}

fn encode(columns: [Vec<u64>; 4]) -> parquet::errors::Result<Vec<u8>> {
    let arrays = columns.map(|values| Arc::new(UInt64Array::from(values)) as ArrayRef);
    let records =
        RecordBatch::try_from_iter(["epoch", "step", "position", "sample_id"].into_iter().zip(arrays))?;
    let properties = WriterProperties::builder().set_dictionary_enabled(false);
    let properties = properties.set_encoding(Encoding::DELTA_BINARY_PACKED).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), records.schema(), Some(properties))?;
    writer.write(&records)?;
    writer.into_inner()
}
