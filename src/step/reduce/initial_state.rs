//! Where optimizer state comes from when a dataflow starts.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use crate::cluster::ProcessGroup;
use crate::nn::{ShardedTables, Weights};
use crate::optim::{Assignment, RESIDUAL};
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
    /// A sharded table's part of that comes [later](Self::scatter).
    pub(super) fn states(&self, parameter: usize, slices: &[Range<usize>]) -> Result<Vec<Entries>> {
        let name = &self.weights.parameters()[parameter].name[..];
        let entries = self.assignment.state(parameter);
        let mut states = vec![Entries::new(); slices.len()];
        let is_replicated = parameter < self.weights.replicated_parameters().len();
        for (at, (entry, initial)) in entries.into_iter().enumerate() {
            let mut values: Vec<_> =
                slices.iter().map(|slice| filled(initial, slice.len())).collect::<Result<_>>()?;
            if let Some(checkpoint) = self.checkpoint_of(parameter).filter(|_| is_replicated) {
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

    /// Sends each worker its rows of the sharded tables' state in the checkpoint. All must call it, once they serve that state.
    pub(super) fn scatter(&self, tables: &ShardedTables) -> Result<()> {
        self.group.gather(())?;
        let scatter = || {
            for table in self.weights.dense_parameters().len()..self.weights.parameters().len() {
                let Some(checkpoint) = self.checkpoint_of(table) else { continue };
                for (at, (entry, _)) in self.assignment.state(table).into_iter().enumerate() {
                    for slice in tables.slices(table, Some(at)) {
                        let bytes = self.read(checkpoint, table, entry, slice.floats.clone())?;
                        tables.write(slice, bytemuck::pod_collect_to_vec(&bytes))?;
                    }
                }
            }
            Ok(())
        };
        self.group.broadcast(scatter).map(drop)
    }

    /// A parameter that was frozen or unused until now starts with fresh state.
    fn checkpoint_of(&self, parameter: usize) -> Option<&Checkpoint> {
        self.checkpoint.filter(|_| self.counts[parameter] > 0)
    }

    fn read(
        &self,
        checkpoint: &Checkpoint,
        parameter: usize,
        entry: &str,
        floats: Range<usize>,
    ) -> Result<Bytes> {
        let name = &self.weights.parameters()[parameter].name;
        match checkpoint.files().optimizer_state(name, entry, floats.clone())? {
            Some(bytes) => Ok(bytes),
            // A run that has not rounded its updates has nothing to carry forward.
            None if entry == RESIDUAL => Ok(vec![0; 4 * floats.len()].into()),
            None => Err(cannot_resume(format!("the checkpoint's optimizer kept no {entry:?} for {name:?}"))),
        }
    }

    fn load(
        &self,
        checkpoint: &Checkpoint,
        parameter: usize,
        entry: &str,
        slices: &[Range<usize>],
        values: &mut [Vec<f32>],
    ) -> Result<()> {
        let read = |floats| self.read(checkpoint, parameter, entry, floats);
        self.group.broadcast_in_pieces(
            self.weights.parameters()[parameter].range.len(),
            read,
            |piece, bytes| {
                let first = slices.partition_point(|slice| slice.end <= piece.start);
                let overlapping = slices.iter().zip(&mut *values).skip(first);
                for (slice, values) in overlapping.take_while(|(slice, _)| slice.start < piece.end) {
                    let start = slice.start.max(piece.start);
                    let len = slice.end.min(piece.end) - start;
                    bytemuck::cast_slice_mut(&mut values[start - slice.start..][..len])
                        .copy_from_slice(&bytes[4 * (start - piece.start)..][..4 * len]);
                }
                Ok(())
            },
        )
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
