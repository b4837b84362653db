//! The record of an evaluation.

use serde_json::{Value, json};

use super::epoch::bad_rows_warning;
use crate::optim::EMA;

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
    /// The targets in those rows if they are [packed](crate::Pipeline::pack), and otherwise 0.
    pub tokens: u64,
    /// The [bad rows](crate::Source::skip_bad_rows) that were left out.
    pub bad_rows: u64,
    /// Where some of the bad rows are.
    pub(crate) bad_places: String,
    /// The rows after the [prefix](crate::Trainer::eval_batches), if only that was scored.
    pub unscored_rows: u64,
    /// The rows of predictions that were written.
    pub(crate) predictions: u64,
    /// The weighted sum of the heads.
    pub loss: f64,
    /// Each head's sum over all rows, divided by its count over all rows.
    pub heads: Vec<(String, f64)>,
    /// The model's [metrics](crate::metrics). One that was never updated is not a number.
    pub metrics: Vec<(String, f64)>,
    /// The results on each [named set](crate::Trainer::eval_set).
    pub sets: Vec<(String, Evaluation)>,
    /// The results of the [averaged weights](crate::optim::Recipe::ema) on the same data.
    pub ema: Option<Box<Evaluation>>,
}

impl Evaluation {
    /// The value of the metric `name`. Those of a named set or of the averaged weights have a prefix, as in
    /// `code/perplexity`, `ema/loss` or `ema/code/loss`.
    pub fn metric(&self, name: &str) -> Option<f64> {
        self.all_metrics().into_iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }

    /// Returns the metrics, and then the loss and the metrics of each of the [others](Self::others).
    pub(crate) fn all_metrics(&self) -> Vec<(String, f64)> {
        let others = self.others().into_iter().flat_map(|(prefix, other)| {
            let values = [("loss".to_owned(), other.loss)].into_iter().chain(other.metrics.iter().cloned());
            values.map(move |(name, value)| (format!("{prefix}/{name}"), value))
        });
        self.metrics.iter().cloned().chain(others).collect()
    }

    /// Returns the results on the named sets and of the averaged weights, each with its prefix.
    pub(crate) fn others(&self) -> Vec<(String, &Self)> {
        let mut all: Vec<_> = self.sets.iter().map(|(name, set)| (name.clone(), set)).collect();
        if let Some(ema) = &self.ema {
            all.push((EMA.to_owned(), ema));
            all.extend(ema.others().into_iter().map(|(name, set)| (format!("{EMA}/{name}"), set)));
        }
        all
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        let bad = (self.bad_rows > 0)
            .then(|| bad_rows_warning("the held-out data", self.bad_rows, &self.bad_places));
        let prefix = (self.unscored_rows > 0).then(|| {
            format!(
                "--eval-batches takes only the first {} held-out rows, and leaves out {}",
                self.rows, self.unscored_rows
            )
        });
        // A loss that is not finite explains such a metric by itself.
        let undefined = self.metrics.iter().filter(|(_, value)| value.is_nan() && self.loss.is_finite()).map(|(name, _)| {
            format!("the metric {name:?} has no value, as when the held-out rows have only one class or no target; it can never improve on these rows")
        });
        bad.into_iter()
            .chain(prefix)
            .chain(undefined)
            .chain(self.sets.iter().flat_map(|(_, set)| set.warnings()))
            .collect()
    }

    pub(crate) fn to_json(&self) -> Value {
        let fixed = [
            ("rows", json!(self.rows)),
            ("loss", json!(self.loss)),
            ("heads", self.heads.iter().cloned().collect()),
        ];
        let counts =
            [("tokens", self.tokens), ("bad_rows", self.bad_rows), ("unscored_rows", self.unscored_rows)]
                .into_iter()
                .filter(|(_, count)| *count > 0);
        fixed
            .into_iter()
            .chain(counts.map(|(name, count)| (name, json!(count))))
            .chain(
                (!self.sets.is_empty())
                    .then(|| ("sets", self.sets.iter().map(|(name, set)| (name, set.to_json())).collect())),
            )
            .chain(self.ema.iter().map(|ema| (EMA, ema.to_json())))
            .chain(self.metrics.iter().map(|(name, value)| (&name[..], json!(value))))
            .collect()
    }
}
