//! The logs in the run directory, and the final model.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::log::{Log, LogOpener};
use super::pretrained::save_pretrained;
use super::results;
use super::sample_log::SampleLog;
use super::tensorboard::SummaryWriter;
use super::time_split::TimeSplit;
use crate::Result;
use crate::data::FileRecord;
use crate::nn::{Piece, Weights};
use crate::run::directory::{
    AVERAGES, EPOCHS, EVALUATIONS, FAILURE, FILES, LogChecksums, MODEL, RunDirectory, STEPS, UNFINISHED,
};
use crate::state::{Audit, DriverState, Epoch, Evaluation, SourceAudit, Step, TrainState};
use crate::whole_file::Synced;

/// An open log takes lines even when its directory is gone, so a step checks for that this often.
const CHECK_EVERY: Duration = Duration::from_secs(1);

pub(in crate::run) struct Logs {
    pub(super) directory: RunDirectory,
    steps: Log,
    epochs: Log,
    evaluations: Log,
    files: Log,
    samples: SampleLog,
    tensorboard: SummaryWriter,
    /// When a step last checked the directory.
    checked: Option<Instant>,
}

impl Logs {
    /// Opens the logs, and cuts off what an earlier start wrote after `start`.
    pub(in crate::run) fn open(
        directory: &RunDirectory,
        start: &TrainState,
        resumed: Option<&DriverState>,
        checksums: &LogChecksums,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let below = |field: &'static str, end: u64| {
            move |_, line: &Value| line[field].as_u64().is_some_and(|number| number < end)
        };
        let evaluations = resumed.map_or(0, |state| state.evaluations);
        let files = resumed.map_or(0, |state| state.file_lines);
        let epoch_due = resumed.and_then(|state| state.epoch_due.as_ref());
        let epochs = epoch_due.map_or(start.cursor.epoch, |due| due.0.epoch);
        let _ = fs::remove_file(directory.join(FAILURE)?);
        let mut opener = LogOpener { directory, checksums, warnings };
        Ok(Self {
            steps: opener.open(STEPS, Some(start.steps), below("step", start.steps))?,
            epochs: opener.open(EPOCHS, None, below("epoch", epochs))?,
            evaluations: opener.open(EVALUATIONS, Some(evaluations), |index, _| index < evaluations)?,
            files: opener.open(FILES, Some(files), |index, _| index < files)?,
            samples: SampleLog::open(&mut opener, start.steps)?,
            tensorboard: SummaryWriter::create(&directory.join("tensorboard")?, start.steps)?,
            directory: directory.clone(),
            checked: None,
        })
    }

    pub(super) fn step(&mut self, step: &Step) -> Result<()> {
        if self.checked.is_none() {
            self.directory.write(UNFINISHED, Synced::Later, |_| Ok(()))?;
        }
        if self.checked.is_none_or(|checked| checked.elapsed() >= CHECK_EVERY) {
            self.directory.check()?;
            self.checked = Some(Instant::now());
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
        if step.tokens > 0 {
            line["tokens"] = json!(step.tokens);
        }
        if let Some(norm) = step.gradient_norm {
            line["gradient_norm"] = json!(norm);
        }
        if let Some(scale) = step.loss_scale {
            line["loss_scale"] = json!(scale);
        }
        if !step.scalars.is_empty() {
            line["scalars"] = by_name(&step.scalars);
            let scalars = step.scalars.iter().map(|(name, value)| (&name[..], *value));
            self.tensorboard.add("scalars", step.step, scalars, &[])?;
        }
        if step.skipped {
            line["skipped"] = json!(true);
        }
        self.steps.append(&line)
    }

    /// Returns what a checkpoint of this moment notes of the logs, and the files that must be on the disk before it is.
    pub(in crate::run) fn for_checkpoint(&mut self) -> Result<(LogChecksums, Vec<PathBuf>)> {
        self.samples.flush()?;
        let logs = [&self.steps, &self.epochs, &self.evaluations, &self.files, &self.samples.index];
        let checksums = logs.map(Log::checksum).into();
        let paths = logs.map(|log| log.path.clone());
        Ok((checksums, self.samples.unsynced.drain(..).chain(paths).collect()))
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
            "audit": audit_json(&epoch.audit, epoch.token_audit.as_ref()),
        });
        if epoch.token_audit.is_some() {
            line["tokens"] = json!(epoch.tokens);
            line["tokens_per_s"] = json!(epoch.tokens as f64 / epoch.seconds);
        }
        for SourceAudit { name, rows, tokens } in &epoch.sources {
            line["sources"][name] = json!(tokens.as_ref().unwrap_or(rows).trained());
            line["audit"]["sources"][name] = audit_json(rows, tokens.as_ref());
        }
        if let Some(evaluation) = evaluation {
            line["eval"] = evaluation.to_json();
        }
        self.epochs.append(&line)
    }

    pub(super) fn evaluation(&mut self, evaluation: &Evaluation) -> Result<()> {
        let metrics = evaluation.all_metrics();
        let metrics = metrics.iter().map(|(name, value)| (&name[..], *value));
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

    pub(super) fn files(
        &mut self,
        phase: u64,
        epoch: u64,
        updates: impl Iterator<Item = (FileRecord, i64)>,
    ) -> Result<()> {
        self.files.append_all(updates.map(|(file, change)| {
            let mut line = file.to_json();
            line["epoch"] = json!(epoch);
            line["phase"] = json!(phase);
            line["change"] = json!(change);
            line
        }))
    }

    pub(super) fn plot(&mut self, name: &str, steps: u64, value: f64) -> Result<()> {
        self.tensorboard.add("own", steps.saturating_sub(1), [(name, value)], &[])
    }

    pub(super) fn save_model(&mut self, weights: &Weights, averages: Option<Vec<Piece>>) -> Result<()> {
        self.samples.flush()?;
        let pieces = weights.encode()?;
        // An earlier result would be that of another model.
        results::retire(&self.directory)?;
        let _ = fs::remove_file(self.directory.join(AVERAGES)?);
        for (name, pieces) in [(MODEL, pieces)].into_iter().chain(averages.map(|pieces| (AVERAGES, pieces))) {
            self.directory.write(name, Synced::Now, |file| Piece::write_all(&pieces, file))?;
        }
        save_pretrained(&self.directory, weights)?;
        let _ = fs::remove_file(self.directory.join(UNFINISHED)?);
        Ok(())
    }
}

fn by_name(heads: &[(String, f64)]) -> Value {
    heads.iter().cloned().collect()
}

fn audit_json(rows: &Audit, tokens: Option<&Audit>) -> Value {
    let mut audit =
        json!({"planned": rows.planned, "added": rows.added, "dropped": rows.dropped, "bad": rows.bad});
    if let Some(tokens) = tokens {
        audit["tokens"] = audit_json(tokens, None);
    }
    audit
}
