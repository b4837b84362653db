//! Writes checkpoints on a thread of its own, so that training does not wait for the disk.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender, bounded};

use super::mirror::Mirror;
use super::resume_config::ResumeConfig;
use super::store::Store;
use crate::cluster::Supervisor;
use crate::cluster::launched::Notice;
use crate::state::{DriverState, Snapshot};
use crate::{Error, Result};

pub(in crate::run) struct SaveJob {
    pub(in crate::run) snapshot: Snapshot,
    pub(in crate::run) config: ResumeConfig,
    pub(in crate::run) driver: DriverState,
    pub(in crate::run) kept_weights: Option<Bytes>,
    /// These files must be on the disk before the checkpoint is.
    pub(in crate::run) logs: Vec<PathBuf>,
}

/// The thread ends when this is dropped and the last checkpoint is written. The run waits for that.
pub(in crate::run) struct Saver {
    supervisor: Arc<Supervisor>,
    jobs: Sender<(SaveJob, Sender<PathBuf>)>,
    waiting: Receiver<(SaveJob, Sender<PathBuf>)>,
    /// This channel gives the folder of the last job, once that is written.
    writing: Option<Receiver<PathBuf>>,
    newest: Option<PathBuf>,
    /// The last job is the best checkpoint.
    last_is_best: bool,
}

impl Saver {
    pub(in crate::run) fn start(
        supervisor: &Arc<Supervisor>,
        store: Store,
        mut mirror: Option<Mirror>,
        is_launched: bool,
        keep: usize,
    ) -> Self {
        let (jobs, waiting) = bounded::<(SaveJob, Sender<PathBuf>)>(1);
        let queue = waiting.clone();
        supervisor.spawn("saver", move || {
            crate::device::lower_thread_priority();
            // An earlier start may have saved what the store lacks.
            mirror.iter_mut().try_for_each(Mirror::update)?;
            for (SaveJob { snapshot, config, driver, kept_weights, logs }, written) in queue {
                for log in logs {
                    File::open(&log)
                        .and_then(|file| file.sync_all())
                        .map_err(|cause| Error::file("write", &log, cause))?;
                }

                let steps = snapshot.state.train.steps;
                let folder = store.save(snapshot, config, driver, kept_weights, keep)?;
                mirror.iter_mut().try_for_each(Mirror::update)?;
                if is_launched {
                    Notice::Saved(steps).send();
                }
                // Nobody need be waiting for it.
                let _ = written.send(folder);
            }
            Ok(())
        });
        Self {
            supervisor: supervisor.clone(),
            jobs,
            waiting,
            writing: None,
            newest: None,
            last_is_best: false,
        }
    }

    /// Queues a job. It replaces one that still waits for the disk, unless that is the best checkpoint.
    pub(in crate::run) fn save(&mut self, mut job: SaveJob) -> Result<()> {
        if self.last_is_best {
            self.wait()?;
        }
        job.logs.extend(self.waiting.try_recv().into_iter().flat_map(|(earlier, _)| earlier.logs));
        job.logs.sort();
        job.logs.dedup();
        let (written, writing) = bounded(1);
        self.writing = Some(writing);
        self.last_is_best = job.driver.best.values().any(|&best| best == job.snapshot.state.train.steps);
        self.jobs.try_send((job, written)).expect("only we fill the queue, and we hold both ends");
        Ok(())
    }

    /// Waits until the last job is on the disk, and returns its folder.
    pub(in crate::run) fn wait(&mut self) -> Result<Option<PathBuf>> {
        while let Some(writing) = &self.writing {
            if let Ok(folder) = writing.recv_timeout(Duration::from_millis(50)) {
                self.newest = Some(folder);
                self.writing = None;
            }
            self.supervisor.check()?;
        }
        Ok(self.newest.clone())
    }
}
