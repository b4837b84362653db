//! The value that a callback watches, and whether it has improved.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Setup;
use crate::state::Evaluation;
use crate::{Error, Result};

/// A value to lower or to raise. A name is `loss`, a metric, or `loss/HEAD`, in the evaluations.
///
/// It also parses from `min:NAME`, `max:NAME` and `min:training_loss`.
#[doc(alias = "monitor", alias = "metric_for_best_model")]
#[derive(Clone, Debug, PartialEq)]
pub struct Goal {
    /// Without a name, the value is each epoch's training loss.
    name: Option<String>,
    highest: bool,
    margin: f64,
}

/// The key of a [`Record`].
pub(super) const RECORD: &str = "record";

/// What a callback remembers of its goal.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) best: Option<f64>,
    /// The number of values since the best.
    pub(super) waited: u64,
}

impl Goal {
    /// Watches a value for which lower is better.
    pub fn lowest(name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..Self::training_loss() }
    }

    /// Watches a value for which higher is better.
    pub fn highest(name: &str) -> Self {
        Self { highest: true, ..Self::lowest(name) }
    }

    /// Watches the mean loss of each epoch, for a run with no evaluation data.
    pub fn training_loss() -> Self {
        Self { name: None, highest: false, margin: 0.0 }
    }

    /// Counts a value as better only if it passes the best by more than this: Keras's `min_delta`.
    pub fn margin(self, margin: f64) -> Self {
        Self { margin: margin.abs(), ..self }
    }

    pub(super) fn check(&self, setup: &Setup) -> Result<()> {
        match &self.name {
            Some(_) if !setup.evaluates => {
                Err(Error::settings("there is nothing to evaluate on; give --eval or --validation-split"))
            }
            Some(name) if name != "loss" && !name.starts_with("loss/") && !setup.metrics.contains(name) => {
                Err(Error::settings(format!(
                    "the model has no metric {name:?}; choose loss, loss/HEAD or one of {:?}",
                    setup.metrics
                )))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn in_epoch(&self, loss: f64) -> Option<f64> {
        self.name.is_none().then_some(loss)
    }

    pub(super) fn in_evaluation(&self, evaluation: &Evaluation) -> Result<Option<f64>> {
        let Some(name) = &self.name else { return Ok(None) };
        let Some(head) = name.strip_prefix("loss/") else {
            return Ok(evaluation.metric(name).or(Some(evaluation.loss)));
        };
        let names: Vec<_> = evaluation.heads.iter().map(|(name, _)| name).collect();
        let missing =
            || Error::settings(format!("the evaluation has no head {head:?}; choose one of {names:?}"));
        evaluation
            .heads
            .iter()
            .find(|(known, _)| known == head)
            .map(|(_, value)| Some(*value))
            .ok_or_else(missing)
    }

    /// Enters `value` in the record, and says whether it is the best. One that is not finite never is.
    pub(super) fn improves(&self, record: &mut Record, value: f64) -> bool {
        let passes =
            |best: f64| if self.highest { value - self.margin > best } else { value + self.margin < best };
        let improves = value.is_finite() && record.best.is_none_or(passes);
        *record = if improves {
            Record { best: Some(value), waited: 0 }
        } else {
            Record { waited: record.waited + 1, ..*record }
        };
        improves
    }
}

impl fmt::Display for Goal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => write!(formatter, "{}:{name}", if self.highest { "max" } else { "min" }),
            None => formatter.write_str("min:training_loss"),
        }
    }
}

impl FromStr for Goal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once(':') {
            Some(("min", "training_loss")) => Ok(Self::training_loss()),
            Some(("min", name)) => Ok(Self::lowest(name)),
            Some(("max", name)) => Ok(Self::highest(name)),
            _ => Err(Error::settings("a goal is min:NAME or max:NAME, such as min:loss or max:accuracy")),
        }
    }
}

/// The methods of `Callback` that hand the values of `self.goal` to `self.judge`.
macro_rules! watches_its_goal {
    ($name:literal) => {
        fn name(&self) -> String {
            format!("{} on {}", $name, self.goal)
        }

        fn on_evaluation(&mut self, evaluation: &crate::state::Evaluation, run: &mut Run) -> Result<()> {
            self.goal.in_evaluation(evaluation)?.map_or(Ok(()), |value| self.judge(value, run))
        }

        fn on_epoch(&mut self, epoch: &crate::state::Epoch, run: &mut Run) -> Result<()> {
            self.goal.in_epoch(epoch.loss).map_or(Ok(()), |value| self.judge(value, run))
        }
    };
}
pub(super) use watches_its_goal;
