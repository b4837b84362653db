//! What a checkpoint keeps of each file.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::opening::OpenFile;

/// Enough of a file to find it again at another mount point, or to go on without it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct FileRecord {
    pub(crate) first_sample_id: u64,
    pub(crate) path: String,
    pub(crate) relative: String,
    pub(crate) fingerprint: String,
    /// The row count of each block.
    pub(crate) blocks: Vec<u64>,
    /// The decoded size, by which a packed epoch is cut into windows.
    #[serde(default)]
    pub(crate) bytes: u64,
}

impl FileRecord {
    pub(super) fn new(file: &OpenFile, first_sample_id: u64, blocks: Vec<u64>, bytes: u64) -> Self {
        let (relative, fingerprint) = identity(file);
        Self { first_sample_id, path: file.path.to_string(), relative, fingerprint, blocks, bytes }
    }

    pub(crate) fn rows(&self) -> u64 {
        self.blocks.iter().sum()
    }

    pub(crate) fn to_json(&self) -> Value {
        json!({"path": self.path, "first_sample_id": self.first_sample_id, "rows": self.rows(), "fingerprint": self.fingerprint})
    }
}

/// Returns what tells one file from another, whatever the mount point.
pub(super) fn identity(file: &OpenFile) -> (String, String) {
    (file.relative().to_owned(), fingerprint(file))
}

pub(super) fn fingerprint(file: &OpenFile) -> String {
    format!("{:016x}", file.fingerprint)
}
