//! Files that hold different columns of the same rows.

use std::collections::HashMap;

use super::file::{FoundBy, ListedFile, hash};
use super::names;

/// One file, or several that hold different columns of the same rows. The first names the group.
pub struct FileGroup {
    first: ListedFile,
    companions: Vec<ListedFile>,
    pub(crate) kind: GroupKind,
}

pub(crate) enum GroupKind {
    Files,
    /// The first file stands for the store's folder, and the others are all that is in it.
    Zarr,
    #[cfg(feature = "delta")]
    Delta(std::sync::Arc<super::table_file::TableFile>),
}

impl FileGroup {
    pub(super) fn new(first: ListedFile, companions: Vec<ListedFile>, kind: GroupKind) -> Self {
        Self { first, companions, kind }
    }

    pub fn first(&self) -> &ListedFile {
        &self.first
    }

    pub(crate) fn companions(&self) -> &[ListedFile] {
        &self.companions
    }

    pub fn is_remote(&self) -> bool {
        self.first.blob.is_remote()
    }

    /// Returns a number that changes when any of the files does.
    pub fn stamp(&self) -> u64 {
        self.companions.iter().fold(self.first.stamp, |stamp, file| hash((stamp, file.stamp)))
    }

    fn has(&self, name: &str) -> bool {
        self.first.name() == name || self.companions.iter().any(|file| file.name() == name)
    }
}

/// Groups an IDX label file with its image file, and `y_3.npy` with `x_3.npy`.
pub(super) fn group(files: Vec<ListedFile>) -> Vec<FileGroup> {
    let mut groups = Vec::<FileGroup>::with_capacity(files.len());
    let mut by_key = HashMap::<String, usize>::new();
    for file in files {
        let shard = npy_stem(file.name()).map(|stem| {
            format!("{}*{}", file.directory(), &stem[npy_column(file.name()).len().min(stem.len())..])
        });
        let found = by_key.get(shard.as_deref().unwrap_or(&file.path)).copied();
        match found.filter(|&at| !groups[at].has(file.name())) {
            Some(at) => groups[at].companions.push(file),
            None => {
                let labels = names::label_files(file.name())
                    .into_iter()
                    .map(|name| format!("{}{name}", file.directory()));
                by_key.extend(labels.chain(shard).map(|key| (key, groups.len())));
                groups.push(FileGroup::new(file, Vec::new(), GroupKind::Files));
            }
        }
    }
    groups
}

/// Takes the files of each Zarr store out of `files`.
pub(super) fn take_zarr_stores(files: &mut Vec<ListedFile>) -> Vec<FileGroup> {
    let mut stores = Vec::new();
    let is_marker = |file: &&ListedFile| {
        file.found_by != FoundBy::Name && [".zgroup", ".zarray", "zarr.json"].contains(&file.name())
    };
    while let Some(marker) = files.iter().filter(is_marker).min_by_key(|file| file.depth).cloned() {
        let folder = marker.directory();
        let members = files.extract_if(.., |file| file.path.starts_with(folder)).collect();
        let path = folder.strip_suffix('/').unwrap_or(".").into();
        let first = ListedFile { path, depth: marker.depth.saturating_sub(1).max(1), ..marker };
        stores.push(FileGroup::new(first, members, GroupKind::Zarr));
    }
    stores
}

fn npy_stem(name: &str) -> Option<&str> {
    name.strip_suffix(".npy").or(name.strip_suffix(".npy.gz"))
}

/// Returns an npy file's name without its extension and the number of its shard. That may be empty.
pub(crate) fn npy_column(name: &str) -> &str {
    npy_stem(name)
        .unwrap_or_default()
        .trim_end_matches(|one: char| one.is_ascii_digit() || "_-.".contains(one))
}
