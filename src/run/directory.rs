//! The run directory: its lock, its logs, its checkpoints and the model.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Evaluation;
use super::course::Course;
use super::mirror::Mirror;
use super::sample_log::SampleLog;
use super::split::Split;
use super::store::{Saved, Store};
use super::tensorboard::Board;
use crate::data::FileRecord;
use crate::nn::Weights;
use crate::operators::{Epoch, Standing, Step};
use crate::whole_file::{self, Synced};
use crate::{Error, Result};

/// The version of the topology, in `run.json`.
pub(crate) const FORMAT: u64 = 1;
pub(crate) const MODEL: &str = "model.safetensors";
pub(crate) const RUN: &str = "run.json";
/// Exists from a start's first step until its model is saved.
pub(crate) const UNFINISHED: &str = ".training";
pub(crate) const FILES: &str = "files.jsonl";
pub(crate) const FAILURE: &str = "error.txt";
pub(crate) const STEPS: &str = "steps.jsonl";
pub(crate) const EPOCHS: &str = "epochs.jsonl";
pub(crate) const EVALUATION: &str = "eval.json";
pub(crate) const SAMPLES: &str = "samples";
pub(crate) const EVALUATIONS: &str = "evaluations.jsonl";
pub(super) const CHECKPOINTS: &str = "checkpoints";

/// A directory that is locked, and as yet unchanged.
pub(super) struct Claim {
    path: PathBuf,
    pub(super) store: Store,
    pub(super) mirror: Option<Mirror>,
    /// The checkpoint to go on from.
    resumed: Option<PathBuf>,
    /// The system lets go of it when the process ends, however it ends.
    _lock: File,
}

impl Claim {
    /// Also gives the checkpoint to go on from, if there is to be one.
    pub(super) fn new(
        path: &Path,
        resume: bool,
        mirror: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<(Self, Option<Saved>)> {
        let claim = Self {
            path: path.to_owned(),
            store: Store(path.join(CHECKPOINTS)),
            resumed: None,
            _lock: lock(path)?,
            mirror: mirror.map(|url| Mirror::open(url, path, resume)).transpose()?,
        };
        let saved = if resume { claim.store.newest(warnings)? } else { None };
        let (folder, saved) = saved.unzip();

        // A run that failed before its first step has left nothing worth keeping.
        let has =
            |name: &str| fs::metadata(path.join(name)).is_ok_and(|about| about.is_dir() || about.len() > 0);
        let found = [MODEL, STEPS, EPOCHS, SAMPLES, CHECKPOINTS].into_iter().find(|name| has(name));
        match found {
            Some(name) if !resume => Err(Error::settings(format!(
                "{path:?} holds a run already ({name}); give --resume to go on with it, or choose another --out"
            ))),
            Some(MODEL) if saved.is_none() => Err(Error::settings(format!(
                "{path:?} holds a model but no checkpoint; start a run in another --out with --init-weights"
            ))),
            _ => Ok((Self { resumed: folder, ..claim }, saved)),
        }
    }

    /// Records `about`, and takes the logs back to `start`.
    pub(super) fn begin(self, about: &Value, start: &Standing, course: Option<&Course>) -> Result<Directory> {
        write_json(&self.path, RUN, about)?;
        if let (Some(folder), Some(course)) = (&self.resumed, course) {
            self.store.go_back_to(folder, &course.best)?;
        }
        let below = |field: &'static str, end: u64| {
            move |_, line: &Value| line[field].as_u64().is_some_and(|number| number < end)
        };
        let (evaluations, files) = course.map_or((0, 0), |course| (course.evaluations, course.file_lines));
        let _ = fs::remove_file(self.path.join(FAILURE));
        Ok(Directory {
            steps: Log::open(self.path.join(STEPS), below("step", start.steps))?,
            epochs: Log::open(self.path.join(EPOCHS), below("epoch", start.cursor.epoch))?,
            evaluations: Log::open(self.path.join(EVALUATIONS), |index, _| index < evaluations)?,
            files: Log::open(self.path.join(FILES), |index, _| index < files)?,
            samples: SampleLog::new(self.path.join(SAMPLES), start.steps)?,
            board: Board::create(&self.path.join("tensorboard"), start.steps)?,
            claim: self,
            stepped: false,
        })
    }
}

pub(super) struct Directory {
    claim: Claim,
    steps: Log,
    epochs: Log,
    evaluations: Log,
    files: Log,
    samples: SampleLog,
    board: Board,
    stepped: bool,
}

impl Directory {
    pub(super) fn step(&mut self, step: &Step) -> Result<()> {
        if !std::mem::replace(&mut self.stepped, true) {
            whole_file::write(&self.claim.path.join(UNFINISHED), b"", Synced::Later)?;
        }
        self.samples.add(step)?;
        let norm = step.gradient_norm.map(|norm| ("gradient_norm", norm));
        self.board.add(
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
        Ok(self.samples.unsynced.drain(..).chain(logs).chain([self.claim.path.join(RUN)]).collect())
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
            "time": Split::of(&epoch.workers).means().into_iter().collect::<Value>(),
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
        // At the last step taken, since a resume has TensorBoard forget all from the next one on.
        self.board.add(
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
            (line["epoch"], line["phase"], line["change"]) = (json!(epoch), json!(phase), json!(change));
            self.files.append(&line)
        })
    }

    pub(super) fn plot(&mut self, name: &str, steps: u64, value: f64) -> Result<()> {
        self.board.add("own", steps.saturating_sub(1), [(name, value)], &[])
    }

    pub(super) fn finish(&mut self, weights: &Weights, evaluation: Option<&Evaluation>) -> Result<()> {
        self.samples.flush()?;
        // An earlier one would be that of another model.
        let _ = fs::remove_file(self.claim.path.join(EVALUATION));
        weights.save(self.claim.path.join(MODEL))?;
        let _ = fs::remove_file(self.claim.path.join(UNFINISHED));
        evaluation.map_or(Ok(()), |evaluation| write_evaluation(&self.claim.path, evaluation))
    }
}

/// The run directory that a file of weights lies in, and its `run.json`.
pub(super) fn run_of(weights: &Path) -> Option<(&Path, Value)> {
    // A checkpoint's weights are three levels below their run.
    let run = weights.ancestors().skip(1).take(3).find(|folder| folder.join(RUN).exists())?;
    Some((run, serde_json::from_slice(&fs::read(run.join(RUN)).ok()?).ok()?))
}

/// The columns that a `run.json` says were trained on, in order.
pub(super) fn columns_in(about: &Value) -> Vec<String> {
    let columns = about["manifest"]["columns"].as_array().into_iter().flatten();
    columns.filter_map(|column| column["name"].as_str().map(str::to_owned)).collect()
}

/// If the disk allows.
pub(super) fn note_failure(directory: &Path, error: &Error) {
    let _ = fs::write(directory.join(FAILURE), format!("{error}\n"));
}

pub(super) fn write_evaluation(directory: &Path, evaluation: &Evaluation) -> Result<()> {
    write_json(directory, EVALUATION, &evaluation.to_json())
}

fn write_json(directory: &Path, name: &str, value: &Value) -> Result<()> {
    whole_file::write(&directory.join(name), format!("{value:#}\n").as_bytes(), Synced::Later)
}

/// Creates the directory if need be.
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

/// `None` if another run has the lock.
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

/// The entries of `directory` that are named `step-N` and `suffix`, by that number.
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

fn by_name(heads: &[(String, f64)]) -> Value {
    heads.iter().cloned().collect()
}

/// JSON Lines, each written as it happens.
struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    /// Keeps the whole lines up to the first that `keep` turns down, given its index.
    fn open(path: PathBuf, keep: impl Fn(u64, &Value) -> bool) -> Result<Self> {
        let open = || {
            let file = File::options().read(true).append(true).create(true).open(&path)?;
            let (mut reader, mut line, mut len, mut index) = (BufReader::new(&file), Vec::new(), 0, 0);
            while reader.read_until(b'\n', &mut line)? > 0
                && line.ends_with(b"\n")
                && serde_json::from_slice(&line).is_ok_and(|line| keep(index, &line))
            {
                (len, index) = (len + line.len() as u64, index + 1);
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
