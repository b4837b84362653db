//! Lists all paths of a source, and leaves out what is no data.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use epochflow_core::error::without_secrets;

use super::companions::{self, FileGroup};
use super::file::ListedFile;
use super::{local, names};
use crate::options::ListOptions;
use crate::storage::Spill;
use crate::{Error, Result};

#[derive(Default)]
pub struct Listing {
    pub groups: Vec<FileGroup>,
    /// Warnings about files that the user might not expect to be read or left out.
    pub warnings: Vec<String>,
}

impl Listing {
    #[cfg_attr(not(feature = "object-stores"), allow(unused_variables))]
    pub fn new(paths: &[PathBuf], options: &ListOptions, spill: &Spill) -> Result<Self> {
        let mut listing = Self::default();
        let mut files = Vec::new();
        let mut disk = local::LocalLister::new(options.follows);
        #[cfg(feature = "object-stores")]
        let mut stores = crate::storage::Stores::new(&options.store_options, spill);
        for path in paths {
            let shown = without_secrets(&path.to_string_lossy());
            let found = match url(path) {
                None => disk.list(path)?,
                #[cfg(feature = "object-stores")]
                Some(url) => super::remote::list(&mut stores, url)
                    .map_err(|error| error.within(format!("{shown:?}")))?,
                #[cfg(not(feature = "object-stores"))]
                Some(_) => {
                    return Err(Error::settings(format!(
                        "{shown:?} needs the object-stores feature of epochflow"
                    )));
                }
            };
            let found = listing.without_strays(found, options);
            if found.is_empty() && !(options.follows && paths.len() > 1) {
                return Err(Error::data(format!("{shown:?} holds no data files; check the path")));
            }
            check_image_depths(&found)?;
            files.extend(found);
        }
        files.sort_by(|left, right| Path::new(&*left.path).cmp(Path::new(&*right.path)));
        let mut seen = BTreeSet::new();
        files.retain(|file| seen.insert(file.identity));
        drop(seen);

        let named = |start| files.iter().find(|file| file.name().starts_with(start));
        if named("train-images").is_some()
            && let Some(ListedFile { path, .. }) = named("t10k-images")
        {
            listing.warnings.push(format!(
                "{path:?} looks like the test set, and is read together with the training set"
            ));
        }
        listing.warnings.splice(..0, disk.warning());
        listing.groups = companions::group(files);
        Ok(listing)
    }

    /// Leaves out a directory's notes, and the other of MNIST's two sets.
    fn without_strays(&mut self, mut files: Vec<ListedFile>, options: &ListOptions) -> Vec<ListedFile> {
        let held_out = options.held_out;
        let having = |start: &str| -> BTreeSet<_> {
            files
                .iter()
                .filter(|file| file.name().starts_with(start))
                .map(|file| file.directory().to_owned())
                .collect()
        };
        let both = &having("train-images") & &having("t10k-images");
        let other = if held_out { "train-" } else { "t10k-" };
        files.retain(|file @ ListedFile { path, .. }| {
            let is_note = names::is_note(file.name(), options.reads_documents);
            let is_other = file.name().starts_with(other) && both.contains(file.directory());
            if !file.in_directory || !(is_note || is_other) {
                return true;
            }
            if is_note {
                self.warnings.push(format!("{path:?} is not data, so it is left out"));
            } else if file.name().contains("images") && !held_out {
                self.warnings.push(format!("{path:?} is the test set, so it is left out"));
            }
            false
        });
        files
    }
}

/// Refuses an image that has no class, because it lies beside the folders of the classes.
fn check_image_depths(files: &[ListedFile]) -> Result<()> {
    let images = || files.iter().filter(|file| file.in_directory && names::is_image(file.name()));
    if let Some(ListedFile { path, .. }) = images().find(|file| file.depth == 1)
        && images().any(|file| file.depth > 1)
    {
        return Err(Error::data(format!(
            "{path:?} lies beside the folders of the classes; move it into one, or away"
        )));
    }
    Ok(())
}

/// Looks quickly for a mistyped path, before the processes wait for one another.
pub fn check_paths(paths: &[PathBuf]) -> Result<()> {
    let mut plain = paths.iter().filter(|path| url(path).is_none()).map(|path| local::without_scheme(path));
    plain.try_for_each(|path| match std::fs::metadata(path) {
        Err(cause) if !names::is_pattern(&path.to_string_lossy()) => Err(Error::file("read", path, cause)),
        _ => Ok(()),
    })
}

fn url(path: &Path) -> Option<&str> {
    let text = path.to_str()?;
    let (scheme, _) = text.split_once("://")?;
    let is_url =
        scheme != "file" && !scheme.is_empty() && scheme.chars().all(|one| one.is_ascii_alphanumeric());
    is_url.then_some(text)
}
