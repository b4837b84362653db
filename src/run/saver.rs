//! Writes checkpoints on a thread of its own, so that training does not wait for the disk.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender, bounded};

use super::course::Course;
use super::mirror::Mirror;
use super::store::Store;
use super::terms::Terms;
use crate::cluster::Process;
use crate::cluster::launched::Notice;
use crate::operators::Snapshot;
use crate::{Error, Result};

pub(super) struct Job {
    pub(super) snapshot: Snapshot,
    pub(super) terms: Terms,
    pub(super) course: Course,
    pub(super) kept: Option<Bytes>,
    /// They must be on the disk before the checkpoint is.
    pub(super) logs: Vec<PathBuf>,
}

/// The thread ends when this is dropped and the last checkpoint is written. The run waits for that.
pub(super) struct Saver {
    process: Arc<Process>,
    jobs: Sender<(Job, Sender<PathBuf>)>,
    waiting: Receiver<(Job, Sender<PathBuf>)>,
    /// Gives the folder of the last job.
    writing: Option<Receiver<PathBuf>>,
    newest: Option<PathBuf>,
    /// The last job is the best checkpoint.
    pinned: bool,
}

impl Saver {
    pub(super) fn start(
        process: &Arc<Process>,
        store: Store,
        mut mirror: Option<Mirror>,
        is_launched: bool,
        keep: usize,
    ) -> Self {
        let (jobs, waiting) = bounded::<(Job, Sender<PathBuf>)>(1);
        let queue = waiting.clone();
        process.spawn("saver", move || {
            crate::device::lower_thread_priority();
            // An earlier start may have saved what the store lacks.
            mirror.iter_mut().try_for_each(Mirror::update)?;
            for (Job { snapshot, terms, course, kept, logs }, written) in queue {
                for log in logs {
                    File::open(&log)
                        .and_then(|file| file.sync_all())
                        .map_err(|cause| Error::file("write", &log, cause))?;
                }

                let steps = snapshot.state.standing.steps;
                let folder = store.save(snapshot, terms, course, kept, keep)?;
                mirror.iter_mut().try_for_each(Mirror::update)?;
                if is_launched {
                    Notice::Saved(steps).send();
                }
                // Nobody need be waiting for it.
                let _ = written.send(folder);
            }
            Ok(())
        });
        Self { process: process.clone(), jobs, waiting, writing: None, newest: None, pinned: false }
    }

    /// A job that still waits for the disk gives way to this one, unless it is the best.
    pub(super) fn save(&mut self, mut job: Job) -> Result<()> {
        if self.pinned {
            self.wait()?;
        }
        job.logs.extend(self.waiting.try_recv().into_iter().flat_map(|(earlier, _)| earlier.logs));
        job.logs.sort();
        job.logs.dedup();
        let (written, writing) = bounded(1);
        (self.writing, self.pinned) =
            (Some(writing), job.course.best.values().any(|&best| best == job.snapshot.state.standing.steps));
        self.jobs.try_send((job, written)).expect("only we fill the queue, and we hold both ends");
        Ok(())
    }

    /// The folder of the last job, once it is on the disk.
    pub(super) fn wait(&mut self) -> Result<Option<PathBuf>> {
        while let Some(writing) = &self.writing {
            if let Ok(folder) = writing.recv_timeout(Duration::from_millis(50)) {
                (self.newest, self.writing) = (Some(folder), None);
            }
            self.process.check()?;
        }
        Ok(self.newest.clone())
    }
}
