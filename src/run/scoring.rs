//! One pass of the model over held-out rows, in file order, as a dataflow of its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::{Value, json};
use timely::dataflow::operators::Inspect;
use timely::worker::Worker;

use super::Trainer;
use super::predictions::PredictionFiles;
use crate::cluster::Process;
use crate::nn::Weights;
use crate::operators::{Epoch, Flow, Plan, Scores};
use crate::{Error, Result};

/// The model's results on an evaluation set.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The steps that had gone into the model. It is 0 with `--evaluate`.
    pub steps: u64,
    /// The [phase](crate::Trainer::then), counted from 0.
    pub phase: u64,
    /// The rows that were evaluated, each once.
    pub rows: u64,
    /// The [bad rows](crate::Source::skip_bad_rows) that were left out.
    pub bad_rows: u64,
    pub(super) bad_places: String,
    /// The rows after the [prefix](crate::Trainer::eval_batches), if only that was scored.
    pub unscored_rows: u64,
    pub(super) predictions: u64,
    /// The weighted sum of the heads.
    pub loss: f64,
    /// Each head's sum over all rows, divided by its count over all rows.
    pub heads: Vec<(String, f64)>,
    /// The model's [metrics](crate::metrics). One that was never updated is not a number.
    pub metrics: Vec<(String, f64)>,
}

impl Evaluation {
    /// The value of the metric `name`.
    pub fn metric(&self, name: &str) -> Option<f64> {
        self.metrics.iter().find(|(known, _)| known == name).map(|(_, value)| *value)
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = String> + use<> {
        let bad = (self.bad_rows > 0)
            .then(|| super::display::bad_rows("the held-out data", self.bad_rows, &self.bad_places));
        let prefix = (self.unscored_rows > 0).then(|| {
            format!(
                "--eval-batches takes only the first {} held-out rows, and leaves out {}",
                self.rows, self.unscored_rows
            )
        });
        bad.into_iter().chain(prefix)
    }

    pub(super) fn to_json(&self) -> Value {
        let fixed = [
            ("rows", json!(self.rows)),
            ("loss", json!(self.loss)),
            ("heads", self.heads.iter().cloned().collect()),
        ];
        let left_out = [("bad_rows", self.bad_rows), ("unscored_rows", self.unscored_rows)]
            .into_iter()
            .filter(|(_, rows)| *rows > 0);
        fixed
            .into_iter()
            .chain(left_out.map(|(name, rows)| (name, json!(rows))))
            .chain(self.metrics.iter().map(|(name, value)| (&name[..], json!(value))))
            .collect()
    }
}

#[derive(Default)]
struct Totals {
    pass: Epoch,
    heads: Vec<Head>,
    metrics: BTreeMap<usize, Vec<f64>>,
    predictions: Option<PredictionFiles>,
}

struct Head {
    name: String,
    weight: f64,
    sum: f64,
    count: f64,
}

impl Totals {
    fn add(&mut self, scores: Scores, weights: &Weights) -> Result<()> {
        let mut counted = Vec::new();
        for share in scores.heads {
            let at = self.heads.iter().position(|head| head.name == share.name).unwrap_or_else(|| {
                self.heads.push(Head {
                    name: share.name.clone(),
                    weight: share.weight,
                    sum: 0.0,
                    count: 0.0,
                });
                self.heads.len() - 1
            });
            self.heads[at].sum += share.value * share.batch_count;
            if !counted.contains(&at) {
                counted.push(at);
                self.heads[at].count += share.batch_count;
            }
        }
        for observation in scores.observations {
            for (index, state) in &observation.measurements {
                weights.meters()[*index].metric.merge(self.metrics.entry(*index).or_default(), state);
            }
            if let (Some(files), Some(samples)) = (&mut self.predictions, &observation.predictions) {
                files.add(samples)?;
            }
        }
        Ok(())
    }

    fn finish(self, weights: &Weights) -> Result<Evaluation> {
        let predictions = self.predictions.map_or(Ok(0), PredictionFiles::finish)?;
        let values = self.heads.iter().map(|head| head.weight * head.sum / head.count);
        let metrics = weights.meters().iter().enumerate().map(|(index, meter)| {
            (meter.name.clone(), self.metrics.get(&index).map_or(f64::NAN, |total| meter.metric.value(total)))
        });
        Ok(Evaluation {
            steps: 0,
            phase: 0,
            rows: self.pass.rows,
            bad_rows: self.pass.audit.bad,
            bad_places: self.pass.bad_places,
            unscored_rows: self.pass.audit.untrained,
            predictions,
            loss: values.reduce(|loss, value| loss + value).unwrap_or(f64::NAN),
            heads: self.heads.iter().map(|head| (head.name.clone(), head.sum / head.count)).collect(),
            metrics: metrics.collect(),
        })
    }
}

/// Every worker must call this at the same point. Only a process's first gets the metrics.
pub(super) fn score(
    worker: &mut Worker,
    trainer: &Trainer,
    phase: usize,
    plan: &Plan,
    predictions: Option<PredictionFiles>,
) -> Result<(Evaluation, Weights)> {
    let process = Process::of(worker).expect("the cluster started this worker");
    let (totals, dataflow) =
        (Rc::new(RefCell::new(Totals { predictions, ..Totals::default() })), worker.next_dataflow_index());
    let weights = worker.dataflow::<u64, _, _>(|scope| {
        let (sums, rows) = (totals.clone(), totals.clone());
        let outputs = Flow::build(scope, plan, |flow| {
            let results = (trainer.model)(
                trainer.phases[phase].pipeline.wire(flow, plan.settings.validation_split, None),
                flow,
            );
            let weights = results.weights.clone();
            results.score(flow, move |scores| sums.borrow_mut().add(scores, &weights))
        });
        outputs.epochs.inspect(move |pass| rows.borrow_mut().pass = pass.clone());
        outputs.weights
    });
    while worker.installed_dataflows().contains(&dataflow) {
        process.step(worker);
    }
    process.check()?;
    if totals.borrow().pass.rows == 0 {
        return Err(Error::data("no row was left to evaluate; check --validation-split and the filters"));
    }
    Ok((Evaluation { phase: phase as u64, ..totals.take().finish(&weights)? }, weights))
}
