//! The run directory: the names of its files, its lock, and its small JSON files.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::state::Evaluation;
use crate::whole_file::{self, Synced};
use crate::{Error, Result};

/// The version of the layout, in `run.json`.
pub(crate) const FORMAT: u64 = 1;
pub(crate) const MODEL: &str = "model.safetensors";
pub(crate) const RUN: &str = "run.json";
/// This file exists from a start's first step until its model is saved.
pub(crate) const UNFINISHED: &str = ".training";
pub(crate) const FILES: &str = "files.jsonl";
pub(crate) const FAILURE: &str = "error.txt";
pub(crate) const STEPS: &str = "steps.jsonl";
pub(crate) const EPOCHS: &str = "epochs.jsonl";
pub(crate) const EVALUATION: &str = "eval.json";
pub(crate) const SAMPLES: &str = "samples";
pub(crate) const EVALUATIONS: &str = "evaluations.jsonl";
pub(super) const CHECKPOINTS: &str = "checkpoints";

/// Returns the run directory that a file of weights lies in, and its `run.json`.
pub(super) fn run_of(weights: &Path) -> Option<(&Path, Value)> {
    // A checkpoint's weights are three levels below their run.
    let run = weights.ancestors().skip(1).take(3).find(|folder| folder.join(RUN).exists())?;
    Some((run, serde_json::from_slice(&fs::read(run.join(RUN)).ok()?).ok()?))
}

/// Returns the columns that a `run.json` says were trained on, in order.
pub(super) fn columns_in(run_json: &Value) -> Vec<String> {
    let columns = run_json["manifest"]["columns"].as_array().into_iter().flatten();
    columns.filter_map(|column| column["name"].as_str().map(str::to_owned)).collect()
}

/// Writes the error into the directory, if the disk allows.
pub(super) fn note_failure(directory: &Path, error: &Error) {
    let _ = fs::write(directory.join(FAILURE), format!("{error}\n"));
}

pub(super) fn write_evaluation(directory: &Path, evaluation: &Evaluation) -> Result<()> {
    write_json(directory, EVALUATION, &evaluation.to_json())
}

pub(super) fn write_json(directory: &Path, name: &str, value: &Value) -> Result<()> {
    whole_file::write(&directory.join(name), format!("{value:#}\n").as_bytes(), Synced::Later)
}

/// Locks the directory, and creates it if need be. The system lets go of the lock however the process ends.
pub(super) fn lock(directory: &Path) -> Result<File> {
    try_lock(directory)?.ok_or_else(|| {
        Error::settings(format!("another run is writing {directory:?}; stop it, or choose another --out"))
    })
}

/// A process 0 that was cut off from the launcher holds a shared directory until its own timeout.
pub(super) fn wait_for_lock(directory: &Path) {
    let deadline = Instant::now() + Duration::from_secs(45);
    while matches!(try_lock(directory), Ok(None)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Returns `None` if another run has the lock.
fn try_lock(directory: &Path) -> Result<Option<File>> {
    fs::create_dir_all(directory).map_err(|cause| Error::file("create", directory, cause))?;
    let file =
        File::create(directory.join(".lock")).map_err(|cause| Error::file("write in", directory, cause))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Ok(None),
        // Some network file systems have no locks, and a run there is better than none.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(Some(file)),
    }
}

/// Returns the entries of `directory` that are named `step-N` and `suffix`, by that number.
pub(crate) fn numbered(directory: &Path, suffix: &str) -> Result<BTreeMap<u64, PathBuf>> {
    let paths = match fs::read_dir(directory) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
    };
    let number =
        |path: &Path| path.file_name()?.to_str()?.strip_prefix("step-")?.strip_suffix(suffix)?.parse().ok();
    let paths = paths.map_err(|cause| Error::file("list", directory, cause))?;
    Ok(paths.into_iter().filter_map(|path| Some((number(&path)?, path))).collect())
}
