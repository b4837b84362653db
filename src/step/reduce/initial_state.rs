//! Where optimizer state comes from when a dataflow starts.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::cluster::ProcessGroup;
use crate::nn::Weights;
use crate::optim::Assignment;
use crate::plan::{DataflowSpec, Restore};
use crate::state::{Checkpoint, StateSlice, cannot_resume};
use crate::{Error, Result};

pub(super) struct InitialState<'a> {
    group: &'a ProcessGroup,
    weights: &'a Weights,
    pub(super) assignment: &'a Assignment,
    /// How often each parameter has been updated. After an earlier dataflow, a worker knows that only
    /// for the parameters of which it has state.
    pub(super) counts: Vec<u64>,
    checkpoint: Option<&'a Checkpoint>,
    /// What this worker had in the phase's earlier dataflow, by parameter and offset.
    carried: BTreeMap<(&'a str, usize), &'a StateSlice>,
}

impl<'a> InitialState<'a> {
    pub(super) fn new(
        group: &'a ProcessGroup,
        spec: &'a DataflowSpec,
        weights: &'a Weights,
        assignment: &'a Assignment,
    ) -> Self {
        let carried = match &spec.restore {
            Some(Restore::EarlierDataflow(_, shard)) => &shard.optimizer[..],
            _ => &[],
        };
        let counts = match spec.checkpoint() {
            Some(checkpoint) => checkpoint.state.updates.clone(),
            None => carried.iter().map(|slice| (slice.parameter.clone(), slice.count)).collect(),
        };
        Self {
            group,
            weights,
            assignment,
            counts: weights
                .parameters()
                .iter()
                .map(|one| counts.get(&one.name).copied().unwrap_or(0))
                .collect(),
            checkpoint: spec.checkpoint(),
            carried: carried.iter().map(|slice| ((&slice.parameter[..], slice.offset), slice)).collect(),
        }
    }

    pub(super) fn is_frozen(&self, parameter: usize) -> bool {
        self.assignment.optimizers[parameter].is_none()
    }

    /// Like [`states`](Self::states), for one slice.
    pub(super) fn state(&self, parameter: usize, slice: Range<usize>) -> Result<Entries> {
        Ok(self.states(parameter, &[slice])?.swap_remove(0))
    }

    /// Returns the state of each of this worker's slices of a parameter, which must be in order.
    ///
    /// All workers must call it for the same parameters in the same order, since a checkpoint is broadcast.
    pub(super) fn states(&self, parameter: usize, slices: &[Range<usize>]) -> Result<Vec<Entries>> {
        let name = &self.weights.parameters()[parameter].name[..];
        let entries = self.assignment.state(parameter);
        let mut states = vec![Entries::new(); slices.len()];
        for (at, (entry, initial)) in entries.into_iter().enumerate() {
            let mut values: Vec<_> =
                slices.iter().map(|slice| filled(initial, slice.len())).collect::<Result<_>>()?;
            // A parameter that was frozen or unused until now starts with fresh state.
            if let Some(checkpoint) = self.checkpoint.filter(|_| self.counts[parameter] > 0) {
                self.load(checkpoint, parameter, entry, slices, &mut values)?;
            }
            for ((slice, mut values), state) in slices.iter().zip(values).zip(&mut states) {
                if let Some(carried) = self.carried.get(&(name, slice.start)) {
                    bytemuck::cast_slice_mut(&mut values).copy_from_slice(&carried.entries[at].1);
                }
                state.push(values);
            }
        }
        Ok(states)
    }

    fn load(
        &self,
        checkpoint: &Checkpoint,
        parameter: usize,
        entry: &str,
        slices: &[Range<usize>],
        values: &mut [Vec<f32>],
    ) -> Result<()> {
        let about = &self.weights.parameters()[parameter];
        let name = &about.name;
        let missing = || cannot_resume(format!("the checkpoint's optimizer kept no {entry:?} for {name:?}"));
        let read = |floats| checkpoint.files().optimizer_state(name, entry, floats)?.ok_or_else(missing);
        self.group.broadcast_in_pieces(about.range.len(), read, |piece, bytes| {
            let first = slices.partition_point(|slice| slice.end <= piece.start);
            let overlapping = slices.iter().zip(&mut *values).skip(first);
            for (slice, values) in overlapping.take_while(|(slice, _)| slice.start < piece.end) {
                let start = slice.start.max(piece.start);
                let len = slice.end.min(piece.end) - start;
                bytemuck::cast_slice_mut(&mut values[start - slice.start..][..len])
                    .copy_from_slice(&bytes[4 * (start - piece.start)..][..4 * len]);
            }
            Ok(())
        })
    }
}

/// The values of each entry of an optimizer's state.
pub(super) type Entries = Vec<Vec<f32>>;

/// Unlike `vec!`, this does not abort when memory runs out.
fn filled(value: f32, len: usize) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| {
        Error::settings(format!(
            "there is no memory for {} more bytes of optimizer state; use more processes, or a smaller model",
            4 * len
        ))
    })?;
    values.resize(len, value);
    Ok(values)
}
