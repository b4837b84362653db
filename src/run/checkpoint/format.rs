//! The files of one checkpoint, as `docs/checkpoints.md` lists them, and how they are checked and read.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::Path;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::listing::Listing;
use super::resume_config::ResumeConfig;
use crate::data::FileRecord;
use crate::nn::{CHECKPOINT_WEIGHTS, KeptWeights};
use crate::run::directory::{AVERAGES, Checksum, LogChecksums};
use crate::state::{Checkpoint, DataflowState, DriverState, TensorFiles};
use crate::{Error, Result};

pub(super) const FORMAT: u64 = 2;
pub(super) const INDEX: &str = "index.json";
pub(super) const WEIGHTS: &str = CHECKPOINT_WEIGHTS;
pub(super) const OPTIMIZER: &str = "optimizer.safetensors";
pub(super) const KEPT: &str = "kept.safetensors";
pub(super) const KEPT_AVERAGES: &str = "kept-ema.safetensors";
pub(super) const CALLBACKS: &str = "callbacks.safetensors";
pub(super) const CHECKSUMS: &str = "checksums.json";
/// This entry of the checksums stands for a [`Listing`], which lies outside the folder.
pub(super) const LISTING: &str = "listing";

/// The contents of `checksums.json`: a hash for each file.
pub(super) type Checksums = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
pub(super) struct Index {
    pub(super) format: u64,
    #[serde(rename = "terms")]
    pub(super) config: ResumeConfig,
    pub(super) state: DataflowState,
    #[serde(rename = "course")]
    pub(super) driver: DriverState,
    #[serde(default)]
    pub(super) logs: LogChecksums,
}

/// A checkpoint, with the settings of the run that saved it.
pub(in crate::run) struct Saved {
    pub(in crate::run) config: ResumeConfig,
    pub(in crate::run) listing: Listing,
    pub(in crate::run) driver: DriverState,
    pub(in crate::run) logs: LogChecksums,
    pub(in crate::run) kept_weights: Option<KeptWeights>,
    pub(in crate::run) checkpoint: Checkpoint,
}

/// A checkpoint whose files are open, so that they outlast its pruning.
pub(super) struct OpenCheckpoint {
    pub(super) checksums: Checksums,
    pub(super) files: BTreeMap<&'static str, File>,
}

pub(super) fn folder_name(steps: u64) -> String {
    format!("step-{steps:012}")
}

/// Returns the files that a checkpoint must have, besides the checksums.
pub(super) fn file_names(checksums: &Checksums) -> impl Iterator<Item = &'static str> + use<> {
    let optional =
        [KEPT, KEPT_AVERAGES, AVERAGES, CALLBACKS].map(|name| checksums.contains_key(name).then_some(name));
    [INDEX, WEIGHTS, OPTIMIZER].into_iter().chain(optional.into_iter().flatten())
}

pub(super) fn read_checksums(folder: &Path) -> io::Result<Checksums> {
    Ok(serde_json::from_slice(&fs::read(folder.join(CHECKSUMS))?)?)
}

/// Tells an error in a checkpoint's content from one of the disk, which may pass.
pub(super) fn is_damage(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound
    )
}

impl OpenCheckpoint {
    pub(super) fn open(folder: &Path) -> io::Result<Self> {
        let checksums = read_checksums(folder)?;
        let files = file_names(&checksums).map(|name| Ok((name, File::open(folder.join(name))?)));
        Ok(Self { files: files.collect::<io::Result<_>>()?, checksums })
    }

    /// Reads each file through, and fails if it does not match its checksum.
    pub(super) fn verified(mut self) -> io::Result<Self> {
        for (&name, file) in &mut self.files {
            if self.checksums.get(name) != Some(&Checksum::of(&*file)?.xxh3) {
                let problem = format!("{name} does not match its checksum");
                return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
            }
            file.rewind()?;
        }
        Ok(self)
    }

    /// Reads all but the weights, any kept ones and the optimizer's state. `run` is the run directory.
    pub(super) fn decode(mut self, run: &Path) -> Result<Saved> {
        let mut index: Value = serde_json::from_slice(&self.read(INDEX)?).map_err(Error::data)?;
        let listing = match index["format"].as_u64() {
            Some(1) => migrate_from_1(&mut index)?,
            Some(FORMAT) => Listing::in_file(run, self.checksums.get(LISTING).map_or("", String::as_str)),
            _ => {
                return Err(Error::data(format!(
                    "has format {}, and this build reads up to {FORMAT}; use a newer epochflow",
                    index["format"]
                )));
            }
        };
        let Index { config, state, mut driver, logs, .. } =
            serde_json::from_value(index).map_err(Error::data)?;
        if self.files.contains_key(CALLBACKS) {
            driver.load_tensors(&self.read(CALLBACKS)?)?;
        }
        let averages =
            self.files.contains_key(KEPT_AVERAGES).then(|| self.read(KEPT_AVERAGES)).transpose()?;
        let kept_weights =
            self.files.contains_key(KEPT).then(|| KeptWeights::in_file(self.take(KEPT), averages));
        let files = TensorFiles::new(self.take(WEIGHTS), self.take(OPTIMIZER))?;
        Ok(Saved { config, listing, driver, logs, kept_weights, checkpoint: Checkpoint::new(state, files) })
    }

    fn take(&mut self, name: &str) -> File {
        self.files.remove(name).expect("the file is open, and is taken once")
    }

    fn read(&mut self, name: &str) -> Result<Bytes> {
        let mut bytes = Vec::new();
        self.take(name).read_to_end(&mut bytes)?;
        Ok(bytes.into())
    }
}

/// Format 1 lists the training files in each index, and has no checksums of the logs.
fn migrate_from_1(index: &mut Value) -> Result<Listing> {
    let files: Vec<FileRecord> =
        serde_json::from_value(index["terms"]["files"].take()).map_err(Error::data)?;
    index["terms"]["rows"] = json!(files.iter().map(FileRecord::rows).sum::<u64>());
    Ok(Listing::InIndex(files.into()))
}
