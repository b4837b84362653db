//! The folder in a run directory that Hugging Face's `from_pretrained` loads.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::Path;

use bytes::Bytes;

use crate::nn::{Piece, Weights};
use crate::run::directory::{MODEL, PRETRAINED, RunDirectory};
use crate::whole_file::{self, Synced};
use crate::{Error, Result};

/// This empty file marks a folder that a run has written, and that a later start may replace.
const MARK: &str = ".epochflow";

/// Refuses a run that would write its result where something else is.
pub(in crate::run) fn check_pretrained(directory: &RunDirectory, weights: &Weights) -> Result<()> {
    let out = directory.join(PRETRAINED)?;
    if weights.pretrained_files().is_some() && out.exists() && !out.join(MARK).exists() {
        return Err(Error::settings(format!(
            "{out:?} is in the way of the result, and no run has written it; move it, or choose another --out"
        )));
    }
    Ok(())
}

/// Writes the folder, if the model is a [`Pretrained`](crate::nn::Pretrained) one. It appears whole, and takes the
/// place of an earlier one.
pub(super) fn save_pretrained(directory: &RunDirectory, weights: &Weights) -> Result<()> {
    let Some(files) = weights.pretrained_files() else { return Ok(()) };
    write(directory, weights, files)
        .map_err(|error| error.within("the trained model is saved, and --resume tries this folder again"))
}

fn write(directory: &RunDirectory, weights: &Weights, files: &[(OsString, Bytes)]) -> Result<()> {
    let out = directory.join(PRETRAINED)?;
    let unfinished = directory.join(".pretrained")?;
    let cannot_write = |cause: io::Error| Error::file("write", &out, cause);
    let remove = |folder: &Path| if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) };

    remove(&unfinished).and_then(|()| fs::create_dir(&unfinished)).map_err(cannot_write)?;
    whole_file::write(&unfinished.join(MARK), &[], Synced::Now)?;
    let pieces = weights.encode_merged()?;
    whole_file::write_with(&unfinished.join(MODEL), Synced::Now, |file| Piece::write_all(&pieces, file))?;
    files
        .iter()
        .try_for_each(|(name, bytes)| whole_file::write(&unfinished.join(name), bytes, Synced::Now))?;

    check_pretrained(directory, weights)?;
    // A kill during a removal could leave a folder without its mark, so the earlier one moves aside first.
    let replaced = directory.join(".pretrained-replaced")?;
    remove(&replaced).map_err(cannot_write)?;
    if out.exists() {
        fs::rename(&out, &replaced).map_err(cannot_write)?;
    }
    fs::rename(&unfinished, &out).and_then(|()| remove(&replaced)).map_err(cannot_write)
}
