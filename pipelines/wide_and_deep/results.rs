//! The files that NVIDIA's trainer writes: `args.json`, a log in dllogger's format, and `scores.txt`.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use epochflow::arrow::array::RecordBatch;
use epochflow::prelude::*;
use serde_json::{Value, json};

use crate::model::PROBABILITY;

const SCORES: &str = "scores.txt";

fn unwritable(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |cause| Error::user(format!("cannot write {path:?}: {cause}; check the path and the disk"))
}

pub struct Log {
    file: Option<(PathBuf, File)>,
    started: Instant,
}

impl Log {
    /// Opens the log, which only prints if there is no directory. As with dllogger, each start begins the
    /// file afresh.
    pub fn open(directory: Option<&Path>, name: &Path, arguments: &Value) -> Result<Self> {
        let mut log = Self { file: None, started: Instant::now() };
        if let Some(directory) = directory {
            let path = directory.join(name);
            let saved = directory.join("args.json");
            fs::create_dir_all(directory)
                .and_then(|()| fs::write(&saved, format!("{arguments:#}\n")))
                .map_err(unwritable(&saved))?;
            let file = File::create(&path).map_err(unwritable(&path))?;
            log.file = Some((path, file));
            log.write(&json!("PARAMETER"), arguments)?;
        }
        Ok(log)
    }

    /// Writes and prints one line. `step` is empty for the summary.
    pub fn log(&mut self, step: &[usize], data: &[(&str, f64)]) -> Result<()> {
        let datetime = self.write(&json!(step), &data.iter().copied().collect())?;
        let step = if let [first, second] = step { format!("({first}, {second})") } else { "()".to_owned() };
        let pairs: String = data.iter().map(|(key, value)| format!(" {key} : {value}")).collect();
        // A closed standard output is no error.
        let _ = writeln!(std::io::stdout(), "DLL {datetime} - {step}{pairs}");
        Ok(())
    }

    fn write(&mut self, step: &Value, data: &Value) -> Result<String> {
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
        if let Some((path, file)) = &mut self.file {
            file.write_all(format!("DLLL {line}\n").as_bytes()).map_err(unwritable(path))?;
        }
        Ok(datetime)
    }
}

/// The file of scores, with a probability on each line. The file appears whole or not at all.
#[derive(Clone)]
pub struct Scores {
    path: PathBuf,
    unfinished: Arc<Mutex<Option<BufWriter<tempfile::NamedTempFile>>>>,
}

impl Scores {
    pub fn new(run: &Path) -> Self {
        Self { path: run.join(SCORES), unfinished: Arc::default() }
    }

    /// Appends the scores, and passes the predictions on unchanged.
    pub fn add(&self, predictions: &Samples) -> Result<RecordBatch> {
        let mut unfinished = self.unfinished.lock().unwrap();
        let file = match &mut *unfinished {
            Some(file) => file,
            none => {
                let file = tempfile::Builder::new()
                    .make_in(self.path.with_file_name(""), |path| File::create_new(path));
                none.insert(BufWriter::new(file.map_err(unwritable(&self.path))?))
            }
        };
        let scores = Vec::<f32>::try_from(predictions.tensor(PROBABILITY)?)?;
        scores.iter().try_for_each(|score| writeln!(file, "{score}")).map_err(unwritable(&self.path))?;
        Ok(predictions.records().clone())
    }

    pub fn finish(self) -> Result<()> {
        let Some(file) = self.unfinished.lock().unwrap().take() else { return Ok(()) };
        let file = file.into_inner().map_err(|cause| cause.into_error());
        file.and_then(|file| file.persist(&self.path)?.sync_all()).map_err(unwritable(&self.path))
    }
}
