//! Files that hold different columns of the same rows.

use std::collections::HashMap;

use super::file::ListedFile;
use super::names;

/// One file, or several that hold different columns of the same rows. The first names the group.
pub struct FileGroup(Vec<ListedFile>);

impl FileGroup {
    pub fn first(&self) -> &ListedFile {
        &self.0[0]
    }

    pub(crate) fn companions(&self) -> &[ListedFile] {
        &self.0[1..]
    }

    pub fn is_remote(&self) -> bool {
        self.first().blob.is_remote()
    }

    /// Returns a text that changes when any of the files does.
    pub fn stamp(&self) -> String {
        self.0.iter().map(|file| &file.stamp[..]).collect()
    }
}

/// Groups an IDX label file with its image file, and `y_3.npy` with `x_3.npy`.
pub(super) fn group(files: Vec<ListedFile>) -> Vec<FileGroup> {
    let mut groups = Vec::<FileGroup>::new();
    let mut by_key = HashMap::new();
    for file in files {
        let key = match npy_stem(file.name()) {
            Some(stem) => {
                format!("{}*{}", file.directory(), &stem[npy_column(file.name()).len().min(stem.len())..])
            }
            None => file.path.clone(),
        };
        let fits = |&at: &usize| groups[at].0.iter().all(|other| other.name() != file.name());
        match by_key.get(&key).copied().filter(fits) {
            Some(at) => groups[at].0.push(file),
            None => {
                let labels = names::label_files(file.name())
                    .into_iter()
                    .map(|name| format!("{}{name}", file.directory()));
                by_key.extend(labels.chain([key]).map(|key| (key, groups.len())));
                groups.push(FileGroup(vec![file]));
            }
        }
    }
    groups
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
