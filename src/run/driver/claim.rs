//! Process 0's hold on the run directory, from before the processes join until training begins.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use crate::run::checkpoint::{Mirror, Saved, Store};
use crate::run::directory::{CHECKPOINTS, EPOCHS, LogChecksums, MODEL, RUN, RunDirectory, SAMPLES, STEPS};
use crate::run::output::Logs;
use crate::state::{DriverState, TrainState};
use crate::whole_file::Synced;
use crate::{Error, Result};

/// A process 0 that was cut off from the launcher holds a shared directory until its own timeout.
const WAIT_AT_RESTART: Duration = Duration::from_secs(45);

/// A directory that is locked, and has lost nothing yet.
pub(super) struct Claim {
    pub(super) directory: RunDirectory,
    store: Store,
    mirror: Option<Mirror>,
    /// The folder of the checkpoint to go on from.
    resumed: Option<PathBuf>,
    /// What that checkpoint notes of the logs.
    logs: LogChecksums,
}

impl Claim {
    /// Also returns the checkpoint to go on from, if there is to be one.
    pub(super) fn new(
        path: &Path,
        resume: bool,
        is_restart: bool,
        mirror: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<(Self, Option<Saved>)> {
        let directory = RunDirectory::lock(path, if is_restart { WAIT_AT_RESTART } else { Duration::ZERO })?;
        // A run that failed before its first step has left nothing worth keeping.
        let has =
            |name: &str| fs::metadata(path.join(name)).is_ok_and(|about| about.is_dir() || about.len() > 0);
        let found = [MODEL, STEPS, EPOCHS, SAMPLES, CHECKPOINTS].into_iter().find(|name| has(name));
        if let Some(name) = found.filter(|_| !resume) {
            return Err(Error::settings(format!(
                "{path:?} holds a run already ({name}); give --resume to go on with it, or choose another --out"
            )));
        }

        let store = Store::new(&directory);
        let mut mirror = mirror.map(|url| Mirror::open(url, &store, resume)).transpose()?;
        mirror.iter_mut().try_for_each(|mirror| mirror.fetch_checkpoints(warnings))?;
        let (resumed, saved) = store.newest(warnings)?.unzip();
        if found == Some(MODEL) && saved.is_none() {
            return Err(Error::settings(format!(
                "{path:?} holds a model but no checkpoint; start a run in another --out with --init-weights"
            )));
        }
        if let Some((mirror, saved)) = mirror.as_ref().zip(saved.as_ref()) {
            mirror.fetch_description(saved)?;
        }
        let logs = saved.as_ref().map(|saved| saved.logs.clone()).unwrap_or_default();
        Ok((Self { directory, store, mirror, resumed, logs }, saved))
    }

    /// Writes `run.json`, and takes the checkpoints and the logs back to `start`.
    pub(super) fn begin(
        self,
        run_json: &impl Serialize,
        start: &TrainState,
        resumed: Option<&DriverState>,
        warnings: &mut Vec<String>,
    ) -> Result<(Logs, Store, Option<Mirror>)> {
        self.directory.write(RUN, Synced::Now, |file| {
            serde_json::to_writer_pretty(&mut *file, run_json)?;
            writeln!(file)
        })?;
        if let (Some(folder), Some(state)) = (&self.resumed, resumed) {
            self.store.go_back_to(folder, &state.best, warnings)?;
            self.mirror.iter().try_for_each(|mirror| mirror.fetch_logs(start.steps, &self.logs, warnings))?;
        }
        let logs = Logs::open(&self.directory, start, resumed, &self.logs, warnings)?;
        Ok((logs, self.store, self.mirror))
    }
}
