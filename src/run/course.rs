//! What the first worker has decided so far. Every checkpoint holds it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Course {
    /// The lines of `evaluations.jsonl`.
    pub(super) evaluations: u64,
    /// The steps of the checkpoint that is never pruned.
    pub(super) best: Option<u64>,

    // The rest starts afresh in each phase.
    /// A callback has ended the phase.
    pub(super) stopped: bool,
    /// An evaluation is due, and has not been made.
    pub(super) evaluates: bool,
    /// The steps at the last evaluation that was due.
    pub(super) evaluated: Option<u64>,
    /// The steps of the weights that the phase is to end with.
    pub(super) kept: Option<u64>,
    pub(super) rate_factor: f64,
    /// The last step's, times any change of the factor since.
    pub(super) learning_rate: f64,
    /// The callbacks' own state.
    pub(super) memory: BTreeMap<String, Value>,
}

impl Course {
    /// For a new phase.
    pub(super) fn after(earlier: Option<&Self>, learning_rate: f64) -> Self {
        Self {
            evaluations: earlier.map_or(0, |earlier| earlier.evaluations),
            best: earlier.and_then(|earlier| earlier.best),
            stopped: false,
            evaluates: false,
            evaluated: None,
            kept: None,
            rate_factor: 1.0,
            learning_rate,
            memory: BTreeMap::new(),
        }
    }
}
