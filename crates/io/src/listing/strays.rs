//! The files of a listing that their names show to be no data, a second copy, or another split.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use epochflow_core::wording::counted;

use super::file::{FoundBy, ListedFile};
use super::names;
use crate::options::ListOptions;
use crate::{Error, Result};

/// Takes out the files that a name hides, and their neighbours. Names that `given` spells out hide nothing.
pub(super) fn take_hidden(
    files: &mut Vec<ListedFile>,
    given: &Path,
    options: &ListOptions,
) -> Vec<ListedFile> {
    let is_hidden = |file: &mut ListedFile| {
        let is_image = names::is_image(file.name()) && !options.as_first_release;
        // Source code has names such as `__init__.py`, and Spark's markers have no extension.
        let is_document =
            options.reads_documents && file.name().contains('.') && !file.path.contains(names::STREAM_LOG);
        let hides = if is_image || is_document { names::is_temporary } else { names::is_leftover };
        let is_spelled =
            |name: &str| file.found_by != FoundBy::Directory && given.iter().any(|part| part == name);
        file.found_by == FoundBy::Neighbour
            || (file.found_by != FoundBy::Name
                && file.relative().split('/').any(|name| hides(name) && !is_spelled(name)))
    };
    files.extract_if(.., is_hidden).collect()
}

pub(super) fn hidden_data_warning(hidden: &[ListedFile]) -> Option<String> {
    let mut data = hidden
        .iter()
        .filter(|file| file.found_by != FoundBy::Neighbour && names::looks_like_data(file.relative()));
    let first = data.next()?;
    Some(format!(
        "names that start with _ or . leave out {} such as {:?}; name or rename any that is data",
        counted(1 + data.count() as u64, "file"),
        first.path
    ))
}

/// Leaves out a directory's notes, and the other of MNIST's two sets. Returns warnings about that.
pub(super) fn leave_out_notes(files: &mut Vec<ListedFile>, options: &ListOptions) -> Vec<String> {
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
    let mut warnings = Vec::new();
    files.retain(|file @ ListedFile { path, .. }| {
        let is_note = names::is_note(file.name(), options.reads_documents);
        let is_other = file.name().starts_with(other) && both.contains(file.directory());
        if file.found_by != FoundBy::Directory || !(is_note || is_other) {
            return true;
        }
        if is_note {
            warnings.push(format!("{path:?} is not data, so it is left out"));
        } else if file.name().contains("images") && !held_out {
            warnings.push(format!("{path:?} is the test set, so it is left out"));
        }
        false
    });
    warnings
}

/// Leaves out the lists and notes in a folder that mostly has images. Returns a warning about that.
pub(super) fn leave_out_sidecars(files: &mut Vec<ListedFile>) -> Option<String> {
    let images = files.iter().filter(|file| names::is_image(file.name())).count();
    let is_sidecar =
        |file: &ListedFile| file.found_by == FoundBy::Directory && names::is_sidecar(file.name());
    let sidecars = files.iter().filter(|file| is_sidecar(file)).count();
    let first = files.iter().find(|file| is_sidecar(file)).filter(|_| images >= sidecars)?.path.clone();
    files.retain(|file| !is_sidecar(file));
    Some(format!(
        "only the images are read, with their folders as classes, and not {} such as {first:?}",
        counted(sidecars, "other file")
    ))
}

/// Leaves out each compressed file that has been unpacked beside itself. Returns a warning about that.
pub(super) fn leave_out_packed_copies(files: &mut Vec<ListedFile>) -> Option<String> {
    fn unpacked(file: &ListedFile) -> Option<&str> {
        file.path
            .rsplit_once('.')
            .filter(|(_, ending)| names::COMPRESSED.contains(ending))
            .map(|(plain, _)| plain)
    }
    let wanted: HashSet<_> = files.iter().filter_map(unpacked).collect();
    let plain: HashSet<_> =
        files.iter().filter(|file| wanted.contains(&*file.path)).map(|file| file.path.clone()).collect();
    let copies: Vec<_> =
        files.extract_if(.., |file| unpacked(file).is_some_and(|path| plain.contains(path))).collect();
    Some(format!(
        "only the unpacked copy is read of {} such as {:?}",
        counted(copies.len() as u64, "compressed file"),
        copies.first()?.path
    ))
}

/// Warns if the names speak of a training set and of a held-out one.
pub(super) fn mixed_splits_warning<'a>(
    files: impl Iterator<Item = &'a ListedFile> + Clone,
) -> Option<String> {
    let splits = || files.clone().filter_map(|file| Some((names::split_of(file.relative())?, &file.path)));
    splits().find(|(split, _)| *split == "training")?;
    let (split, path) = splits().find(|(split, _)| *split != "training")?;
    Some(format!("{path:?} looks like the {split} set, and is read together with the training set"))
}

/// Refuses an image that has no class, because it lies beside the folders of the classes.
pub(super) fn check_image_depths(files: &[ListedFile]) -> Result<()> {
    let images =
        || files.iter().filter(|file| file.found_by == FoundBy::Directory && names::is_image(file.name()));
    if let Some(ListedFile { path, .. }) = images().find(|file| file.depth == 1)
        && images().any(|file| file.depth > 1)
    {
        return Err(Error::data(format!(
            "{path:?} lies beside the folders of the classes; move it into one, or away"
        )));
    }
    Ok(())
}
