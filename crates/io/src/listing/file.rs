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
    pub found_by: FoundBy,
    pub(crate) blob: Blob,
    /// A hash that changes when the file does.
    pub(super) stamp: u64,
    /// Two hashes of a path that is the same for all names of one file. One might collide among millions.
    pub(super) identity: [u64; 2],
}

/// What the user gave.
#[derive(Clone, Copy, PartialEq)]
pub enum FoundBy {
    Name,
    Pattern,
    Directory,
    /// Another file. This one is no data, but may record which files of its folder are.
    Neighbour,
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

    /// Returns a number that is the same for all names of one file, within this process.
    pub fn identity(&self) -> u64 {
        self.identity[0]
    }

    pub(crate) fn directory(&self) -> &str {
        &self.path[..self.path.len() - self.name().len()]
    }
}
