//! Adds the sum of the gradients and the update to the model's steps.
//!
//! It is one Timely operator with `forward_backward`, so that gradients leave while the backward pass
//! runs, and the update follows on the same thread. The sum itself is in `step::reduce`.

use std::sync::{Arc, Mutex};

use timely::dataflow::StreamVec;

use super::flow::Flow;
use super::forward_backward::Gradients;
use super::stream::{Sealed, Time};
use crate::optim::Recipe;
use crate::state::Step;
use crate::step::Updater;

/// The update, on the gradients from `forward_backward`.
pub trait Allreduce<'scope>: Sealed {
    /// Sums the gradients and steps an optimizer or a [`Recipe`]. Every worker's stream reports every step.
    fn allreduce(self, flow: &Flow<'scope>, recipe: impl Into<Recipe>) -> StreamVec<'scope, Time, Step>;
}

impl<'scope> Allreduce<'scope> for Gradients<'scope> {
    fn allreduce(self, flow: &Flow<'scope>, recipe: impl Into<Recipe>) -> StreamVec<'scope, Time, Step> {
        let updater = flow.or_abort(Updater::new(&self.context, &flow.spec, recipe.into()));
        let _ = flow.updater.set(Arc::new(Mutex::new(updater)));
        self.steps(flow, Box::new(|_| Ok(())))
    }
}
