//! The state of a run between two steps, in a form that does not depend on the worker count.
//!
//! A resumed run reads the cursor's window again and passes it through the stages again, and
//! `batch` throws away the rows that were trained. The audit carries on from the saved sums, so it
//! checks the resume too.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use tch::Tensor;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::Operator;
use timely::dataflow::operators::vec::Map;

use super::audit::{Entry, Totals};
use super::{Flow, Step, Time};
use crate::nn::{Weights, to_safetensors};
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

/// All of a checkpoint but its tensors.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) steps: u64,
    pub(crate) samples: u64,
    /// The rows of the epoch's steps so far.
    pub(crate) position: u64,
    pub(crate) cursor: Cursor,
    /// An evaluation comes before the next step.
    pub(crate) evaluates: bool,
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

/// When to save, and where to. Only worker 0's counts.
#[derive(Clone)]
pub(crate) struct Saving {
    pub(crate) every_steps: Option<u64>,
    pub(crate) every: Option<Duration>,
    pub(crate) sink: Arc<dyn Fn(Snapshot) + Send + Sync>,
}

/// A checkpoint as it was copied, with the encoding left to another thread.
pub(crate) struct Snapshot {
    pub(crate) state: State,
    weights: BTreeMap<String, Tensor>,
    parts: Vec<StatePart>,
}

/// The optimizer state of a run of one parameter's weights.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StatePart {
    pub(super) parameter: String,
    pub(super) offset: usize,
    pub(super) count: u64,
    pub(super) entries: Vec<(String, Bytes)>,
}

/// One worker's share of the checkpoint after `step`.
#[derive(Clone, Serialize, Deserialize)]
struct Share {
    step: u64,
    parts: Vec<StatePart>,
    ledger: Vec<Entry>,
}

/// Enters each step in the ledger and the totals, and copies the state if a checkpoint is due.
/// Only then does the step go on, and with that the next begin.
pub(super) fn between_steps<'scope>(
    steps: StreamVec<'scope, Time, Step>,
    flow: &Flow<'scope>,
    weights: Weights,
    optimizer_state: impl Fn() -> Vec<StatePart> + 'static,
) -> StreamVec<'scope, Time, Step> {
    let (ledger, tracker, process) = (flow.ledger.clone(), flow.tracker.clone(), flow.process.clone());
    let (order, block_rows) = (flow.plan.order(), flow.plan.manifest.block_rows());
    let (leads, peers) = (flow.scope.index() == 0, flow.scope.peers());
    let begun = Rc::new(RefCell::new(BTreeMap::<u64, (Snapshot, usize)>::new()));

    let own = begun.clone();
    let copied = steps.map(move |step| {
        let (cursor, totals) = (step.control.cursor, tracker.add(&step));
        ledger.settle(step.epoch, step.control.batch, step.skipped);
        if !step.control.checkpoints() {
            return (step, None);
        }
        if leads {
            let (samples, position) = (step.control.samples, step.position + step.rows);
            let state = State {
                steps: step.step + 1,
                samples,
                position,
                cursor,
                evaluates: step.control.evaluates,
                totals,
                ..State::default()
            };
            let weights =
                process.or_abort(weights.check_finite().and_then(|()| weights.tensors_between_steps()));
            own.borrow_mut().insert(step.step, (Snapshot { state, weights, parts: Vec::new() }, 0));
        }
        let windows = order.windows(&block_rows, cursor.epoch).into_iter().take(cursor.window as usize);
        let ledger = ledger.save(step.epoch, &windows.flatten().collect::<BTreeSet<_>>());
        let share = Share { step: step.step, parts: optimizer_state(), ledger };
        (step, Some(share))
    });

    let (saving, mut early) = (flow.plan.saving.clone(), Vec::<Share>::new());
    let shares = copied.clone().flat_map(|(_, share)| share);
    shares.sink(Exchange::new(|_| 0), "Checkpoint", move |(input, _)| {
        input.for_each(|_, shares| early.append(shares));
        // Another process may finish a step before worker 0 does.
        let mut begun = begun.borrow_mut();
        for share in early.extract_if(.., |share| begun.contains_key(&share.step)).collect::<Vec<_>>() {
            let (snapshot, arrived) = begun.get_mut(&share.step).expect("it was just there");
            snapshot.state.ledger.extend(share.ledger);
            snapshot.parts.extend(share.parts);
            *arrived += 1;
        }
        while let Some(complete) = begun.first_entry().filter(|first| first.get().1 == peers) {
            let sink = &saving.as_ref().expect("worker 0 asked for it").sink;
            sink(complete.remove().0);
        }
    });
    copied.map(|(step, _)| step)
}

impl Snapshot {
    pub(crate) fn encode(self) -> Result<Checkpoint> {
        let Self { mut state, weights, mut parts } = self;
        state.ledger = Entry::consolidate(state.ledger);
        parts.sort_by_key(|part| part.offset);
        let mut entries = BTreeMap::<_, Vec<u8>>::new();
        for part in parts {
            for (entry, bytes) in part.entries {
                entries.entry((part.parameter.clone(), entry)).or_default().extend_from_slice(&bytes);
            }
            state.updates.insert(part.parameter, part.count);
        }
        let views = entries.iter().map(|((parameter, entry), bytes)| {
            let shape = weights[parameter].size().into_iter().map(|len| len as usize).collect();
            Ok((
                format!("{parameter}.{entry}"),
                TensorView::new(Dtype::F32, shape, bytes).map_err(Error::user)?,
            ))
        });
        let optimizer =
            safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None).map_err(Error::user)?;
        Ok(Checkpoint { state, weights: to_safetensors(&weights)?.into(), optimizer: optimizer.into() })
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
