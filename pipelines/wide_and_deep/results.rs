//! The files that NVIDIA's trainer writes: `args.json`, a log in dllogger's format, and `scores.txt`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use epochflow::arrow::array::RecordBatch;
use epochflow::prelude::*;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::model::PROBABILITY;

const SCORES: &str = "scores.txt";

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    // The kind decides the exit status: a full disk may pass, and a wrong path does not.
    move |cause| {
        io::Error::new(cause.kind(), format!("cannot write {path:?}: {cause}; check the path and the disk"))
            .into()
    }
}

/// Prints a line on standard error. A full or closed one is no reason to stop.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Creates a file beside `path`, which is removed unless it is given that name.
fn unfinished(path: &Path) -> Result<NamedTempFile> {
    let file = tempfile::Builder::new().make_in(path.with_file_name(""), |path| File::create_new(path));
    file.map_err(unwritable(path))
}

/// The log and the arguments. They replace those of an earlier start only when this one has succeeded.
pub struct Log {
    /// The paths of the arguments and of the log.
    paths: Option<[PathBuf; 2]>,
    texts: [String; 2],
    started: Instant,
}

impl Log {
    /// Makes sure that the files can be written. The log only prints if there is no directory.
    pub fn open(directory: Option<&Path>, name: &Path, arguments: &Value) -> Result<Self> {
        let paths = directory.map(|directory| [directory.join("args.json"), directory.join(name)]);
        let texts = [format!("{arguments:#}\n"), String::new()];
        let mut log = Self { paths, texts, started: Instant::now() };
        log.write(&json!("PARAMETER"), arguments);
        if let Some(directory) = directory {
            fs::create_dir_all(directory).map_err(unwritable(directory))?;
        }
        log.write_unfinished()?;
        Ok(log)
    }

    pub fn save(&self) -> Result<()> {
        for (path, file) in self.write_unfinished()? {
            file.persist(path).map_err(|cause| unwritable(path)(cause.error))?;
        }
        Ok(())
    }

    fn write_unfinished(&self) -> Result<Vec<(&PathBuf, NamedTempFile)>> {
        let mut files = Vec::new();
        for (path, text) in self.paths.iter().flatten().zip(&self.texts) {
            let mut file = unfinished(path)?;
            file.as_file_mut().write_all(text.as_bytes()).map_err(unwritable(path))?;
            files.push((path, file));
        }
        Ok(files)
    }

    /// Writes and prints one line. `step` is empty for the summary.
    pub fn log(&mut self, step: &[usize], data: &[(&str, f64)]) {
        let datetime = self.write(&json!(step), &data.iter().copied().collect());
        let step = if let [first, second] = step { format!("({first}, {second})") } else { "()".to_owned() };
        let pairs: String = data.iter().map(|(key, value)| format!(" {key} : {value}")).collect();
        // A closed standard output is no error.
        let _ = writeln!(io::stdout(), "DLL {datetime} - {step}{pairs}");
    }

    fn write(&mut self, step: &Value, data: &Value) -> String {
        let now = chrono::Local::now();
        let datetime = now.format("%Y-%m-%d %H:%M:%S%.6f%:z").to_string();
        let line = json!({
            "timestamp": now.format("%s%.6f").to_string(),
            "datetime": datetime,
            "elapsedtime": format!("{:.6}", self.started.elapsed().as_secs_f64()),
            "type": "LOG",
            "step": step,
            "data": data,
        });
        self.texts[1] += &format!("DLLL {line}\n");
        datetime
    }
}

/// The file of scores, with a probability on each line, or `nan` for a row that was left out. The file appears whole or not at all.
#[derive(Clone)]
pub struct Scores {
    path: PathBuf,
    unfinished: Arc<Mutex<Option<BufWriter<NamedTempFile>>>>,
    /// The id of the row that the next line is for, unless the lines are only for a validation split.
    next_id: Option<Arc<AtomicU64>>,
}

impl Scores {
    pub fn new(run: &Path, is_split: bool) -> Self {
        Self { path: run.join(SCORES), unfinished: Arc::default(), next_id: (!is_split).then(Arc::default) }
    }

    /// Appends the scores, and passes the predictions on unchanged.
    pub fn add(&self, predictions: &Samples) -> Result<RecordBatch> {
        let mut opened = self.unfinished.lock().unwrap();
        let file = match &mut *opened {
            Some(file) => file,
            none => none.insert(BufWriter::new(unfinished(&self.path)?)),
        };
        let scores = Vec::<f32>::try_from(predictions.tensor(PROBABILITY)?)?;
        for (score, &id) in scores.iter().zip(predictions.ids()) {
            let expected = self.next_id.as_ref().map_or(id, |next| next.swap(id + 1, Ordering::Relaxed));
            let gap = (expected..id).try_for_each(|_| writeln!(file, "nan"));
            gap.and_then(|()| writeln!(file, "{score}")).map_err(unwritable(&self.path))?;
        }
        Ok(predictions.records().clone())
    }

    pub fn finish(self) -> Result<()> {
        let Some(file) = self.unfinished.lock().unwrap().take() else { return Ok(()) };
        let file = file.into_inner().map_err(|cause| cause.into_error());
        file.and_then(|file| file.persist(&self.path)?.sync_all()).map_err(unwritable(&self.path))
    }
}
