//! `eval.json`, which has the newest result, and `results.jsonl`, which keeps every result that it has held.

use std::fs;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use serde_json::{Value, json};

use crate::plan::Plan;
use crate::run::directory::{EVALUATION, RESULTS, RunDirectory};
use crate::state::Evaluation;
use crate::whole_file::Synced;
use crate::{Error, Result};

/// Saves the result of `model` on the data of `plan`.
pub(in crate::run) fn write_result(
    directory: &RunDirectory,
    evaluation: &Evaluation,
    plan: &Plan,
    model: &Path,
) -> Result<()> {
    retire(directory)?;
    let result = evaluation.to_json();
    let line = json!({
        "time": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        "model": model.to_string_lossy(),
        "steps": (evaluation.steps > 0).then_some(evaluation.steps),
        "data": {
            "paths": plan.manifest.source.paths_without_secrets(),
            "validation_split": plan.settings.validation_split,
            "fingerprint": format!("{:016x}", plan.manifest.fingerprint()),
        },
        "result": result,
    });
    append(directory, &line)?;
    directory.write(EVALUATION, Synced::Now, |file| writeln!(file, "{result:#}"))
}

/// Removes `eval.json`. One that the history lacks, as in a run of an earlier version, is added to it first.
pub(super) fn retire(directory: &RunDirectory) -> Result<()> {
    let path = directory.join(EVALUATION)?;
    let Some(bytes) = read(&path)? else { return Ok(()) };
    let result = serde_json::from_slice(&bytes).unwrap_or_else(|_| json!(String::from_utf8_lossy(&bytes)));
    let history = read(&directory.join(RESULTS)?)?.unwrap_or_default();
    let mut lines = history.split(|&byte| byte == b'\n').flat_map(serde_json::from_slice::<Value>);
    if !lines.any(|line| line["result"] == result) {
        append(directory, &json!({"result": result}))?;
    }
    fs::remove_file(&path).map_err(|cause| Error::file("remove", &path, cause))
}

/// Writes the file anew, so that a kill or a full disk leaves no half of a line.
fn append(directory: &RunDirectory, line: &Value) -> Result<()> {
    let earlier = read(&directory.join(RESULTS)?)?.unwrap_or_default();
    directory
        .write(RESULTS, Synced::Now, |file| file.write_all(&earlier).and_then(|()| writeln!(file, "{line}")))
}

fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(|cause| Error::file("read", path, cause)),
    }
}
