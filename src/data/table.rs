//! What the manifest needs from a format.

use std::any::Any;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use crate::{Error, Result};

/// Whatever a format keeps between one read and the next, on one thread.
pub(super) type Cursor = Option<Box<dyn Any + Send>>;

/// One file, or one batch in memory.
pub(super) trait Table: Send + Sync {
    fn schema(&self) -> SchemaRef;

    /// A hash of the contents, or of a summary of them, that ignores the path and the clock.
    fn fingerprint(&self) -> u64;

    /// The runs of rows that no block may straddle, with the decoded size of `columns` in each.
    fn groups(&self, columns: &[usize]) -> Vec<Group>;

    /// Reads `rows` of a group. The result holds at least `columns`, under their names.
    fn read(
        &self,
        columns: &[usize],
        group: usize,
        rows: Range<u64>,
        cursor: &mut Cursor,
    ) -> Result<RecordBatch>;
}

#[derive(Clone, Copy)]
pub(super) struct Group {
    pub(super) rows: u64,
    pub(super) bytes: u64,
}

/// A file that is opened again for each read, so that thousands need no descriptor each.
pub(super) struct Pinned {
    path: PathBuf,
    state: (u64, Option<SystemTime>),
}

impl Pinned {
    pub(super) fn new(path: &Path) -> Result<(Self, File)> {
        let file = File::open(path).map_err(|cause| Error::file("read", path, cause))?;
        let about = file.metadata().map_err(|cause| Error::file("read", path, cause))?;
        Ok((Self { path: path.to_owned(), state: (about.len(), about.modified().ok()) }, file))
    }

    pub(super) fn len(&self) -> u64 {
        self.state.0
    }

    pub(super) fn reopen(&self) -> Result<File> {
        let (now, file) = Self::new(&self.path)?;
        if now.state != self.state {
            return Err(Error::data(
                "the file changed during the run; train on files that nothing is writing",
            ));
        }
        Ok(file)
    }
}
