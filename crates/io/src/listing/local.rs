//! Files, directories and patterns on a disk.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};

use epochflow_core::open_files;
use glob::Pattern;

use super::file::{FoundBy, ListedFile, hash, identity};
use super::folder_records::is_record;
use super::names::{DELTA_LOG, LAKES, is_leftover, is_temporary, label_files, lake_refusal};
use crate::columns::is_pattern;
use crate::storage::open_local;
use crate::{Error, Result};

/// Each listing holds its files while the one before still does, and half of the limit is left for other uses.
const LIMIT_PER_FILE: u64 = 4;

#[derive(Default)]
pub(super) struct LocalLister {
    found: Vec<ListedFile>,
    /// Resolved directories, so that a link back to a parent is followed once.
    visited: BTreeSet<PathBuf>,
    /// Directories that are known to be in no Delta, Iceberg or Hudi table.
    outside_lakes: BTreeSet<PathBuf>,
    /// Directories that have been searched for a record of their files.
    searched: BTreeSet<PathBuf>,
    /// The limit on open files, if the files are to be held.
    limit: Option<u64>,
    files: u64,
}

/// Where an entry stands below what the user gave.
#[derive(Clone, Copy)]
struct Place {
    depth: usize,
    found_by: FoundBy,
    /// Whether a name hides it, so that it is no error if it cannot be read.
    is_hidden: bool,
}

fn matches(pattern: &str) -> Result<Vec<PathBuf>> {
    let paths = glob::glob(pattern)
        .map_err(|cause| Error::settings(format!("{pattern:?} is not a valid pattern: {}", cause.msg)))?;
    paths.collect::<Result<_, _>>().map_err(|cause| {
        let directory = cause.path().to_owned();
        Error::file("list", &directory, cause.into())
    })
}

pub(super) fn without_scheme(path: &Path) -> &Path {
    path.to_str().and_then(|text| text.strip_prefix("file://")).map_or(path, Path::new)
}

impl LocalLister {
    /// With `hold`, the files stay readable when they are removed.
    pub(super) fn new(hold: bool) -> Self {
        Self { limit: hold.then(open_files::raise_limit), ..Self::default() }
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

    /// Lists the files that `path` stands for, those with hidden names among them.
    pub(super) fn list(&mut self, path: &Path) -> Result<Vec<ListedFile>> {
        let path = without_scheme(path);
        self.visited.clear();
        let table = fs::canonicalize(path).ok().filter(|table| table.join(DELTA_LOG).is_dir());
        self.outside_lakes.extend(table.clone());
        match path.to_str().filter(|text| is_pattern(text) && !path.exists()) {
            Some(pattern) => self.add_matches(pattern)?,
            None if path.is_dir() => {
                self.add(path, Place { depth: 0, found_by: FoundBy::Directory, is_hidden: false })?
            }
            None => self.add_named(path, 1, FoundBy::Name)?,
        }
        table.iter().for_each(|table| self.outside_lakes.retain(|known| !known.starts_with(table)));
        Ok(std::mem::take(&mut self.found))
    }

    fn add_matches(&mut self, pattern: &str) -> Result<()> {
        let parts: Vec<_> = Path::new(pattern).iter().collect();
        let mut fixed = parts.iter().take_while(|part| !is_pattern(&part.to_string_lossy())).count();
        let mut found = matches(pattern)?;
        // A directory that is there under its own name, such as `[v2] set`, is meant as it stands.
        let literal = Path::new(pattern).ancestors().find(|folder| folder.is_dir());
        if let Some(folder) = literal.filter(|folder| found.is_empty() && folder.iter().count() > fixed) {
            fixed = folder.iter().count();
            let rest: PathBuf = parts[fixed..].iter().collect();
            found = matches(&format!("{}/{}", Pattern::escape(&folder.to_string_lossy()), rest.display()))?;
        }
        let fixed = parts[..fixed].iter().filter(|part| **part != ".").count();
        for path in found {
            let mut matched = path.iter().filter(|name| !parts.contains(name)).map(OsStr::to_string_lossy);
            if matched.clone().any(|name| is_temporary(&name)) {
                continue;
            }
            let depth = path.iter().filter(|part| *part != ".").count().saturating_sub(fixed).max(1);
            match self.add_named(&path, depth, FoundBy::Pattern) {
                Err(_) if matched.any(|name| is_leftover(&name)) => {}
                added => added?,
            }
        }
        if self.found.is_empty() {
            return Err(Error::data(format!("no file matches {pattern:?}; check the pattern")));
        }
        Ok(())
    }

    fn add_named(&mut self, path: &Path, depth: usize, found_by: FoundBy) -> Result<()> {
        let labels = label_files(&path.file_name().unwrap_or_default().to_string_lossy()).into_iter();
        let labels = labels.map(|name| path.with_file_name(name)).find(|path| path.is_file());
        let place = Place { depth, found_by, is_hidden: false };
        [path].into_iter().chain(labels.as_deref()).try_for_each(|path| self.add(path, place))?;
        path.ancestors().skip(1).take(depth).for_each(|folder| self.add_records(folder));
        Ok(())
    }

    /// Adds the folder's own record of its files, if it has one that can be read.
    fn add_records(&mut self, folder: &Path) {
        if self.searched.insert(folder.to_owned()) {
            let entries = fs::read_dir(Path::new(".").join(folder)).into_iter().flatten().flatten();
            for name in
                entries.map(|entry| entry.file_name()).filter(|name| is_record(&name.to_string_lossy()))
            {
                let _ = self.add(
                    &folder.join(name),
                    Place { depth: 1, found_by: FoundBy::Neighbour, is_hidden: true },
                );
            }
        }
    }

    fn add(&mut self, path: &Path, place: Place) -> Result<()> {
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
            self.add_file(path, &metadata, place, resolved);
        } else if (place.is_hidden && !path.is_symlink())
            || (!place.is_hidden && self.visited.insert(resolved.clone()))
        {
            let names =
                fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
            let names: BTreeSet<_> = names.map_err(|cause| Error::file("list", path, cause))?;
            for name in names {
                let entry = path.join(&name);
                let text = name.to_string_lossy();
                let place = Place {
                    depth: place.depth + 1,
                    is_hidden: place.is_hidden || is_leftover(&text),
                    ..place
                };
                // Resolving takes a system call for each part of a path, and only a link needs it.
                match fs::symlink_metadata(&entry) {
                    Ok(file) if file.is_file() => self.add_file(&entry, &file, place, resolved.join(&name)),
                    _ if is_temporary(&text) && entry.is_dir() => {}
                    _ if place.is_hidden => drop(self.add(&entry, place)),
                    _ => self.add(&entry, place)?,
                }
            }
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path, metadata: &Metadata, place: Place, resolved: PathBuf) {
        self.files += u64::from(!place.is_hidden);
        let is_held =
            !place.is_hidden && self.limit.is_some_and(|limit| self.files * LIMIT_PER_FILE <= limit);
        let (blob, stamp) = open_local(path, metadata, is_held);
        self.found.push(ListedFile {
            path: path.to_string_lossy().into(),
            depth: place.depth,
            found_by: place.found_by,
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
