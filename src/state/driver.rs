//! What worker 0 has decided so far. Every checkpoint holds it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::epoch::SavedEpoch;
use super::step::Step;
use super::untrained::Untrained;
use crate::nn::{Entry, Piece, from_safetensors, to_safetensors};
use crate::{Error, Result};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DriverState {
    /// The lines of `evaluations.jsonl`.
    pub(crate) evaluations: u64,
    /// The lines of `files.jsonl`.
    pub(crate) file_lines: u64,
    /// For each phase, the steps of the checkpoint that is never pruned.
    pub(crate) best: BTreeMap<u64, u64>,

    // The rest starts afresh in each phase.
    /// The callback that has ended the phase.
    pub(crate) stopped_by: Option<String>,
    /// An evaluation is due, and has not been made.
    #[serde(rename = "evaluates")]
    pub(crate) evaluation_due: bool,
    /// An epoch whose line in the log and whose callbacks wait for that evaluation.
    #[serde(default)]
    pub(crate) epoch_due: Option<SavedEpoch>,
    /// A checkpoint is due, or a callback has asked for one.
    #[serde(default)]
    pub(crate) checkpoint_due: bool,
    /// This is `None` once a step has changed the weights.
    #[serde(default)]
    pub(crate) untrained: Option<Untrained>,
    /// The steps at the last evaluation that was due.
    pub(crate) evaluated: Option<u64>,
    /// A description of the data that the evaluations were made on.
    held_out: Option<String>,
    /// The steps of the weights that the phase is to end with, and the callback that has kept them.
    pub(crate) kept: Option<(u64, String)>,
    pub(crate) rate_factor: f64,
    /// The last step's rate, times any change of the factor since.
    pub(crate) learning_rate: f64,
    /// Each callback's own state, by its name.
    pub(crate) memory: BTreeMap<String, BTreeMap<String, Value>>,
    /// The tensors that callbacks remember, by callback and key. They have a file of their own.
    #[serde(skip)]
    pub(crate) tensors: BTreeMap<(String, String), Entry>,
}

impl DriverState {
    /// Makes the state of a new phase.
    pub(crate) fn for_phase(earlier: Option<&Self>, learning_rate: f64) -> Self {
        Self {
            evaluations: earlier.map_or(0, |earlier| earlier.evaluations),
            file_lines: earlier.map_or(0, |earlier| earlier.file_lines),
            best: earlier.map(|earlier| earlier.best.clone()).unwrap_or_default(),
            stopped_by: None,
            evaluation_due: false,
            epoch_due: None,
            checkpoint_due: false,
            untrained: Some(Untrained::default()),
            evaluated: None,
            held_out: None,
            kept: None,
            rate_factor: 1.0,
            learning_rate,
            memory: BTreeMap::new(),
            tensors: BTreeMap::new(),
        }
    }

    /// Returns the pieces of the file of the callbacks' tensors, if there are any.
    pub(crate) fn encode_tensors(&self) -> Result<Option<Vec<Piece>>> {
        // A name is a JSON pair, since both its parts may be any text.
        let named = self.tensors.iter().map(|(key, entry)| (json!(key).to_string(), entry.clone()));
        (!self.tensors.is_empty()).then(|| to_safetensors(named.collect(), None)).transpose()
    }

    pub(crate) fn load_tensors(&mut self, file: &[u8]) -> Result<()> {
        for (name, entry) in from_safetensors(file)? {
            self.tensors.insert(serde_json::from_str(&name).map_err(Error::data)?, entry);
        }
        Ok(())
    }

    pub(crate) fn add_step(&mut self, step: &Step) {
        self.untrained = self.untrained.take().and_then(|untrained| untrained.after_step(step));
    }

    /// Forgets the decisions of callbacks that are gone, and those of all callbacks if the evaluation data
    /// has changed. Returns warnings about that.
    pub(crate) fn forget_stale(&mut self, callbacks: &[&str], held_out: Option<String>) -> Vec<String> {
        let before = std::mem::replace(&mut self.held_out, held_out);
        let same_data = before.is_none() || before == self.held_out;
        let owners =
            self.memory.keys().chain(&self.stopped_by).chain(self.kept.iter().map(|(_, owner)| owner));
        let owners = owners.chain(self.tensors.keys().map(|(owner, _)| owner));
        let mut stale: Vec<_> =
            owners.filter(|name| !same_data || !callbacks.contains(&&name[..])).cloned().collect();
        stale.sort();
        stale.dedup();
        self.memory.retain(|name, _| !stale.contains(name));
        self.tensors.retain(|(name, _), _| !stale.contains(name));
        self.stopped_by.take_if(|name| stale.contains(name));
        self.kept.take_if(|(_, name)| stale.contains(name));
        let warning = |name: String| {
            if callbacks.contains(&&name[..]) {
                format!("the evaluation data has changed, so {name} starts afresh")
            } else {
                format!("the run had {name}, and goes on without it and its state")
            }
        };
        stale.into_iter().map(warning).collect()
    }
}
