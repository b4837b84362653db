//! One file of a listing.

use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, LazyLock};

use crate::storage::Blob;

/// A file that has been found, but not opened.
#[derive(Clone)]
pub struct ListedFile {
    /// The path for messages, without any password or query.
    pub path: Arc<str>,
    /// How many of the last parts of the path lie below the directory that the user gave.
    pub depth: usize,
    /// Whether the user gave a directory, and not a pattern or the file.
    pub in_directory: bool,
    pub(crate) blob: Blob,
    /// A hash that changes when the file does.
    pub(super) stamp: u64,
    /// Two hashes of a path that is the same for all names of one file. One might collide among millions.
    pub(super) identity: [u64; 2],
}

/// Stands in for a value that would take more memory for each file. It holds only within this process.
pub(super) fn hash(value: impl Hash) -> u64 {
    static STATE: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    STATE.hash_one(value)
}

pub(super) fn identity(path: impl Hash) -> [u64; 2] {
    [0, 1].map(|half| hash((half, &path)))
}

impl ListedFile {
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Returns the path without the mount point.
    pub fn relative(&self) -> &str {
        self.path
            .rmatch_indices('/')
            .nth(self.depth - 1)
            .map_or(&self.path[..], |(at, _)| &self.path[at + 1..])
    }

    pub(super) fn directory(&self) -> &str {
        &self.path[..self.path.len() - self.name().len()]
    }
}
