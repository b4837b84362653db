//! The record of an epoch.

use std::time::Instant;

use serde::Serialize;

use crate::operators::Step;

/// An epoch whose audit has passed.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Epoch {
    /// Counted from 0.
    pub epoch: u64,
    /// The rows that were trained, over all workers.
    pub rows: u64,
    /// The steps in this epoch.
    pub steps: u64,
    /// The mean of the steps' losses, weighted by their rows. Not a number if no step had a loss.
    pub loss: f64,
    /// The same mean for each head, over the steps in which it had terms.
    pub heads: Vec<(String, f64)>,
    /// From the end of the epoch before to this one's last step, waits for data included.
    pub seconds: f64,
    /// What became of the other rows.
    pub audit: Audit,
}

/// An epoch's balance: `planned + added − dropped − untrained` rows were trained, each once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Audit {
    /// The rows in the data.
    pub planned: u64,
    /// Declared by stages and operators. A `flat_map` adds all that it gives.
    pub added: u64,
    /// Declared by stages and operators. A `flat_map` drops all that it takes.
    pub dropped: u64,
    /// Left when a step limit ended the run. An epoch that has none is complete.
    pub untrained: u64,
}

/// Adds up an epoch's steps.
#[derive(Default)]
pub(super) struct Totals {
    rows: u64,
    steps: u64,
    loss: Mean,
    heads: Vec<(String, Mean)>,
    last_step: Option<Instant>,
}

#[derive(Default)]
struct Mean {
    sum: f64,
    rows: f64,
}

impl Mean {
    fn add(&mut self, value: f64, rows: u64) {
        self.sum += value * rows as f64;
        self.rows += rows as f64;
    }

    fn value(&self) -> f64 {
        self.sum / self.rows
    }
}

impl Totals {
    pub(super) fn add(&mut self, step: Step) {
        self.rows += step.rows;
        self.steps += 1;
        self.last_step = Some(Instant::now());
        if !step.heads.is_empty() {
            self.loss.add(step.loss, step.rows);
        }
        for (name, value) in step.heads {
            let at = self.heads.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
                self.heads.push((name, Mean::default()));
                self.heads.len() - 1
            });
            self.heads[at].1.add(value, step.rows);
        }
    }

    /// `clock` holds the end of the epoch before, and is moved to the end of this one.
    pub(super) fn finish(self, epoch: u64, clock: &mut Instant) -> Epoch {
        let started = std::mem::replace(clock, self.last_step.unwrap_or_else(Instant::now));
        Epoch {
            epoch,
            rows: self.rows,
            steps: self.steps,
            loss: self.loss.value(),
            heads: self.heads.into_iter().map(|(name, mean)| (name, mean.value())).collect(),
            seconds: clock.saturating_duration_since(started).as_secs_f64(),
            audit: Audit::default(),
        }
    }
}
