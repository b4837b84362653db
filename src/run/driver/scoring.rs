//! One pass of the model over held-out rows, in file order, as a dataflow of its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use timely::dataflow::operators::Inspect;
use timely::worker::Worker;

use crate::cluster::WorkerContext;
use crate::nn::Weights;
use crate::operators::{Scores, build_dataflow};
use crate::plan::{DataflowSpec, Plan};
use crate::run::api::Trainer;
use crate::run::output::PredictionFiles;
use crate::state::{Epoch, Evaluation};
use crate::{Error, Result};

#[derive(Default)]
struct ScoreTotals {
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

impl ScoreTotals {
    fn add(&mut self, scores: Scores, weights: &Weights) -> Result<()> {
        let mut counted = Vec::new();
        for loss in scores.heads {
            let at = self.heads.iter().position(|head| head.name == loss.name).unwrap_or_else(|| {
                self.heads.push(Head { name: loss.name.clone(), weight: loss.weight, sum: 0.0, count: 0.0 });
                self.heads.len() - 1
            });
            self.heads[at].sum += loss.value * loss.batch_count;
            if !counted.contains(&at) {
                counted.push(at);
                self.heads[at].count += loss.batch_count;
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
            rows: self.pass.rows,
            tokens: self.pass.tokens,
            bad_rows: self.pass.audit.bad,
            bad_places: self.pass.bad_places,
            unscored_rows: self.pass.audit.untrained,
            predictions,
            loss: values.reduce(|loss, value| loss + value).unwrap_or(f64::NAN),
            heads: self.heads.iter().map(|head| (head.name.clone(), head.sum / head.count)).collect(),
            metrics: metrics.collect(),
            ..Evaluation::default()
        })
    }
}

/// Runs the pass. All workers must call it, and only the first of each process gets the metrics.
pub(super) fn score(
    worker: &mut Worker,
    trainer: &Trainer,
    phase: usize,
    spec: DataflowSpec,
    predictions: Option<PredictionFiles>,
) -> Result<(Evaluation, Weights)> {
    let totals = Rc::new(RefCell::new(ScoreTotals { predictions, ..ScoreTotals::default() }));
    let dataflow = worker.next_dataflow_index();
    let weights = worker.dataflow::<u64, _, _>(|scope| {
        let sums = totals.clone();
        let built = build_dataflow(
            scope,
            spec,
            Box::new(|flow| {
                let model = trainer.wire(phase, flow);
                let weights = model.context.weights.clone();
                model.score(flow, move |scores| sums.borrow_mut().add(scores, &weights))
            }),
        );
        let rows = totals.clone();
        built.epochs.inspect(move |pass| rows.borrow_mut().pass = pass.clone());
        built.weights.expect("a trainer has a model")
    });
    WorkerContext::of(worker).run_to_end(worker, dataflow)?;
    if totals.borrow().pass.rows == 0 {
        return Err(Error::data(
            "no row was left to evaluate; check --validation-split and the filters, or give --validation-split 0",
        ));
    }
    Ok((Evaluation { phase: phase as u64, ..totals.take().finish(&weights)? }, weights))
}

/// Adds the results on the named sets to `main`, which is the result on `plan`. `spec` describes the pass over a set.
pub(super) fn score_sets(
    worker: &mut Worker,
    trainer: &Trainer,
    (mut main, plan): (Evaluation, &Plan),
    sets: &[(String, Plan)],
    spec: impl Fn(&Plan) -> DataflowSpec,
) -> Result<Evaluation> {
    for (name, set) in sets {
        let result = if Arc::ptr_eq(&set.manifest, &plan.manifest) {
            Evaluation { sets: Vec::new(), ..main.clone() }
        } else {
            let scored = score(worker, trainer, main.phase as usize, spec(set), None);
            scored.map_err(|error| error.within(format!("the set {name:?}")))?.0
        };
        main.sets.push((name.clone(), Evaluation { steps: main.steps, ..result }));
    }
    Ok(main)
}
