//! The record of an evaluation.

use serde_json::{Value, json};

use super::epoch::bad_rows_warning;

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
}

impl Evaluation {
    /// The value of the metric `name`.
    pub fn metric(&self, name: &str) -> Option<f64> {
        self.metrics.iter().find(|(known, _)| known == name).map(|(_, value)| *value)
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> + use<> {
        let bad = (self.bad_rows > 0)
            .then(|| bad_rows_warning("the held-out data", self.bad_rows, &self.bad_places));
        let prefix = (self.unscored_rows > 0).then(|| {
            format!(
                "--eval-batches takes only the first {} held-out rows, and leaves out {}",
                self.rows, self.unscored_rows
            )
        });
        bad.into_iter().chain(prefix)
    }

    pub(crate) fn to_json(&self) -> Value {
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
