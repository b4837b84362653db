//! Passes what happens on to the display and to the logs, where there are any.

use std::time::Duration;

use super::display::Display;
use super::logs::Logs;
use super::results::write_result;
use crate::Result;
use crate::data::FileRecord;
use crate::nn::{Piece, Weights};
use crate::plan::Plan;
use crate::run::directory::MODEL;
use crate::state::{Epoch, Evaluation, Step};

#[derive(Default)]
pub(in crate::run) struct Recorder {
    pub(in crate::run) logs: Option<Logs>,
    pub(in crate::run) display: Option<Display>,
    warnings: Vec<String>,
}

impl Recorder {
    pub(in crate::run) fn step(&mut self, step: &Step) -> Result<()> {
        self.show(|display| display.step(step));
        self.write(|logs| logs.step(step))
    }

    pub(in crate::run) fn warn_if_stalled(&mut self) {
        self.show(Display::warn_if_stalled);
    }

    pub(in crate::run) fn say(&self, text: &str) {
        if let Some(display) = &self.display {
            display.line(text);
        }
    }

    /// Shows a warning, unless it has been shown before.
    pub(in crate::run) fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.say(&format!("warning: {warning}"));
            self.warnings.push(warning);
        }
    }

    pub(in crate::run) fn into_warnings(self) -> Vec<String> {
        self.warnings
    }

    pub(in crate::run) fn show_epoch(&mut self, epoch: &Epoch) {
        self.show(|display| display.epoch(epoch));
        if let Some(warning) = epoch.warning() {
            self.warn(warning);
        }
    }

    pub(in crate::run) fn log_epoch(&mut self, epoch: &Epoch, evaluation: Option<&Evaluation>) -> Result<()> {
        self.write(|logs| logs.epoch(epoch, evaluation))
    }

    pub(in crate::run) fn show_evaluation(&mut self, title: &str, evaluation: &Evaluation, took: Duration) {
        self.show(|display| display.evaluated(title, evaluation, took));
        evaluation.warnings().into_iter().for_each(|warning| self.warn(warning));
    }

    pub(in crate::run) fn log_evaluation(&mut self, evaluation: &Evaluation) -> Result<()> {
        self.write(|logs| logs.evaluation(evaluation))
    }

    pub(in crate::run) fn log_files(
        &mut self,
        phase: u64,
        epoch: u64,
        updates: impl Iterator<Item = (FileRecord, i64)>,
    ) -> Result<()> {
        self.write(|logs| logs.files(phase, epoch, updates))
    }

    pub(in crate::run) fn plot(&mut self, name: &str, steps: u64, value: f64) -> Result<()> {
        self.write(|logs| logs.plot(name, steps, value))
    }

    pub(in crate::run) fn save_model(
        &mut self,
        weights: &Weights,
        averages: Option<Vec<Piece>>,
    ) -> Result<()> {
        self.write(|logs| logs.save_model(weights, averages))
    }

    /// Saves the result of the saved model on the data of `plan`.
    pub(in crate::run) fn save_result(&mut self, evaluation: &Evaluation, plan: &Plan) -> Result<()> {
        self.write(|logs| write_result(&logs.directory, evaluation, plan, &logs.directory.join(MODEL)?))
    }

    /// `had_finished` says that this start had nothing left to train.
    pub(in crate::run) fn finish(&mut self, steps: u64, had_finished: bool, stopped_by: Option<&str>) {
        if let Some(display) = self.display.take() {
            display.finish(steps, had_finished, stopped_by);
        }
    }

    fn show(&mut self, show: impl FnOnce(&mut Display)) {
        if let Some(display) = &mut self.display {
            show(display);
        }
    }

    fn write(&mut self, write: impl FnOnce(&mut Logs) -> Result<()>) -> Result<()> {
        self.logs.as_mut().map_or(Ok(()), write)
    }
}
