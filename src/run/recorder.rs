//! Passes what happens on to the display and to the run directory, where there are any.

use std::path::PathBuf;
use std::time::Duration;

use super::Evaluation;
use super::directory::Directory;
use super::display::Display;
use crate::Result;
use crate::data::FileRecord;
use crate::nn::Weights;
use crate::operators::{Epoch, Plan, Step};

#[derive(Default)]
pub(super) struct Recorder {
    pub(super) directory: Option<Directory>,
    pub(super) display: Option<Display>,
    pub(super) last_step: Option<Step>,
}

impl Recorder {
    pub(super) fn begin(&mut self, plan: &Plan, phases: usize) {
        self.display.iter_mut().for_each(|display| display.begin(plan, phases));
    }

    pub(super) fn step(&mut self, step: &Step) -> Result<()> {
        self.display.iter_mut().for_each(|display| display.step(step));
        self.last_step = Some(step.clone());
        self.write(|directory| directory.step(step))
    }

    pub(super) fn tick(&mut self) {
        self.display.iter_mut().for_each(Display::tick);
    }

    pub(super) fn say(&self, text: &str) {
        self.display.iter().for_each(|display| display.line(text));
    }

    pub(super) fn show_epoch(&mut self, epoch: &Epoch) {
        self.display.iter_mut().for_each(|display| display.epoch(epoch));
    }

    pub(super) fn log_epoch(&mut self, epoch: &Epoch, evaluation: Option<&Evaluation>) -> Result<()> {
        self.write(|directory| directory.epoch(epoch, evaluation))
    }

    pub(super) fn show_evaluation(&mut self, title: &str, evaluation: &Evaluation, took: Duration) {
        self.display.iter_mut().for_each(|display| display.evaluated(title, evaluation, took));
    }

    pub(super) fn log_evaluation(&mut self, evaluation: &Evaluation) -> Result<()> {
        self.write(|directory| directory.evaluation(evaluation))
    }

    pub(super) fn log_files(&mut self, phase: u64, epoch: u64, updates: &[(FileRecord, i64)]) -> Result<()> {
        self.write(|directory| directory.files(phase, epoch, updates))
    }

    pub(super) fn plot(&mut self, name: &str, steps: u64, value: f64) -> Result<()> {
        self.write(|directory| directory.plot(name, steps, value))
    }

    /// The files that must be on the disk before a checkpoint of this moment is.
    pub(super) fn unsynced(&mut self) -> Result<Vec<PathBuf>> {
        self.directory.as_mut().map_or(Ok(Vec::new()), Directory::unsynced)
    }

    /// `already` says that this start had nothing left to train.
    pub(super) fn finish(
        &mut self,
        weights: &Weights,
        evaluation: Option<&Evaluation>,
        steps: u64,
        already: bool,
        stopped_by: Option<&str>,
    ) -> Result<()> {
        self.write(|directory| directory.finish(weights, evaluation))?;
        self.display.take().into_iter().for_each(|display| display.finish(steps, already, stopped_by));
        Ok(())
    }

    fn write(&mut self, write: impl FnOnce(&mut Directory) -> Result<()>) -> Result<()> {
        self.directory.as_mut().map_or(Ok(()), write)
    }
}
