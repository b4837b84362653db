//! Files, directories and patterns on a disk.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};

use epochflow_core::open_files;

use super::file::{ListedFile, hash, identity};
use super::names::{LAKES, is_leftover, is_pattern, label_files, lake_refusal};
use crate::storage::open_local;
use crate::{Error, Result};

/// Each listing holds its files while the one before still does, and half of the limit is left for other uses.
const LIMIT_PER_FILE: u64 = 4;

pub(super) struct LocalLister {
    found: Vec<ListedFile>,
    /// Resolved directories, so that a link back to a parent is followed once.
    visited: BTreeSet<PathBuf>,
    /// Directories that are known to be in no Delta, Iceberg or Hudi table.
    outside_lakes: BTreeSet<PathBuf>,
    /// The limit on open files, if the files are to be held.
    limit: Option<u64>,
    files: u64,
}

pub(super) fn without_scheme(path: &Path) -> &Path {
    path.to_str().and_then(|text| text.strip_prefix("file://")).map_or(path, Path::new)
}

impl LocalLister {
    /// With `hold`, the files stay readable when they are removed.
    pub(super) fn new(hold: bool) -> Self {
        let limit = hold.then(open_files::raise_limit);
        Self { found: Vec::new(), visited: BTreeSet::new(), outside_lakes: BTreeSet::new(), limit, files: 0 }
    }

    /// Says so if there were too many files to hold them all.
    pub(super) fn warning(&self) -> Option<String> {
        let limit = self.limit.filter(|limit| self.files * LIMIT_PER_FILE > *limit)?;
        Some(format!(
            "with a limit of {limit} open files, --follow-files holds only {} of the {} files, so deleting \
             another during an epoch ends the run; raise it to {} with ulimit -Hn",
            limit / LIMIT_PER_FILE,
            self.files,
            self.files * LIMIT_PER_FILE
        ))
    }

    pub(super) fn list(&mut self, path: &Path) -> Result<Vec<ListedFile>> {
        let path = without_scheme(path);
        self.visited.clear();
        match path.to_str().filter(|text| is_pattern(text) && !path.exists()) {
            Some(pattern) => self.add_matches(pattern)?,
            None if path.is_dir() => self.add(path, 0, true)?,
            None => self.add_named(path, 1)?,
        }
        Ok(std::mem::take(&mut self.found))
    }

    fn add_matches(&mut self, pattern: &str) -> Result<()> {
        let parts: Vec<_> = Path::new(pattern).iter().collect();
        let fixed = parts
            .iter()
            .take_while(|part| !is_pattern(&part.to_string_lossy()))
            .filter(|part| **part != ".")
            .count();
        let matches = glob::glob(pattern)
            .map_err(|cause| Error::settings(format!("{pattern:?} is not a valid pattern: {}", cause.msg)))?;
        for path in matches {
            let path = path.map_err(|cause| {
                let directory = cause.path().to_owned();
                Error::file("list", &directory, cause.into())
            })?;
            // Names that the pattern spells out are wanted, even those that look hidden.
            if !path.iter().any(|name| !parts.contains(&name) && is_leftover(&name.to_string_lossy())) {
                self.add_named(
                    &path,
                    path.iter().filter(|part| *part != ".").count().saturating_sub(fixed).max(1),
                )?;
            }
        }
        if self.found.is_empty() {
            return Err(Error::data(format!("no file matches {pattern:?}; check the pattern")));
        }
        Ok(())
    }

    fn add_named(&mut self, path: &Path, depth: usize) -> Result<()> {
        let labels = label_files(&path.file_name().unwrap_or_default().to_string_lossy()).into_iter();
        let labels = labels.map(|name| path.with_file_name(name)).find(|path| path.is_file());
        [path].into_iter().chain(labels.as_deref()).try_for_each(|path| self.add(path, depth, false))
    }

    fn add(&mut self, path: &Path, depth: usize, in_directory: bool) -> Result<()> {
        let unreadable = |cause| Error::file("read", path, cause);
        let metadata = fs::metadata(path).map_err(unreadable)?;
        let resolved = fs::canonicalize(path);
        if !metadata.is_dir() && !metadata.is_file() {
            return Err(Error::data(format!(
                "{path:?} is a pipe or a device, and each epoch reads the data again; save it to a file"
            )));
        }
        let resolved = resolved.map_err(unreadable)?;
        self.refuse_lakes(if metadata.is_dir() {
            &resolved
        } else {
            resolved.parent().unwrap_or(&resolved)
        })?;
        if metadata.is_file() {
            self.add_file(path, &metadata, depth, in_directory, resolved);
        } else if self.visited.insert(resolved.clone()) {
            let names =
                fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
            let names: BTreeSet<_> = names.map_err(|cause| Error::file("list", path, cause))?;
            for name in names.iter().filter(|name| !is_leftover(&name.to_string_lossy())) {
                let entry = path.join(name);
                // Resolving takes a system call for each part of a path, and only a link needs it.
                match fs::symlink_metadata(&entry) {
                    Ok(file) if file.is_file() => {
                        self.add_file(&entry, &file, depth + 1, in_directory, resolved.join(name))
                    }
                    _ => self.add(&entry, depth + 1, in_directory)?,
                }
            }
        }
        Ok(())
    }

    fn add_file(
        &mut self,
        path: &Path,
        metadata: &Metadata,
        depth: usize,
        in_directory: bool,
        resolved: PathBuf,
    ) {
        self.files += 1;
        let is_held = self.limit.is_some_and(|limit| self.files * LIMIT_PER_FILE <= limit);
        let (blob, stamp) = open_local(path, metadata, is_held);
        self.found.push(ListedFile {
            path: path.to_string_lossy().into(),
            depth,
            in_directory,
            blob,
            stamp: hash(stamp),
            identity: identity(resolved),
        });
    }

    fn refuse_lakes(&mut self, directory: &Path) -> Result<()> {
        for table in directory.ancestors().take_while(|table| self.outside_lakes.insert(table.to_path_buf()))
        {
            for (kind, folder, ending) in LAKES {
                let mut names = fs::read_dir(table.join(folder)).into_iter().flatten().flatten();
                if (ending.is_empty() && table.join(folder).is_dir())
                    || names.any(|entry| entry.file_name().to_string_lossy().ends_with(ending))
                {
                    return Err(lake_refusal(&table.to_string_lossy(), kind));
                }
            }
        }
        Ok(())
    }
}
