//! The result of a run.

use crate::nn::Weights;
use crate::state::{Epoch, Evaluation};

/// The result of a run. It is the same on every process, but for the times.
#[derive(Debug)]
#[non_exhaustive]
pub struct Report {
    /// Every epoch since the start or the resume, including one that a step limit cut short.
    pub epochs: Vec<Epoch>,
    /// Every evaluation since the start or the resume. The last is that of the trained model, on the
    /// [test data](crate::Trainer::test_on) if there is any.
    pub evaluations: Vec<Evaluation>,
    /// The steps of the whole run.
    pub steps: u64,
    /// The trained model.
    pub weights: Weights,
    /// The warnings that the run printed, on process 0.
    pub warnings: Vec<String>,
}
