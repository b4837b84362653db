//! The contents of a checkpoint, in a form that does not depend on the worker count.
//!
//! A resumed run reads the cursor's window again and passes it through the stages again, and
//! `batch` throws away the rows that were trained. The audit carries on from the saved sums, so it
//! checks the resume too.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tch::Kind;

use super::epoch::EpochTotals;
use super::ledger::LedgerEntry;
use super::position::{PhaseStart, SectionHash, TrainState};
use super::saved_values::SavedValues;
use super::tensor_files::TensorFiles;
use crate::data::JoinRecord;
use crate::nn::{Entry, Piece, Weights, to_safetensors};
use crate::{Error, Result};

/// What a dataflow needs of a checkpoint, besides its tensors.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct DataflowState {
    #[serde(rename = "origin")]
    pub(crate) phase_start: PhaseStart,
    #[serde(rename = "standing")]
    pub(crate) train: TrainState,
    pub(crate) totals: EpochTotals,
    pub(crate) ledger: Vec<LedgerEntry>,
    /// How often each parameter has been updated.
    pub(crate) updates: BTreeMap<String, u64>,
    /// The names of the operators' states.
    #[serde(default)]
    pub(crate) operators: Vec<String>,
    /// The type of the values of each state that a user's operator has.
    #[serde(default)]
    pub(crate) operator_types: BTreeMap<String, String>,
    /// The hash of the cursor's section, if the user's code has made its rows and they are there yet.
    #[serde(default)]
    pub(crate) section: Option<SectionHash>,
    #[serde(default)]
    pub(crate) joins: Vec<JoinRecord>,
}

/// A checkpoint to go on from. Only process 0 has its tensors, which it broadcasts piece by piece.
#[derive(Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub(crate) state: DataflowState,
    #[serde(skip)]
    files: Option<TensorFiles>,
}

/// A checkpoint to write. Both files are lists of parts, so that no tensor is copied to join them.
pub(crate) struct Snapshot {
    pub(crate) state: DataflowState,
    pub(crate) weights: Vec<Piece>,
    pub(crate) optimizer: Vec<Piece>,
}

/// The optimizer state of a slice of one parameter's weights.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StateSlice {
    pub(crate) parameter: String,
    pub(crate) offset: usize,
    /// How often the parameter has been updated.
    pub(crate) count: u64,
    /// For a checkpoint, those of a sharded table have no bytes. They are fetched as the file is written.
    pub(crate) entries: Vec<(String, Bytes)>,
}

/// One worker's part of a checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StateShard {
    pub(crate) optimizer: Vec<StateSlice>,
    pub(crate) ledger: Vec<LedgerEntry>,
    /// Each operator's values that the worker owns.
    pub(crate) operators: BTreeMap<String, SavedValues>,
}

/// Where a [`StateShard`] goes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StateDestination {
    /// State that several workers have comes from only the first of them.
    Checkpoint,
    /// The worker's next dataflow needs all state that the worker has.
    SameWorker,
}

impl Snapshot {
    /// Joins every worker's shard. Training must be paused.
    pub(crate) fn new(
        mut state: DataflowState,
        weights: &Weights,
        mut shards: Vec<StateShard>,
    ) -> Result<Self> {
        weights.check_finite()?;
        let mut operators = BTreeMap::<_, Vec<_>>::new();
        for (name, values) in shards.iter_mut().flat_map(|shard| std::mem::take(&mut shard.operators)) {
            operators.entry(name).or_default().push(values);
        }
        state.operators = operators.keys().cloned().collect();
        let (slices, ledgers): (Vec<_>, Vec<_>) =
            shards.into_iter().map(|one| (one.optimizer, one.ledger)).unzip();
        state.ledger = LedgerEntry::consolidate(ledgers.concat());
        let mut slices: Vec<_> = slices.into_iter().flatten().collect();
        slices.sort_by_key(|slice| slice.offset);
        let shapes: BTreeMap<_, _> = weights.shapes().collect();
        let mut tensors = BTreeMap::new();
        for StateSlice { parameter, count, entries, .. } in slices {
            let sharded = weights.sharded_tables().zip(weights.sharded_index(&parameter));
            for (at, (entry, bytes)) in entries.into_iter().enumerate() {
                let begun = || Entry {
                    kind: Kind::Float,
                    shape: shapes[&parameter[..]].to_vec(),
                    pieces: sharded
                        .map(|(tables, table)| Piece::of_table(tables, table, Some(at)))
                        .unwrap_or_default(),
                };
                tensors
                    .entry(format!("{parameter}.{entry}"))
                    .or_insert_with(begun)
                    .pieces
                    .push(Piece::Bytes(bytes));
            }
            state.updates.insert(parameter, count);
        }
        for (name, parts) in operators {
            let bytes = bincode::serialize(&SavedValues::merge(parts)).expect("the values are bytes");
            let entry =
                Entry { kind: Kind::Uint8, shape: vec![bytes.len() as i64], pieces: vec![bytes.into()] };
            tensors.insert(operator_tensor(&name), entry);
        }
        Ok(Self { state, weights: weights.encode()?, optimizer: to_safetensors(tensors, None)? })
    }
}

impl Checkpoint {
    pub(crate) fn new(state: DataflowState, files: TensorFiles) -> Self {
        Self { state, files: Some(files) }
    }

    /// Returns an operator's values, over all workers. Only process 0 may call this.
    pub(crate) fn operator_state(&self, name: &str) -> Result<SavedValues> {
        let missing = || cannot_resume(format!("the checkpoint has no state of the operator {name:?}"));
        bincode::deserialize(&self.files().tensor_bytes(&operator_tensor(name))?.ok_or_else(missing)?)
            .map_err(Error::data)
    }

    /// Only process 0 may call this.
    pub(crate) fn files(&self) -> &TensorFiles {
        self.files.as_ref().expect("process 0 has opened the checkpoint")
    }
}

/// An operator's state is a tensor of bytes beside the optimizer's.
fn operator_tensor(name: &str) -> String {
    format!("operator:{name}")
}

/// The error for a change that a resume cannot take, with the ways to go on.
pub(crate) fn cannot_resume(change: impl std::fmt::Display) -> Error {
    Error::settings(format!(
        "cannot resume: {change}; undo that, or start a run in another --out with --init-weights and the \
         checkpoint's weights.safetensors"
    ))
}
