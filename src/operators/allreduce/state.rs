//! Where optimizer state comes from at a dataflow's start, and the form in which it is saved.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use crate::Result;
use crate::nn::Weights;
use crate::operators::Plan;
use crate::operators::checkpoint::{OptimizerState, StatePart};
use crate::optim::Recipe;

/// The state of a run of one parameter's weights, entry by entry.
pub(super) struct Held {
    pub(super) parameter: usize,
    pub(super) offset: usize,
    pub(super) entries: Vec<Bytes>,
}

pub(super) struct Initial<'a> {
    weights: &'a Weights,
    recipe: &'a Recipe,
    /// Each parameter's group in the recipe.
    pub(super) groups: &'a [usize],
    /// The updates that each has had. Those of a carried run are known only where there is state of it.
    pub(super) counts: Vec<u64>,
    stored: Option<OptimizerState<'a>>,
    /// What this worker had in the phase's earlier dataflow, by parameter and offset.
    carried: BTreeMap<(&'a str, usize), &'a StatePart>,
}

impl<'a> Initial<'a> {
    pub(super) fn new(
        plan: &'a Plan,
        weights: &'a Weights,
        recipe: &'a Recipe,
        groups: &'a [usize],
    ) -> Result<Self> {
        let parts = plan.carried.iter().flat_map(|carried| &carried.1.parts);
        let counts = match &plan.resume {
            Some(checkpoint) => checkpoint.state.updates.clone(),
            None => parts.clone().map(|part| (part.parameter.clone(), part.count)).collect(),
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
            stored: plan.resume.as_ref().map(|checkpoint| checkpoint.optimizer_state()).transpose()?,
            carried: parts.map(|part| ((&part.parameter[..], part.offset), part)).collect(),
        })
    }

    pub(super) fn is_frozen(&self, parameter: usize) -> bool {
        self.recipe.optimizer(self.groups[parameter]).is_none()
    }

    /// Each entry of the state of some of a parameter's weights.
    pub(super) fn state(&self, parameter: usize, range: Range<usize>) -> Result<Vec<Vec<f32>>> {
        let name = &self.weights.parameters()[parameter].name[..];
        let entries =
            self.recipe.optimizer(self.groups[parameter]).into_iter().flat_map(|optimizer| optimizer.state());
        let fill = |(at, (entry, initial)): (usize, (&str, f32))| {
            let mut values = vec![initial; range.len()];
            // A parameter that was frozen or unused until now starts with fresh state.
            if let Some(stored) = self.stored.as_ref().filter(|_| self.counts[parameter] > 0) {
                stored.copy(name, entry, range.start, &mut values)?;
            } else if let Some(part) = self.carried.get(&(name, range.start)) {
                bytemuck::cast_slice_mut(&mut values).copy_from_slice(&part.entries[at].1);
            }
            Ok(values)
        };
        entries.enumerate().map(fill).collect()
    }
}
