//! The names of a run directory's files, and what finds them.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use arrow::datatypes::DataType;
use serde_json::Value;

use crate::data::TrainingSchema;
use crate::{Error, Result};

/// The version of the layout, in `run.json`.
pub(crate) const FORMAT: u64 = 1;
pub(crate) const MODEL: &str = crate::nn::MODEL;
pub(crate) const AVERAGES: &str = "ema.safetensors";
pub(crate) const PRETRAINED: &str = "pretrained";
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
/// Every result that `eval.json` has held.
pub(crate) const RESULTS: &str = "results.jsonl";
/// A line for each file in `samples`.
pub(crate) const SAMPLE_INDEX: &str = "samples.jsonl";
/// The columns of lists that those files have for packed or mixed data.
pub(crate) const SAMPLE_SOURCES: [&str; 3] = ["source_rows", "token_starts", "token_counts"];
pub(crate) const CHECKPOINTS: &str = "checkpoints";
/// The lists of training files that checkpoints refer to.
pub(crate) const LISTINGS: &str = "listings";
/// The logs and checkpoints that a resume found damaged.
pub(crate) const DAMAGED: &str = "damaged";
/// The logs of which a checkpoint has a checksum.
pub(crate) const LOGS: [&str; 5] = [STEPS, EPOCHS, EVALUATIONS, FILES, SAMPLE_INDEX];

/// Returns the run directory that a file of weights lies in, and its `run.json`.
pub(in crate::run) fn run_of(weights: &Path) -> Option<(&Path, Value)> {
    // A checkpoint's weights are three levels below their run.
    let run = weights.ancestors().skip(1).take(3).find(|folder| folder.join(RUN).exists())?;
    Some((run, serde_json::from_slice(&fs::read(run.join(RUN)).ok()?).ok()?))
}

/// Returns the columns that a `run.json` says were trained on.
pub(in crate::run) fn training_schema_in(run_json: &Value) -> TrainingSchema {
    let columns = run_json["manifest"]["columns"].as_array().into_iter().flatten();
    let data_type =
        |column: &Value| column["type"].as_str().and_then(|name| name.parse().ok()).unwrap_or(DataType::Null);
    let class_names = serde_json::from_value(run_json["manifest"]["class_names"].clone()).unwrap_or_default();
    let mut schema = TrainingSchema { class_names, ..TrainingSchema::default() };
    schema.set_columns(
        columns.filter_map(|column| Some((column["name"].as_str()?.to_owned(), data_type(column)))),
    );
    schema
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

/// Returns the name, within a run directory, of the sample log's file that begins with `first_step`.
pub(crate) fn sample_file(first_step: u64) -> String {
    format!("{SAMPLES}/step-{first_step:012}.parquet")
}
