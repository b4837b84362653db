//! The state of a run between two steps, in a form that does not depend on the worker count.
//!
//! A resumed run reads the cursor's window again and passes it through the stages again, and
//! `batch` throws away the rows that were trained. The audit carries on from the saved sums, so it
//! checks the resume too.

use std::collections::BTreeMap;

use bytes::Bytes;

use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};
use tch::Kind;

use super::allreduce::LossScale;
use super::audit::{Entry, Totals};
use crate::data::Fitted;
use crate::nn::{self, Weights, to_safetensors};
use crate::{Error, Result};

/// The oldest row that has not been trained, or the end of the epoch's last batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub(crate) epoch: u64,
    pub(crate) window: u64,
    /// The rows of the epoch's earlier windows, as they left the shuffle.
    pub(crate) shuffled_before: u64,
    /// The same, as they reached `batch`.
    pub(crate) batched_before: u64,
    /// The rows of the epoch's batches so far.
    pub(crate) batched: u64,
    pub(crate) ends_epoch: bool,
}

/// Where in the run a phase begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) phase: u64,
    pub(crate) epoch: u64,
    pub(crate) steps: u64,
    pub(crate) samples: u64,
}

/// Where the run stands between two steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Standing {
    /// Both over the whole run.
    pub(crate) steps: u64,
    pub(crate) samples: u64,
    /// The phase's progress.
    pub(crate) epochs: f64,
    /// The rows of the epoch's steps so far.
    pub(crate) position: u64,
    pub(crate) cursor: Cursor,
    #[serde(default)]
    pub(crate) loss_scale: LossScale,
}

impl Standing {
    pub(super) fn at_start_of(self, epoch: u64, origin: &Origin) -> Self {
        let cursor = Cursor { epoch, ..Cursor::default() };
        Self { epochs: (epoch - origin.epoch) as f64, position: 0, cursor, ..self }
    }

    /// That of a phase which begins here. It takes up no epoch that has been begun.
    pub(crate) fn origin(&self, phase: u64) -> Origin {
        let epoch = self.cursor.epoch + u64::from(self.cursor.batched > 0);
        Origin { phase, epoch, steps: self.steps, samples: self.samples }
    }
}

/// What the operators need of a checkpoint, but for its tensors.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) origin: Origin,
    pub(crate) standing: Standing,
    pub(super) totals: Totals,
    pub(super) ledger: Vec<Entry>,
    /// How often each parameter has been updated.
    pub(super) updates: BTreeMap<String, u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub(crate) state: State,
    /// Both are safetensors files. An entry of optimizer state is named `parameter.entry`.
    pub(crate) weights: Bytes,
    pub(crate) optimizer: Bytes,
}

/// A checkpoint to save. Both files are in pieces.
pub(crate) struct Snapshot {
    pub(crate) state: State,
    pub(crate) weights: Vec<Bytes>,
    pub(crate) optimizer: Vec<Bytes>,
}

/// The optimizer state of a run of one parameter's weights.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StatePart {
    pub(super) parameter: String,
    pub(super) offset: usize,
    pub(super) count: u64,
    pub(super) entries: Vec<(String, Bytes)>,
}

/// Where a [`Share`] goes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keeping {
    InCheckpoint,
    OnThisWorker,
}

/// One worker's share of a checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Share {
    pub(super) parts: Vec<StatePart>,
    pub(super) ledger: Vec<Entry>,
}

impl Snapshot {
    /// From every worker's share, while training rests.
    pub(crate) fn new(mut state: State, weights: &Weights, shares: Vec<Share>) -> Result<Self> {
        weights.check_finite()?;
        let (parts, ledgers): (Vec<_>, Vec<_>) =
            shares.into_iter().map(|one| (one.parts, one.ledger)).unzip();
        state.ledger = Entry::consolidate(ledgers.concat());
        let mut parts: Vec<_> = parts.into_iter().flatten().collect();
        parts.sort_by_key(|part| part.offset);
        let (shapes, mut entries): (BTreeMap<_, _>, _) = (weights.shapes().collect(), BTreeMap::new());
        for StatePart { parameter, count, entries: own, .. } in parts {
            for (entry, bytes) in own {
                let empty = || nn::Entry {
                    kind: Kind::Float,
                    shape: shapes[&parameter[..]].to_vec(),
                    pieces: Vec::new(),
                };
                entries.entry(format!("{parameter}.{entry}")).or_insert_with(empty).pieces.push(bytes);
            }
            state.updates.insert(parameter, count);
        }
        Ok(Self {
            state,
            weights: weights.encode()?,
            optimizer: to_safetensors(entries, &Fitted::default())?,
        })
    }
}

pub(super) struct OptimizerState<'a>(SafeTensors<'a>);

impl Checkpoint {
    pub(super) fn optimizer_state(&self) -> Result<OptimizerState<'_>> {
        SafeTensors::deserialize(&self.optimizer).map(OptimizerState).map_err(Error::data)
    }
}

impl OptimizerState<'_> {
    pub(super) fn copy(&self, parameter: &str, entry: &str, offset: usize, values: &mut [f32]) -> Result<()> {
        let (stored, target) =
            (self.0.tensor(&format!("{parameter}.{entry}")), bytemuck::cast_slice_mut(values));
        let bytes = stored.ok().and_then(|stored| stored.data().get(4 * offset..4 * offset + target.len()));
        let missing = || refusal(format!("the checkpoint's optimizer kept no {entry:?} for {parameter:?}"));
        target.copy_from_slice(bytes.ok_or_else(missing)?);
        Ok(())
    }
}

/// A change that a resume cannot take, with the ways to go on.
pub(crate) fn refusal(change: impl std::fmt::Display) -> Error {
    Error::settings(format!(
        "cannot resume: {change}; undo that, or start a run in another --out with --init-weights and the \
         checkpoint's weights.safetensors"
    ))
}
