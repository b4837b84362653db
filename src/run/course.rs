//! What the first worker has decided so far. Every checkpoint holds it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Course {
    /// The lines of `evaluations.jsonl`.
    pub(super) evaluations: u64,
    /// The lines of `files.jsonl`.
    pub(super) file_lines: u64,
    /// By phase, the steps of the checkpoint that is never pruned.
    pub(super) best: BTreeMap<u64, u64>,

    // The rest starts afresh in each phase.
    /// The callback that has ended the phase.
    pub(super) stopped_by: Option<String>,
    /// An evaluation is due, and has not been made.
    pub(super) evaluates: bool,
    /// The steps at the last evaluation that was due.
    pub(super) evaluated: Option<u64>,
    /// What the evaluations were made on.
    held_out: Option<String>,
    /// The steps of the weights that the phase is to end with, and the callback that has kept them.
    pub(super) kept: Option<(u64, String)>,
    pub(super) rate_factor: f64,
    /// The last step's, times any change of the factor since.
    pub(super) learning_rate: f64,
    /// Each callback's own state, by its name.
    pub(super) memory: BTreeMap<String, BTreeMap<String, Value>>,
}

impl Course {
    /// For a new phase.
    pub(super) fn after(earlier: Option<&Self>, learning_rate: f64) -> Self {
        Self {
            evaluations: earlier.map_or(0, |earlier| earlier.evaluations),
            file_lines: earlier.map_or(0, |earlier| earlier.file_lines),
            best: earlier.map(|earlier| earlier.best.clone()).unwrap_or_default(),
            stopped_by: None,
            evaluates: false,
            evaluated: None,
            held_out: None,
            kept: None,
            rate_factor: 1.0,
            learning_rate,
            memory: BTreeMap::new(),
        }
    }

    /// Forgets what callbacks that are gone have decided, and what all have if the evaluation data
    /// is other. Returns warnings about that.
    pub(super) fn adapt(&mut self, callbacks: &[&str], held_out: Option<String>) -> Vec<String> {
        let before = std::mem::replace(&mut self.held_out, held_out);
        let same_data = before.is_none() || before == self.held_out;
        let owners =
            self.memory.keys().chain(&self.stopped_by).chain(self.kept.iter().map(|(_, owner)| owner));
        let mut lapsed: Vec<_> =
            owners.filter(|name| !same_data || !callbacks.contains(&&name[..])).cloned().collect();
        lapsed.sort();
        lapsed.dedup();
        self.memory.retain(|name, _| !lapsed.contains(name));
        self.stopped_by.take_if(|name| lapsed.contains(name));
        self.kept.take_if(|(_, name)| lapsed.contains(name));
        let warning = |name: String| {
            if callbacks.contains(&&name[..]) {
                format!("the evaluation data has changed, so {name} starts afresh")
            } else {
                format!("the run had {name}, and goes on without it and its state")
            }
        };
        lapsed.into_iter().map(warning).collect()
    }
}
