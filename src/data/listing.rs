//! From the paths that the user gives to a sorted list of distinct files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::idx;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Listing {
    pub(super) files: Vec<PathBuf>,
    /// What was left out that the user might have expected.
    pub(super) warnings: Vec<String>,
    /// Resolved directories, so that a link back to a parent is followed once.
    visited: BTreeSet<PathBuf>,
    held_out: bool,
}

impl Listing {
    pub(super) fn new(paths: &[PathBuf], held_out: bool) -> Result<Self> {
        let mut listing = Self { held_out, ..Self::default() };
        for path in paths {
            listing.add_path_or_pattern(path)?;
        }
        listing.files.sort();
        // A label file is read with its image file, so it counts as seen already.
        let labels = listing.files.iter().filter_map(|file| idx::label_file(file));
        let mut seen: BTreeSet<_> = labels.map(|file| resolved(&file)).collect::<Result<_>>()?;
        for file in std::mem::take(&mut listing.files) {
            if seen.insert(resolved(&file)?) {
                listing.files.push(file);
            }
        }
        let named = |start| {
            listing
                .files
                .iter()
                .find(|file| file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start)))
        };
        if let (Some(_), Some(test)) = (named("train-images"), named("t10k-images")) {
            listing.warnings.push(format!(
                "{test:?} looks like the test set, and is read together with the training set"
            ));
        }
        Ok(listing)
    }

    fn add_path_or_pattern(&mut self, path: &Path) -> Result<()> {
        let text = path.to_str().unwrap_or_default();
        if path.exists() || !text.contains(['*', '?', '[']) {
            let before = self.files.len();
            self.visited.clear();
            self.add(path)?;
            if self.files.len() == before {
                return Err(Error::data(format!("{path:?} holds no data files; check the path")));
            }
            return Ok(());
        }
        let matches = glob::glob(text)
            .map_err(|cause| Error::settings(format!("{path:?} is not a valid pattern: {}", cause.msg)))?;
        // Names that the pattern spells out are wanted, even those that look hidden.
        let spelled: BTreeSet<_> = path.iter().collect();
        let mut found = false;
        for entry in matches {
            let entry = entry.map_err(|cause| {
                let directory = cause.path().to_owned();
                Error::file("list", &directory, cause.into())
            })?;
            let mut matched = entry.iter().filter(|name| !spelled.contains(name));
            if !matched.any(|name| is_leftover(&name.to_string_lossy())) {
                found = true;
                self.add(&entry)?;
            }
        }
        if !found {
            return Err(Error::data(format!("no file matches {path:?}; check the pattern")));
        }
        Ok(())
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let about = fs::metadata(path).map_err(|cause| Error::file("read", path, cause))?;
        if about.is_dir() {
            return self.add_directory(path);
        }
        if !about.is_file() {
            return Err(Error::data(format!(
                "{path:?} is a pipe or a device, and each epoch reads the data again; save it to a file"
            )));
        }
        self.files.push(path.to_owned());
        Ok(())
    }

    fn add_directory(&mut self, directory: &Path) -> Result<()> {
        if !self.visited.insert(resolved(directory)?) {
            return Ok(());
        }
        if directory.join("_delta_log").is_dir() {
            return Err(Error::data(format!(
                "{directory:?} is a Delta table, whose files include superseded rows; export it to plain Parquet"
            )));
        }
        let names = fs::read_dir(directory)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
            .map_err(|cause| Error::file("list", directory, cause));
        let names: BTreeSet<_> = names?;
        let has = |start: &str| names.iter().any(|name| name.to_string_lossy().starts_with(start));
        let has_both = has("train-images") && has("t10k-images");
        let (other, role) = if self.held_out { ("train-", "training") } else { ("t10k-", "test") };
        for name in names {
            let (path, name) = (directory.join(&name), name.to_string_lossy());
            if has_both && name.starts_with(other) {
                if name.contains("images") {
                    self.warnings.push(format!("{path:?} is the {role} set, so it is left out"));
                }
            } else if !is_leftover(&name) {
                self.add(&path)?;
            }
        }
        Ok(())
    }
}

/// Spark's rule for markers, checksums and unfinished output.
fn is_leftover(name: &str) -> bool {
    name.starts_with('.') || (name.starts_with('_') && !name.contains('=')) || name.ends_with("._COPYING_")
}

fn resolved(path: &Path) -> Result<PathBuf> {
    fs::canonicalize(path).map_err(|cause| Error::file("read", path, cause))
}
