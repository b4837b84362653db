//! What a checkpoint keeps of each file.

use std::collections::BTreeMap;
use std::path::Path;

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

    /// Names each file that was added, removed or rewritten between two lists.
    pub(crate) fn changes(before: &[Self], after: &[Self]) -> Vec<String> {
        let before = by_relative_path(before.iter());
        let after = by_relative_path(after.iter());
        let added =
            after.keys().filter(|name| !before.contains_key(*name)).map(|name| format!("{name:?} was added"));
        let others = before.iter().filter_map(|(name, old)| match after.get(name) {
            None => Some(format!("{name:?} was removed")),
            Some(new) => (new != old).then(|| format!("{name:?} was rewritten")),
        });
        added.chain(others).collect()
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

/// Returns each file's fingerprint by its path below the files' common directory, since the mount point may differ.
fn by_relative_path<'a>(files: impl Iterator<Item = &'a FileRecord> + Clone) -> BTreeMap<&'a Path, &'a str> {
    let paths = || files.clone().map(|file| Path::new(&file.path));
    let mut above = paths().next().into_iter().flat_map(|first| first.ancestors().skip(1));
    let root = above.find(|root| paths().all(|path| path.starts_with(root))).unwrap_or(Path::new(""));
    let relative = paths().map(|path| path.strip_prefix(root).unwrap_or(path));
    relative.zip(files.clone().map(|file| file.fingerprint.as_str())).collect()
}
