//! Process 0's hold on the run directory, from before the processes join until training begins.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::run::checkpoint::{Mirror, Saved, Store};
use crate::run::directory::{self, CHECKPOINTS, EPOCHS, MODEL, RUN, SAMPLES, STEPS};
use crate::run::output::Logs;
use crate::state::{DriverState, TrainState};
use crate::{Error, Result};

/// A directory that is locked, and as yet unchanged.
pub(super) struct Claim {
    path: PathBuf,
    store: Store,
    mirror: Option<Mirror>,
    /// The folder of the checkpoint to go on from.
    resumed: Option<PathBuf>,
    lock: File,
}

impl Claim {
    /// Also returns the checkpoint to go on from, if there is to be one.
    pub(super) fn new(
        path: &Path,
        resume: bool,
        mirror: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<(Self, Option<Saved>)> {
        let lock = directory::lock(path)?;
        let mirror = mirror.map(|url| Mirror::open(url, path, resume)).transpose()?;
        let store = Store::new(path.join(CHECKPOINTS));
        let newest = if resume { store.newest(warnings)? } else { None };
        let (resumed, saved) = newest.unzip();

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
            _ => Ok((Self { path: path.to_owned(), store, mirror, resumed, lock }, saved)),
        }
    }

    /// Writes `run.json`, and takes the checkpoints and the logs back to `start`.
    pub(super) fn begin(
        self,
        run_json: &Value,
        start: &TrainState,
        resumed: Option<&DriverState>,
    ) -> Result<(Logs, Store, Option<Mirror>)> {
        directory::write_json(&self.path, RUN, run_json)?;
        if let (Some(folder), Some(state)) = (&self.resumed, resumed) {
            self.store.go_back_to(folder, &state.best)?;
        }
        Ok((Logs::open(self.path, self.lock, start, resumed)?, self.store, self.mirror))
    }
}
