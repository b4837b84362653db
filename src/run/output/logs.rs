//! The logs in the run directory, and the final model.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;

use serde_json::{Value, json};

use super::sample_log::SampleLog;
use super::tensorboard::SummaryWriter;
use super::time_split::TimeSplit;
use crate::data::FileRecord;
use crate::nn::Weights;
use crate::run::directory::{
    EPOCHS, EVALUATION, EVALUATIONS, FAILURE, FILES, MODEL, RUN, SAMPLES, STEPS, UNFINISHED, write_evaluation,
};
use crate::state::{DriverState, Epoch, Evaluation, Step, TrainState};
use crate::whole_file::{self, Synced};
use crate::{Error, Result};

pub(in crate::run) struct Logs {
    path: PathBuf,
    steps: Log,
    epochs: Log,
    evaluations: Log,
    files: Log,
    samples: SampleLog,
    tensorboard: SummaryWriter,
    has_stepped: bool,
    _lock: File,
}

impl Logs {
    /// Opens the logs of a locked directory, and cuts off what an earlier start wrote after `start`.
    pub(in crate::run) fn open(
        path: PathBuf,
        lock: File,
        start: &TrainState,
        resumed: Option<&DriverState>,
    ) -> Result<Self> {
        let below = |field: &'static str, end: u64| {
            move |_, line: &Value| line[field].as_u64().is_some_and(|number| number < end)
        };
        let evaluations = resumed.map_or(0, |state| state.evaluations);
        let files = resumed.map_or(0, |state| state.file_lines);
        let _ = fs::remove_file(path.join(FAILURE));
        Ok(Self {
            steps: Log::open(path.join(STEPS), below("step", start.steps))?,
            epochs: Log::open(path.join(EPOCHS), below("epoch", start.cursor.epoch))?,
            evaluations: Log::open(path.join(EVALUATIONS), |index, _| index < evaluations)?,
            files: Log::open(path.join(FILES), |index, _| index < files)?,
            samples: SampleLog::new(path.join(SAMPLES), start.steps)?,
            tensorboard: SummaryWriter::create(&path.join("tensorboard"), start.steps)?,
            path,
            has_stepped: false,
            _lock: lock,
        })
    }

    pub(super) fn step(&mut self, step: &Step) -> Result<()> {
        if !std::mem::replace(&mut self.has_stepped, true) {
            whole_file::write(&self.path.join(UNFINISHED), b"", Synced::Later)?;
        }
        self.samples.add(step)?;
        let norm = step.gradient_norm.map(|norm| ("gradient_norm", norm));
        self.tensorboard.add(
            "train",
            step.step,
            [("loss", step.loss), ("lr", step.learning_rate)].into_iter().chain(norm),
            &step.heads,
        )?;
        let mut line = json!({
            "step": step.step,
            "epoch": step.epoch,
            "phase": step.phase,
            "rows": step.rows,
            "loss": step.loss,
            "heads": by_name(&step.heads),
            "lr": step.learning_rate,
        });
        if let Some(norm) = step.gradient_norm {
            line["gradient_norm"] = json!(norm);
        }
        if let Some(scale) = step.loss_scale {
            line["loss_scale"] = json!(scale);
        }
        if step.skipped {
            line["skipped"] = json!(true);
        }
        self.steps.append(&line)
    }

    pub(super) fn unsynced(&mut self) -> Result<Vec<PathBuf>> {
        self.samples.flush()?;
        let logs = [&self.steps, &self.epochs, &self.evaluations, &self.files].map(|log| log.path.clone());
        Ok(self.samples.unsynced.drain(..).chain(logs).chain([self.path.join(RUN)]).collect())
    }

    pub(super) fn epoch(&mut self, epoch: &Epoch, evaluation: Option<&Evaluation>) -> Result<()> {
        let mut line = json!({
            "epoch": epoch.epoch,
            "phase": epoch.phase,
            "rows": epoch.rows,
            "steps": epoch.steps,
            "loss": epoch.loss,
            "heads": by_name(&epoch.heads),
            "seconds": epoch.seconds,
            "rows_per_s": epoch.rows as f64 / epoch.seconds,
            "time": TimeSplit::of(&epoch.workers).means().into_iter().collect::<Value>(),
            "workers": epoch.workers,
            "rss_bytes": crate::cluster::proc_status::resident_bytes(),
            "audit": {"planned": epoch.audit.planned, "added": epoch.audit.added, "dropped": epoch.audit.dropped, "bad": epoch.audit.bad},
        });
        if let Some(evaluation) = evaluation {
            line["eval"] = evaluation.to_json();
        }
        self.epochs.append(&line)
    }

    pub(super) fn evaluation(&mut self, evaluation: &Evaluation) -> Result<()> {
        let metrics = evaluation.metrics.iter().map(|(name, value)| (&name[..], *value));
        // The point goes at the last step taken, since a resume makes TensorBoard forget all from the next one on.
        self.tensorboard.add(
            "eval",
            evaluation.steps.saturating_sub(1),
            metrics.chain([("loss", evaluation.loss)]),
            &evaluation.heads,
        )?;
        let mut line = evaluation.to_json();
        line["steps"] = json!(evaluation.steps);
        line["phase"] = json!(evaluation.phase);
        self.evaluations.append(&line)
    }

    pub(super) fn files(&mut self, phase: u64, epoch: u64, updates: &[(FileRecord, i64)]) -> Result<()> {
        updates.iter().try_for_each(|(file, change)| {
            let mut line = file.to_json();
            line["epoch"] = json!(epoch);
            line["phase"] = json!(phase);
            line["change"] = json!(change);
            self.files.append(&line)
        })
    }

    pub(super) fn plot(&mut self, name: &str, steps: u64, value: f64) -> Result<()> {
        self.tensorboard.add("own", steps.saturating_sub(1), [(name, value)], &[])
    }

    pub(super) fn finish(&mut self, weights: &Weights, evaluation: Option<&Evaluation>) -> Result<()> {
        self.samples.flush()?;
        // An earlier result would be that of another model.
        let _ = fs::remove_file(self.path.join(EVALUATION));
        weights.save(self.path.join(MODEL))?;
        let _ = fs::remove_file(self.path.join(UNFINISHED));
        evaluation.map_or(Ok(()), |evaluation| write_evaluation(&self.path, evaluation))
    }
}

fn by_name(heads: &[(String, f64)]) -> Value {
    heads.iter().cloned().collect()
}

/// A file of JSON Lines, each written as it happens.
struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    /// Keeps the whole lines up to the first that `keep` turns down, given its index.
    fn open(path: PathBuf, keep: impl Fn(u64, &Value) -> bool) -> Result<Self> {
        let open = || {
            let file = File::options().read(true).append(true).create(true).open(&path)?;
            let mut reader = BufReader::new(&file);
            let mut line = Vec::new();
            let mut len = 0;
            let mut index = 0;
            while reader.read_until(b'\n', &mut line)? > 0
                && line.ends_with(b"\n")
                && serde_json::from_slice(&line).is_ok_and(|line| keep(index, &line))
            {
                len += line.len() as u64;
                index += 1;
                line.clear();
            }
            file.set_len(len).map(|()| file)
        };
        let file = open().map_err(|cause| Error::file("write", &path, cause))?;
        Ok(Self { path, file })
    }

    fn append(&mut self, line: &Value) -> Result<()> {
        self.file
            .write_all(format!("{line}\n").as_bytes())
            .map_err(|cause| Error::file("write", &self.path, cause))
    }
}
