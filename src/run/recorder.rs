//! What the first worker of a process keeps of the run, and what it passes on to the display, the
//! logs and the saver.

use std::collections::{BTreeMap, VecDeque};

use super::Evaluation;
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
    pub(super) evaluations: Vec<Evaluation>,
    /// By epoch, the steps after which it has an evaluation for its line.
    pub(super) evaluated_at: BTreeMap<u64, u64>,
    /// Epochs whose lines wait for an evaluation.
    unlogged: VecDeque<Epoch>,
    /// Over the whole run.
    pub(super) steps: u64,
    pub(super) logged_epochs: u64,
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
        if step.control.evaluates && step.control.cursor.ends_epoch {
            self.evaluated_at.insert(step.epoch, self.steps);
        }
        self.display.iter_mut().for_each(|display| display.step(step));
        self.directory.as_mut().map_or(Ok(()), |directory| directory.step(step))?;
        self.save();
        Ok(())
    }

    pub(super) fn epoch(&mut self, epoch: &Epoch) -> Result<()> {
        self.epochs.push(epoch.clone());

        if !self.directory.as_ref().is_some_and(|directory| directory.has_epoch(epoch.epoch)) {
            self.display.iter_mut().for_each(|display| display.epoch(epoch));
        }
        self.unlogged.push_back(epoch.clone());
        self.log_epochs()
    }

    /// `scheduled` is false for one that is made only because the run has ended.
    pub(super) fn evaluation(&mut self, evaluation: Evaluation, scheduled: bool) -> Result<()> {
        let evaluation = Evaluation { steps: self.steps, ..evaluation };
        self.display.iter_mut().for_each(|display| display.evaluated(&evaluation));
        self.directory
            .as_mut()
            .filter(|_| scheduled)
            .map_or(Ok(()), |directory| directory.evaluation(&evaluation))?;
        self.evaluations.push(evaluation);
        self.log_epochs()
    }

    fn log_epochs(&mut self) -> Result<()> {
        while let Some(epoch) = self.unlogged.front() {
            let made = |steps: &u64| self.evaluations.iter().rfind(|evaluation| evaluation.steps == *steps);
            let evaluation = self.evaluated_at.get(&epoch.epoch).map(made);
            if evaluation == Some(None) {
                break;
            }
            self.directory
                .as_mut()
                .map_or(Ok(()), |directory| directory.epoch(epoch, evaluation.flatten()))?;
            self.evaluated_at.remove(&epoch.epoch);
            self.logged_epochs = epoch.epoch + 1;
            self.unlogged.pop_front();
        }
        self.save();
        Ok(())
    }

    pub(super) fn snapshot(&mut self, snapshot: Snapshot) {
        self.snapshot = Some(snapshot);
        self.save();
    }

    fn save(&mut self) {
        let logged = |snapshot: &mut Snapshot| {
            snapshot.state.steps <= self.steps && snapshot.state.cursor.epoch <= self.logged_epochs
        };
        if let (Some(snapshot), Some(saver), Some(directory)) =
            (self.snapshot.take_if(logged), &self.saver, &mut self.directory)
        {
            saver.save(snapshot, directory.unsynced());
        }
    }
}
