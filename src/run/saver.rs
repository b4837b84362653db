//! Writes checkpoints on a thread of its own, so that training does not wait for the disk.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, bounded};

use super::store::{Saved, Store};
use super::terms::Terms;
use crate::Error;
use crate::cluster::Process;
use crate::operators::Snapshot;

/// A snapshot, and the logs that must be on disk before it is.
type Job = (Snapshot, Vec<PathBuf>);

/// The thread ends when this is dropped and the last checkpoint is written. The run waits for that.
pub(super) struct Saver {
    jobs: Sender<Job>,
    waiting: Receiver<Job>,
}

impl Saver {
    pub(super) fn start(process: &Arc<Process>, store: Store, terms: Terms, keep: usize) -> Self {
        let (jobs, waiting) = bounded::<Job>(1);
        let queue = waiting.clone();
        process.spawn("saver", move || {
            queue.into_iter().try_for_each(|(snapshot, logs)| {
                for log in logs {
                    File::open(&log)
                        .and_then(|file| file.sync_all())
                        .map_err(|cause| Error::file("write", &log, cause))?;
                }
                store.save(Saved { terms: terms.clone(), checkpoint: snapshot.encode()? }, keep)
            })
        });
        Self { jobs, waiting }
    }

    /// A snapshot that still waits for the disk gives way to this one.
    pub(super) fn save(&self, snapshot: Snapshot, mut logs: Vec<PathBuf>) {
        logs.extend(self.waiting.try_recv().into_iter().flat_map(|(_, logs)| logs));
        logs.sort();
        logs.dedup();
        self.jobs.try_send((snapshot, logs)).expect("only we fill the queue, and we hold both ends");
    }
}
