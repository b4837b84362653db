//! The run directory: its lock, its logs and the model.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::sample_log::SampleLog;
use crate::nn::Weights;
use crate::operators::{Epoch, Step};
use crate::{Error, Result};

/// The version of the directory's layout, in `run.json`.
const FORMAT: u64 = 1;
const MODEL: &str = "model.safetensors";

pub(super) struct Directory {
    path: PathBuf,
    steps: Log,
    epochs: Log,
    samples: Option<SampleLog>,
    /// The system lets go of it when the process ends, however it ends.
    _lock: File,
}

impl Directory {
    /// Claims `path`, and records the object `about` in it.
    pub(super) fn create(path: &Path, about: Value, log_samples: bool) -> Result<Self> {
        fs::create_dir_all(path).map_err(|cause| Error::file("create", path, cause))?;
        let lock = lock(path)?;
        // A run that failed before its first step has left nothing worth keeping.
        let has_content = |name: &&str| fs::metadata(path.join(name)).is_ok_and(|about| about.len() > 0);
        if let Some(name) = [MODEL, "steps.jsonl", "epochs.jsonl", "samples"].into_iter().find(has_content) {
            return Err(Error::settings(format!(
                "{path:?} holds a run already ({name}); choose another --out"
            )));
        }

        let mut record = Map::from_iter([("format".to_owned(), json!(FORMAT))]);
        record.extend(about.as_object().cloned().unwrap_or_default());
        let file = path.join("run.json");
        fs::write(&file, format!("{:#}\n", Value::Object(record)))
            .map_err(|cause| Error::file("write", &file, cause))?;
        Ok(Self {
            path: path.to_owned(),
            steps: Log::create(path.join("steps.jsonl"))?,
            epochs: Log::create(path.join("epochs.jsonl"))?,
            samples: log_samples.then(|| SampleLog::new(path.join("samples"))),
            _lock: lock,
        })
    }

    pub(super) fn step(&mut self, step: &Step) -> Result<()> {
        self.samples.as_mut().map_or(Ok(()), |samples| samples.add(step))?;
        self.steps.append(&json!({
            "step": step.step,
            "epoch": step.epoch,
            "rows": step.rows,
            "loss": step.loss,
            "heads": by_name(&step.heads),
            "lr": step.learning_rate,
        }))
    }

    /// An epoch that a step limit cut short gets no line.
    pub(super) fn epoch(&mut self, epoch: &Epoch) -> Result<()> {
        self.samples.as_mut().map_or(Ok(()), SampleLog::flush)?;
        if epoch.audit.untrained > 0 {
            return Ok(());
        }
        self.epochs.append(&json!({
            "epoch": epoch.epoch,
            "rows": epoch.rows,
            "steps": epoch.steps,
            "loss": epoch.loss,
            "heads": by_name(&epoch.heads),
            "seconds": epoch.seconds,
            "rows_per_s": epoch.rows as f64 / epoch.seconds,
            "rss_bytes": crate::device::resident_bytes(),
            "audit": {"planned": epoch.audit.planned, "added": epoch.audit.added, "dropped": epoch.audit.dropped},
        }))
    }

    pub(super) fn finish(&mut self, weights: &Weights) -> Result<()> {
        self.samples.as_mut().map_or(Ok(()), SampleLog::flush)?;
        weights.save(self.path.join(MODEL))
    }
}

fn lock(directory: &Path) -> Result<File> {
    let path = directory.join(".lock");
    let file = File::create(&path).map_err(|cause| Error::file("write in", directory, cause))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::settings(format!(
            "another run is writing {directory:?}; stop it, or choose another --out"
        ))),
        // Some network file systems have no locks, and a run there is better than none.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}

fn by_name(heads: &[(String, f64)]) -> Value {
    heads.iter().cloned().collect()
}

/// JSON Lines, each written as it happens.
struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    fn create(path: PathBuf) -> Result<Self> {
        Ok(Self { file: File::create(&path).map_err(|cause| Error::file("write", &path, cause))?, path })
    }

    fn append(&mut self, line: &Value) -> Result<()> {
        self.file
            .write_all(format!("{line}\n").as_bytes())
            .map_err(|cause| Error::file("write", &self.path, cause))
    }
}
