//! What to read, as the user names it.

use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;

/// Files or Arrow batches to train on, and the columns to take from them.
///
/// Nothing is opened until the run starts. A path or a string converts to a source.
///
/// ```
/// use epochflow::Source;
///
/// let digits = Source::files(["digits/2025", "digits/extra-*.parquet"]).columns(["image", "label"]);
/// ```
#[derive(Clone, Debug)]
pub struct Source {
    pub(super) location: Location,
    pub(super) columns: Option<Vec<String>>,
    /// In a directory with a training set and a test set, this takes the test set.
    pub(crate) held_out: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Location {
    Files(Vec<PathBuf>),
    Memory(Vec<RecordBatch>),
}

impl Source {
    /// Parquet or IDX files, directories of them, or glob patterns.
    ///
    /// Files are sorted by path, and one that is named twice is read once. Every process of a
    /// cluster must see the same files, though not at the same mount point.
    pub fn files(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        let paths = paths.into_iter().map(|path| path.as_ref().to_owned()).collect();
        Self { location: Location::Files(paths), columns: None, held_out: false }
    }

    /// Arrow batches in memory. Every process of a cluster must hold the same ones.
    pub fn batches(batches: impl IntoIterator<Item = RecordBatch>) -> Self {
        Self { location: Location::Memory(batches.into_iter().collect()), columns: None, held_out: false }
    }

    /// Reads only these columns instead of all of the first file's.
    ///
    /// An entry is a name, a pattern such as `pixel*`, or several of those separated by commas.
    pub fn columns(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.columns = Some(columns.into_iter().map(Into::into).collect());
        self
    }

    /// Also reads `extra`, if only some columns are read.
    pub(crate) fn widened(mut self, extra: &[String]) -> Self {
        self.columns.iter_mut().for_each(|columns| columns.extend_from_slice(extra));
        self
    }

    /// The same columns from other files.
    pub(crate) fn relocated(self, paths: &[PathBuf]) -> Self {
        Self { location: Location::Files(paths.to_vec()), ..self }
    }
}

impl<P: AsRef<Path>> From<P> for Source {
    fn from(path: P) -> Self {
        Self::files([path])
    }
}
