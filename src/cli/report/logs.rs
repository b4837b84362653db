//! The lines of a run's logs. Fields that a later version adds are passed over.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::Path;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::cli::lines::{Balance, WHICH_DIRECTORY, damaged, no_run};
use crate::run::directory::{FORMAT, RUN};
use crate::{Error, Result};

/// The logs have `null` for a value that is not finite, which is NaN here.
#[derive(Clone, Copy)]
pub(super) struct Float(pub(super) f64);

impl<'de> Deserialize<'de> for Float {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        // An `Option` would take a missing field for `null`.
        match Value::deserialize(input)? {
            Value::Null => Ok(Self(f64::NAN)),
            other => f64::deserialize(other).map(Self).map_err(D::Error::custom),
        }
    }
}

/// Deserialises a field that may be absent, which is not the same as `null`.
fn present<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Float>, D::Error> {
    Float::deserialize(input).map(Some)
}

#[derive(Deserialize)]
pub(super) struct StepLine {
    pub(super) step: u64,
    pub(super) epoch: u64,
    pub(super) phase: u64,
    pub(super) rows: u64,
    pub(super) loss: Float,
    pub(super) heads: BTreeMap<String, Float>,
    pub(super) lr: Float,
    #[serde(default, deserialize_with = "present")]
    pub(super) gradient_norm: Option<Float>,
    #[serde(default, deserialize_with = "present")]
    pub(super) loss_scale: Option<Float>,
    #[serde(default)]
    pub(super) skipped: bool,
}

#[derive(Deserialize)]
pub(super) struct EpochLine {
    pub(super) epoch: u64,
    pub(super) phase: u64,
    pub(super) rows: u64,
    pub(super) seconds: f64,
    pub(super) rss_bytes: Option<u64>,
    pub(super) audit: Balance,
    pub(super) time: Option<Split>,
    #[serde(default)]
    pub(super) workers: Vec<Split>,
}

/// Seconds by what they were spent on. Only a worker's split has the counts of what was sent.
#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Split {
    pub(super) data: f64,
    pub(super) compute: f64,
    pub(super) communication: f64,
    pub(super) other: f64,
    #[serde(default)]
    pub(super) bytes_sent: u64,
    #[serde(default)]
    pub(super) messages_sent: u64,
}

/// All of `eval.json`, and most of a line of `evaluations.jsonl`.
#[derive(Deserialize)]
pub(super) struct Scores {
    pub(super) rows: u64,
    pub(super) loss: Float,
    pub(super) heads: BTreeMap<String, Float>,
    #[serde(default)]
    pub(super) bad_rows: u64,
    #[serde(default)]
    pub(super) unscored_rows: u64,
    #[serde(flatten, deserialize_with = "metrics")]
    pub(super) metrics: BTreeMap<String, Float>,
}

/// Reads the metrics, and the scores of named sets and of averaged weights with their prefixes.
fn metrics<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, Float>, D::Error> {
    let mut metrics = BTreeMap::new();
    let mut nested = Vec::new();
    for (name, value) in BTreeMap::<String, Value>::deserialize(input)? {
        match (&name[..], value) {
            ("sets", Value::Object(sets)) => nested.extend(sets),
            ("ema", scores @ Value::Object(_)) => nested.push((name, scores)),
            // A model's own metric of this name is written as a float.
            ("tokens", count) if count.is_u64() => {}
            (_, value) => drop(metrics.insert(name, Float::deserialize(value).map_err(D::Error::custom)?)),
        }
    }
    for (prefix, scores) in nested {
        let scores = Scores::deserialize(scores).map_err(D::Error::custom)?;
        let own = scores.metrics.into_iter().chain([("loss".to_owned(), scores.loss)]);
        metrics.extend(own.map(|(name, value)| (format!("{prefix}/{name}"), value)));
    }
    Ok(metrics)
}

#[derive(Deserialize)]
pub(super) struct EvaluationLine {
    pub(super) steps: u64,
    /// This field is declared so that it is not taken for a metric.
    #[serde(rename = "phase")]
    _phase: u64,
    #[serde(flatten)]
    pub(super) scores: Scores,
}

/// Reads the run's `run.json`, if its format is known.
pub(super) fn about(run: &Path) -> Result<Value> {
    let path = run.join(RUN);
    let about: Value = json(&path)?.ok_or_else(|| no_run(run))?;
    match &about["format"] {
        Value::Null => Err(Error::data(format!(
            "{path:?} has no format, so epochflow did not write it; {WHICH_DIRECTORY}"
        ))),
        format if *format != FORMAT => Err(Error::data(format!(
            "{path:?} has format {format}, and this epochflow reads format {FORMAT}; \
             use the version that made the run"
        ))),
        _ if !about["settings"].is_object() => Err(damaged(format!("{path:?}"), "it has no settings")),
        _ => Ok(about),
    }
}

/// Returns `None` if there is no such file.
pub(super) fn bytes(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(None)
        }
        read => read.map(Some).map_err(|cause| Error::file("read", path, cause)),
    }
}

pub(super) fn json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let parsed = bytes(path)?.map(|bytes| serde_json::from_slice(&bytes));
    parsed.transpose().map_err(|cause| damaged(format!("{path:?}"), cause))
}
