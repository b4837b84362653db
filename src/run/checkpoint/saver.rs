//! Writes checkpoints on one thread and uploads them on another, so that training waits for neither.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use crossbeam_channel::{Receiver, Sender, bounded};

use super::format::{CALLBACKS, Checksums, FORMAT, INDEX, Index, KEPT, KEPT_AVERAGES, OPTIMIZER, WEIGHTS};
use super::listing;
use super::mirror::{Mirror, Newest};
use super::resume_config::ResumeConfig;
use super::store::{Content, Store};
use crate::cluster::Supervisor;
use crate::cluster::launched::Notice;
use crate::data::Manifest;
use crate::nn::{KeptWeights, Piece};
use crate::run::directory::{AVERAGES, LogChecksums};
use crate::state::{DataflowState, DriverState, Snapshot};
use crate::{Error, Result};

pub(in crate::run) struct SaveJob {
    /// Without one, the job revises the checkpoint that was written last.
    pub(in crate::run) snapshot: Option<Snapshot>,
    pub(in crate::run) is_best: bool,
    /// The best checkpoint also has the moving average as a model, since that may be what made it the best.
    pub(in crate::run) averages: Option<Vec<Piece>>,
    pub(in crate::run) config: ResumeConfig,
    pub(in crate::run) manifest: Arc<Manifest>,
    pub(in crate::run) driver: DriverState,
    pub(in crate::run) kept_weights: Option<KeptWeights>,
    pub(in crate::run) logs: LogChecksums,
    /// These files must be on the disk before the checkpoint is.
    pub(in crate::run) unsynced: Vec<PathBuf>,
}

/// The threads end when this is dropped and the last checkpoint is written and uploaded. The run waits for that.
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

/// The state of the thread that writes.
struct Writer {
    store: Store,
    keep: usize,
    /// Its lock keeps the uploader from opening a checkpoint that is being replaced or pruned.
    newest: Arc<Mutex<Newest>>,
    last: Option<(DataflowState, Checksums)>,
    /// The manifest whose listing was saved last, and the listing's hash.
    listed: (Weak<Manifest>, String),
}

impl Saver {
    /// `logs` and `driver` are those of the moment at which this start begins.
    pub(in crate::run) fn start(
        supervisor: &Arc<Supervisor>,
        (store, mirror): (Store, Option<Mirror>),
        (logs, driver): (LogChecksums, Option<&DriverState>),
        is_launched: bool,
        keep: usize,
    ) -> Self {
        let best = driver.map(|driver| driver.best.clone()).unwrap_or_default();
        let newest = Arc::new(Mutex::new(Newest { logs, best }));
        let announce = move |steps: Option<u64>| {
            if let Some(steps) = steps.filter(|_| is_launched) {
                Notice::Saved(steps).send();
            }
        };
        let uploads = mirror.map(|mut mirror| {
            let (uploads, wanted) = bounded(1);
            let newest = newest.clone();
            supervisor.spawn("uploader", move || {
                crate::device::lower_thread_priority();
                // An earlier start may have saved what the store lacks.
                let mut rounds = std::iter::once(()).chain(wanted);
                rounds.try_for_each(|()| mirror.upload(&newest, keep).map(announce))
            });
            uploads
        });

        let (jobs, waiting) = bounded::<(SaveJob, Sender<PathBuf>)>(1);
        let queue = waiting.clone();
        let mut writer = Writer { store, keep, newest, last: None, listed: Default::default() };
        supervisor.spawn("saver", move || {
            crate::device::lower_thread_priority();
            for (job, written) in queue {
                let (steps, folder) = writer.write(job)?;
                match &uploads {
                    // A full queue means that an upload is still to begin, which will take this checkpoint.
                    Some(uploads) => drop(uploads.try_send(())),
                    None => announce(Some(steps)),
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
        if self.last_is_best || job.snapshot.is_none() {
            self.wait()?;
        }
        job.unsynced.extend(self.waiting.try_recv().into_iter().flat_map(|(earlier, _)| earlier.unsynced));
        job.unsynced.sort();
        job.unsynced.dedup();
        let (written, writing) = bounded(1);
        self.writing = Some(writing);
        self.last_is_best = job.is_best;
        self.jobs.try_send((job, written)).expect("only we fill the queue, and we hold both ends");
        Ok(())
    }

    /// Waits until the last job is on the disk, and returns its folder.
    pub(in crate::run) fn wait(&mut self) -> Result<Option<PathBuf>> {
        if let Some(writing) = self.writing.take() {
            self.newest = Some(self.supervisor.wait_for(&writing)?);
        }
        Ok(self.newest.clone())
    }
}

impl Writer {
    /// Adds a checkpoint, and only then prunes. Returns its steps and its folder.
    fn write(&mut self, job: SaveJob) -> Result<(u64, PathBuf)> {
        let SaveJob { snapshot, averages, config, manifest, driver, kept_weights, logs, unsynced, .. } = job;
        for path in unsynced {
            let synced = File::open(&path).and_then(|file| file.sync_all());
            self.store.run.check()?;
            synced.map_err(|cause| Error::file("write", &path, cause))?;
        }
        if !self.listed.0.ptr_eq(&Arc::downgrade(&manifest)) {
            self.listed = (Arc::downgrade(&manifest), listing::save(&self.store.run, &manifest)?);
        }

        let (state, tensors) = match snapshot {
            Some(Snapshot { state, weights, optimizer }) => {
                (state, [weights, optimizer].map(Content::Pieces))
            }
            None => {
                let (state, checksums) = self.last.take().expect("only a written checkpoint is revised");
                (state, [WEIGHTS, OPTIMIZER].map(|name| Content::Unchanged(checksums[name].clone())))
            }
        };
        let steps = state.train.steps;
        let index = Index { format: FORMAT, config, state, driver, logs };
        let encoded = serde_json::to_vec(&index).map_err(io::Error::from)?;
        let mut files = vec![(INDEX, Content::Pieces(vec![encoded.into()]))];
        files.extend([WEIGHTS, OPTIMIZER].into_iter().zip(tensors));
        let kept = kept_weights.as_ref().map(KeptWeights::pieces).transpose()?;
        files.extend(kept.map(|pieces| (KEPT, Content::Pieces(pieces))));
        let kept_averages = kept_weights.and_then(|kept| kept.averages);
        files.extend(kept_averages.map(|bytes| (KEPT_AVERAGES, Content::Pieces(vec![Piece::Bytes(bytes)]))));
        files.extend(averages.map(|pieces| (AVERAGES, Content::Pieces(pieces))));
        files.extend(index.driver.encode_tensors()?.map(|pieces| (CALLBACKS, Content::Pieces(pieces))));

        let mut newest = self.newest.lock().unwrap();
        let (folder, checksums) = self.store.save(steps, files, &self.listed.1)?;
        self.store.prune(self.keep, &index.driver.best)?;
        *newest = Newest { logs: index.logs, best: index.driver.best };
        self.last = Some((index.state, checksums));
        Ok((steps, folder))
    }
}
