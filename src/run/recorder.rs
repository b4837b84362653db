//! What the first worker of a process keeps of the run, and what it passes on to the display, the
//! logs and the saver.

use super::directory::Directory;
use super::display::Display;
use super::saver::Saver;
use crate::Result;
use crate::operators::{Epoch, Snapshot, Step};

#[derive(Default)]
pub(super) struct Recorder {
    pub(super) directory: Option<Directory>,
    pub(super) display: Option<Display>,
    pub(super) saver: Option<Saver>,
    pub(super) epochs: Vec<Epoch>,
    /// Over the whole run.
    pub(super) steps: u64,
    pub(super) audited_epochs: u64,
    pub(super) stepped: bool,
    pub(super) interrupted: bool,
    /// Whether the last step got a checkpoint.
    pub(super) saved: bool,
    /// Waits until the logs hold all that came before it.
    snapshot: Option<Snapshot>,
}

impl Recorder {
    pub(super) fn step(&mut self, step: &Step) -> Result<()> {
        (self.steps, self.stepped) = (step.step + 1, true);
        (self.interrupted, self.saved) = (step.control.interrupted, step.control.checkpoints());
        self.display.iter_mut().for_each(|display| display.step(step));
        self.directory.as_mut().map_or(Ok(()), |directory| directory.step(step))?;
        self.save();
        Ok(())
    }

    pub(super) fn epoch(&mut self, epoch: &Epoch) -> Result<()> {
        self.epochs.push(epoch.clone());
        self.audited_epochs = epoch.epoch + 1;
        if !self.directory.as_ref().is_some_and(|directory| directory.has_epoch(epoch.epoch)) {
            self.display.iter_mut().for_each(|display| display.epoch(epoch));
        }
        self.directory.as_mut().map_or(Ok(()), |directory| directory.epoch(epoch))?;
        self.save();
        Ok(())
    }

    pub(super) fn snapshot(&mut self, snapshot: Snapshot) {
        self.snapshot = Some(snapshot);
        self.save();
    }

    fn save(&mut self) {
        let logged = |snapshot: &mut Snapshot| {
            snapshot.state.steps <= self.steps && snapshot.state.cursor.epoch <= self.audited_epochs
        };
        if let (Some(snapshot), Some(saver), Some(directory)) =
            (self.snapshot.take_if(logged), &self.saver, &mut self.directory)
        {
            saver.save(snapshot, directory.unsynced());
        }
    }
}
