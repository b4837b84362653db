//! The record of a step.

use serde::{Deserialize, Serialize};

/// One update of the model. It is the same on every worker, but for `sample_ids`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// The step's number, counted from 0 over the whole run.
    pub step: u64,
    /// Its epoch, counted from 0 over the whole run.
    pub epoch: u64,
    /// Its [phase](crate::Trainer::then), counted from 0.
    pub phase: u64,
    /// The rows of this epoch's earlier steps.
    pub position: u64,
    /// The rows of the batch, over all workers.
    pub rows: u64,
    /// The targets in those rows if they are [packed](crate::Pipeline::pack), and otherwise 0.
    #[serde(default)]
    pub tokens: u64,
    /// The weighted sum of the heads, before the update.
    pub loss: f64,
    /// Each head that had any terms, with its value before weighting.
    pub heads: Vec<(String, f64)>,
    /// The main optimizer's rate.
    pub learning_rate: f64,
    /// The gradient's norm before clipping. It is measured if the recipe clips or skips, or the loss is scaled.
    pub gradient_norm: Option<f64>,
    /// The factor on the loss for the backward pass, in [`f16`](crate::Precision::F16).
    pub loss_scale: Option<f64>,
    /// What the recipe's [stages](crate::optim::StageContext::log) have logged in this step, by name.
    #[serde(default)]
    pub scalars: Vec<(String, f64)>,
    /// Whether the update was left out because the loss or the gradient was not finite.
    pub skipped: bool,
    /// The batch's ids in order. Only worker 0 has them, and only if the plan [logs samples](crate::operators::Plan::log_samples).
    pub sample_ids: Vec<u64>,
    /// The source rows of each of those samples, if any are not source rows themselves. Each has its first target and its count of targets.
    #[serde(skip)]
    pub(crate) source_rows: Vec<Vec<[u64; 3]>>,
    /// The part of the epoch that is done after this step.
    #[serde(skip)]
    pub(crate) epoch_fraction: f64,
}
