//! The record of an epoch.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::usage::{Stopwatch, Usage};
use crate::cluster::Process;
use crate::operators::{Plan, Step};
use crate::{Error, Result};

/// An epoch whose audit has passed.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Epoch {
    /// Counted from 0 over the whole run.
    pub epoch: u64,
    /// Its [phase](crate::Trainer::then), counted from 0.
    pub phase: u64,
    /// The rows that were trained, over all workers.
    pub rows: u64,
    /// The steps in this epoch, skipped ones included.
    pub steps: u64,
    /// The mean of the steps' losses, weighted by their rows. Not a number if no step had a loss.
    pub loss: f64,
    /// The same mean for each head, over the steps in which it had terms.
    pub heads: Vec<(String, f64)>,
    /// From the end of the epoch before to this one's last step, waits for data included and
    /// evaluations not.
    pub seconds: f64,
    /// Where each worker's time went. After a resume within the epoch, it covers the part since then.
    pub workers: Vec<Usage>,
    /// What became of the other rows.
    pub audit: Audit,
    /// Where some of the bad rows are.
    pub(crate) bad_places: String,
}

/// An epoch's balance: `planned + added − dropped − untrained` rows were trained, each once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Audit {
    /// The rows in the data.
    pub planned: u64,
    /// Declared by stages and operators. A `flat_map` adds all that it gives.
    pub added: u64,
    /// Declared by stages and operators. A `flat_map` drops all that it takes, and a skipped step its batch.
    pub dropped: u64,
    /// Those of the dropped rows that were [bad](crate::Source::skip_bad_rows).
    pub bad: u64,
    /// Left when a step limit, a callback or a signal ended it. An epoch that has none is complete.
    pub untrained: u64,
}

/// Adds up an epoch's steps.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    rows: u64,
    steps: u64,
    loss: Mean,
    heads: Vec<(String, Mean)>,
    seconds: f64,
    had_gradient: bool,
    /// Not saved, since a resume may have other workers.
    #[serde(skip)]
    usage: Usage,
}

#[derive(Clone, Default, Serialize, Deserialize)]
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
    fn add(&mut self, step: &Step, seconds: f64) {
        self.steps += 1;
        self.seconds += seconds;
        self.had_gradient |= step.control.has_gradient;
        if step.skipped {
            return;
        }
        self.rows += step.rows;
        if !step.heads.is_empty() {
            self.loss.add(step.loss, step.rows);
        }
        for (name, value) in &step.heads {
            let at = self.heads.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
                self.heads.push((name.clone(), Mean::default()));
                self.heads.len() - 1
            });
            self.heads[at].1.add(*value, step.rows);
        }
    }
}

/// The totals of the epochs that have not closed.
pub(crate) struct Tracker {
    open: RefCell<BTreeMap<u64, Totals>>,
    stopwatch: RefCell<Stopwatch>,
    trains: bool,
    phase: u64,
    /// The length is in steps.
    endless: bool,
}

impl Tracker {
    pub(crate) fn new(plan: &Plan, so_far: Totals, process: &Arc<Process>) -> Self {
        let open = RefCell::new([(plan.cursor().epoch, so_far)].into());
        Self {
            open,
            stopwatch: RefCell::new(Stopwatch::new(process)),
            trains: plan.trains(),
            phase: plan.origin.phase,
            endless: plan.settings.steps.is_some(),
        }
    }

    pub(crate) fn exclude(&self, time: Duration) {
        self.stopwatch.borrow_mut().exclude(time);
    }

    /// Whether the worker could take a step now, and has no batch.
    pub(crate) fn starve(&self, is_starved: bool) {
        self.stopwatch.borrow_mut().starve(is_starved);
    }

    pub(crate) fn add(&self, step: &Step, compute: Duration, communication: Duration) {
        let mut open = self.open.borrow_mut();
        let totals = open.entry(step.epoch).or_default();
        let seconds = self.stopwatch.borrow_mut().lap(&mut totals.usage, compute, communication);
        totals.add(step, seconds);
    }

    pub(crate) fn so_far(&self, epoch: u64) -> Totals {
        self.open.borrow().get(&epoch).cloned().unwrap_or_default()
    }

    pub(super) fn finish(&self, epoch: u64) -> Result<Epoch> {
        let Totals { rows, steps, loss, heads, seconds, had_gradient, usage } =
            self.open.borrow_mut().remove(&epoch).unwrap_or_default();
        if self.trains && !heads.is_empty() && !had_gradient {
            return Err(Error::user(format!(
                "no loss in epoch {epoch} depended on a parameter, so nothing was learnt; look for a detach, \
                 a no_grad or a pattern that freezes everything"
            )));
        }
        if self.endless && steps == 0 {
            return Err(Error::data(format!(
                "every row of epoch {epoch} was dropped, so --steps is never reached; check the filters"
            )));
        }
        let heads = heads.into_iter().map(|(name, mean)| (name, mean.value())).collect();
        Ok(Epoch {
            epoch,
            phase: self.phase,
            rows,
            steps,
            loss: loss.value(),
            heads,
            seconds,
            workers: vec![self.stopwatch.borrow().share(usage)],
            ..Epoch::default()
        })
    }
}
