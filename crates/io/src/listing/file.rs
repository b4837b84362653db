//! One file of a listing.

use std::path::PathBuf;

use crate::storage::Blob;

/// A file that has been found, but not opened.
#[derive(Clone)]
pub struct ListedFile {
    /// The path for messages, without any password or query.
    pub path: String,
    /// How many of the last parts of the path lie below the directory that the user gave.
    pub depth: usize,
    /// Whether the user gave a directory, and not a pattern or the file.
    pub in_directory: bool,
    pub(crate) blob: Blob,
    /// A text that changes when the file does.
    pub(super) stamp: String,
    /// A path that is the same for all names of one file.
    pub(super) identity: PathBuf,
}

impl ListedFile {
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Returns the path without the mount point.
    pub fn relative(&self) -> &str {
        self.path.rmatch_indices('/').nth(self.depth - 1).map_or(&self.path, |(at, _)| &self.path[at + 1..])
    }

    pub(super) fn directory(&self) -> &str {
        &self.path[..self.path.len() - self.name().len()]
    }
}
