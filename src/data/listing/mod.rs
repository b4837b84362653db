//! From the paths that the user gives to a sorted list of distinct files.

mod companions;
mod local;
mod names;
#[cfg(feature = "object-stores")]
mod remote;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub(super) use self::companions::{Unit, npy_column};
use super::Source;
use super::storage::{Blob, Spill};
use crate::error::without_secrets;
use crate::{Error, Result};

/// One file.
#[derive(Clone)]
pub(super) struct Entry {
    /// For messages. It has no password and no query.
    pub(super) path: String,
    /// How many of the last parts of the path lie below the directory that the user gave.
    pub(super) depth: usize,
    /// Whether the user gave a directory, and not a pattern or the file.
    pub(super) in_directory: bool,
    pub(super) blob: Blob,
    /// It changes when the file does.
    pub(super) stamp: String,
    /// The same for all names of one file.
    identity: PathBuf,
}

impl Entry {
    pub(super) fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// The path without the mount point.
    pub(super) fn relative(&self) -> &str {
        self.path.rmatch_indices('/').nth(self.depth - 1).map_or(&self.path, |(at, _)| &self.path[at + 1..])
    }

    fn directory(&self) -> &str {
        &self.path[..self.path.len() - self.name().len()]
    }
}

#[derive(Default)]
pub(super) struct Listing {
    pub(super) units: Vec<Unit>,
    /// What was left out that the user might have expected.
    pub(super) warnings: Vec<String>,
}

impl Listing {
    #[cfg_attr(not(feature = "object-stores"), allow(unused_variables))]
    pub(super) fn new(paths: &[PathBuf], source: &Source, spill: &Spill) -> Result<Self> {
        let (mut listing, mut entries) = (Self::default(), Vec::new());
        let mut disk = local::Disk::new(source.follows);
        #[cfg(feature = "object-stores")]
        let mut stores = super::storage::Stores::new(&source.store_options.0, spill);
        for path in paths {
            let shown = without_secrets(&path.to_string_lossy());
            let found = match url(path) {
                None => disk.list(path)?,
                #[cfg(feature = "object-stores")]
                Some(url) => {
                    remote::list(&mut stores, url).map_err(|error| error.within(format!("{shown:?}")))?
                }
                #[cfg(not(feature = "object-stores"))]
                Some(_) => {
                    return Err(Error::settings(format!(
                        "{shown:?} needs the object-stores feature of epochflow"
                    )));
                }
            };
            let found = listing.without_strays(found, source.held_out);
            if found.is_empty() && !(source.follows && paths.len() > 1) {
                return Err(Error::data(format!("{shown:?} holds no data files; check the path")));
            }
            let images = || found.iter().filter(|entry| entry.in_directory && names::is_image(entry.name()));
            if let Some(Entry { path, .. }) =
                images().find(|entry| entry.depth == 1).filter(|_| images().any(|entry| entry.depth > 1))
            {
                return Err(Error::data(format!(
                    "{path:?} lies beside the folders of the classes; move it into one, or away"
                )));
            }
            entries.extend(found);
        }
        entries.sort_by(|left, right| Path::new(&left.path).cmp(Path::new(&right.path)));
        let mut seen = BTreeSet::new();
        entries.retain(|entry| seen.insert(entry.identity.clone()));

        let named = |start| entries.iter().find(|entry| entry.name().starts_with(start));
        if let (Some(_), Some(Entry { path, .. })) = (named("train-images"), named("t10k-images")) {
            listing.warnings.push(format!(
                "{path:?} looks like the test set, and is read together with the training set"
            ));
        }
        listing.units = companions::group(entries);
        Ok(listing)
    }

    /// A directory may hold notes, and both of MNIST's sets.
    fn without_strays(&mut self, mut entries: Vec<Entry>, held_out: bool) -> Vec<Entry> {
        let having = |start: &str| -> BTreeSet<_> {
            entries
                .iter()
                .filter(|entry| entry.name().starts_with(start))
                .map(|entry| entry.directory().to_owned())
                .collect()
        };
        let both = &having("train-images") & &having("t10k-images");
        let other = if held_out { "train-" } else { "t10k-" };
        entries.retain(|entry @ Entry { path, .. }| {
            let (is_note, is_other) = (
                names::is_note(entry.name()),
                entry.name().starts_with(other) && both.contains(entry.directory()),
            );
            if !entry.in_directory || !(is_note || is_other) {
                return true;
            }
            if is_note {
                self.warnings.push(format!("{path:?} is not data, so it is left out"));
            } else if entry.name().contains("images") && !held_out {
                self.warnings.push(format!("{path:?} is the test set, so it is left out"));
            }
            false
        });
        entries
    }
}

/// A quick look for a mistyped path, before the processes wait for one another.
pub(super) fn check_paths(paths: &[PathBuf]) -> Result<()> {
    let mut plain = paths.iter().filter(|path| url(path).is_none()).map(|path| local::without_scheme(path));
    plain.try_for_each(|path| match std::fs::metadata(path) {
        Err(cause) if !names::is_pattern(&path.to_string_lossy()) => Err(Error::file("read", path, cause)),
        _ => Ok(()),
    })
}

fn url(path: &Path) -> Option<&str> {
    let (scheme, _) = path.to_str()?.split_once("://")?;
    path.to_str().filter(|_| {
        scheme != "file" && !scheme.is_empty() && scheme.chars().all(|one| one.is_ascii_alphanumeric())
    })
}
