//! `--follow-files`: worker 0 lists the training files again before each epoch, and logs their changes.

use std::sync::Arc;
use std::time::Instant;

use differential_dataflow::consolidation::consolidate;

use super::worker_loop::{WorkerCommand, WorkerLoop};
use crate::data::Manifest;
use crate::run::output::Recorder;
use crate::wording::counted;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct FileFollower {
    /// The epoch for which the files were last listed.
    listed: Option<u64>,
}

impl FileFollower {
    /// Logs the files of a phase that starts afresh. Returns the number of lines.
    pub(super) fn begin_phase(&mut self, workers: &WorkerLoop, recorder: &mut Recorder) -> Result<u64> {
        // Only the first phase's files have just been listed.
        self.listed = (workers.phase() == 0).then_some(0);
        log_changes(None, workers, recorder)
    }

    /// Returns the new manifest, if an epoch is about to begin and its files have changed.
    pub(super) fn rescan(
        &mut self,
        workers: &WorkerLoop,
        recorder: &mut Recorder,
    ) -> Result<Option<Manifest>> {
        let cursor = workers.state().cursor;
        let before = &workers.training.plan.manifest;
        if !before.source.follows
            || cursor.batched > 0
            || self.listed.replace(cursor.epoch) == Some(cursor.epoch)
        {
            return Ok(None);
        }
        let started = Instant::now();
        let mut warnings = Vec::new();
        let now = before.rescan(&mut warnings)?;
        warnings.into_iter().for_each(|warning| recorder.warn(warning));
        workers.training.control.exclude_time(started.elapsed());
        if now.as_ref().is_some_and(|now| now.rows() == 0) {
            return Err(Error::data("no file with rows is left to train on; add some, and resume"));
        }
        Ok(now)
    }

    /// Makes all workers build a dataflow over `manifest`, once the old one has ended. Returns the number of lines logged.
    pub(super) fn switch_to(
        manifest: Manifest,
        workers: &mut WorkerLoop,
        recorder: &mut Recorder,
    ) -> Result<u64> {
        let before = workers.training.plan.manifest.clone();
        workers.command(WorkerCommand::ChangeFiles {
            records: manifest.records().collect(),
            next_id: manifest.next_id,
            opened: Some(Arc::new(manifest)),
        })?;
        workers.show_start(recorder);
        log_changes(Some(&before), workers, recorder)
    }
}

/// The manifest is a collection over epochs, and the log has its updates at each.
fn log_changes(before: Option<&Manifest>, workers: &WorkerLoop, recorder: &mut Recorder) -> Result<u64> {
    let plan = &workers.training.plan;
    let phase = workers.phase() as u64;
    let epoch = workers.state().cursor.epoch;
    let now = plan.manifest.records().map(|file| (file, 1_i64));
    let Some(before) = before else {
        let mut lines = 0;
        recorder.log_files(phase, epoch, now.inspect(|_| lines += 1))?;
        return Ok(lines);
    };
    let mut updates: Vec<_> = before.records().map(|file| (file, -1)).chain(now).collect();
    consolidate(&mut updates);
    let lines = updates.len();
    if lines > 0 {
        let added = updates.iter().filter(|(_, change)| *change > 0).count();
        let rows = counted(plan.rows(), "row");
        recorder.say(&format!(
            "the files have changed: {added} added and {} removed, which makes {rows}",
            lines - added
        ));
    }
    recorder.log_files(phase, epoch, updates.into_iter())?;
    Ok(lines as u64)
}
