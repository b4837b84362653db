//! Where optimizer state comes from when a dataflow starts.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Result;
use crate::nn::Weights;
use crate::optim::Recipe;
use crate::plan::{DataflowSpec, Restore};
use crate::state::{OptimizerState, StateSlice};

pub(super) struct InitialState<'a> {
    weights: &'a Weights,
    recipe: &'a Recipe,
    /// Each parameter's group in the recipe.
    pub(super) groups: &'a [usize],
    /// How often each parameter has been updated. After an earlier dataflow, a worker knows that only
    /// for the parameters of which it has state.
    pub(super) counts: Vec<u64>,
    stored: Option<OptimizerState<'a>>,
    /// What this worker had in the phase's earlier dataflow, by parameter and offset.
    carried: BTreeMap<(&'a str, usize), &'a StateSlice>,
}

impl<'a> InitialState<'a> {
    pub(super) fn new(
        spec: &'a DataflowSpec,
        weights: &'a Weights,
        recipe: &'a Recipe,
        groups: &'a [usize],
    ) -> Result<Self> {
        let carried = match &spec.restore {
            Some(Restore::EarlierDataflow(_, shard)) => &shard.optimizer[..],
            _ => &[],
        };
        let counts = match spec.checkpoint() {
            Some(checkpoint) => checkpoint.state.updates.clone(),
            None => carried.iter().map(|slice| (slice.parameter.clone(), slice.count)).collect(),
        };
        Ok(Self {
            weights,
            recipe,
            groups,
            counts: weights
                .parameters()
                .iter()
                .map(|one| counts.get(&one.name).copied().unwrap_or(0))
                .collect(),
            stored: spec.checkpoint().map(|checkpoint| checkpoint.optimizer_state()).transpose()?,
            carried: carried.iter().map(|slice| ((&slice.parameter[..], slice.offset), slice)).collect(),
        })
    }

    pub(super) fn is_frozen(&self, parameter: usize) -> bool {
        self.recipe.optimizer(self.groups[parameter]).is_none()
    }

    /// Returns each entry of the state of a slice of a parameter's weights.
    pub(super) fn state(&self, parameter: usize, range: Range<usize>) -> Result<Vec<Vec<f32>>> {
        let name = &self.weights.parameters()[parameter].name[..];
        let entries =
            self.recipe.optimizer(self.groups[parameter]).into_iter().flat_map(|optimizer| optimizer.state());
        let fill = |(at, (entry, initial)): (usize, (&str, f32))| {
            let mut values = vec![initial; range.len()];
            // A parameter that was frozen or unused until now starts with fresh state.
            if let Some(stored) = &self.stored
                && self.counts[parameter] > 0
            {
                stored.copy(name, entry, range.start, &mut values)?;
            } else if let Some(slice) = self.carried.get(&(name, range.start)) {
                bytemuck::cast_slice_mut(&mut values).copy_from_slice(&slice.entries[at].1);
            }
            Ok(values)
        };
        entries.enumerate().map(fill).collect()
    }
}
