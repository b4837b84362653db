//! Sums the workers' gradients and updates the weights.
//!
//! It is one Timely operator with `forward_backward`, so that gradients leave while the backward pass
//! runs, and the update follows on the same thread. What all workers decide about a step is in
//! `update`. The arithmetic and the traffic are a [`Reducer`]'s: `host` on the CPU, and `gpu` on CUDA.

mod gpu;
mod host;
mod loss_scale;
mod state;
mod update;

use std::sync::{Arc, Mutex};

use timely::dataflow::StreamVec;

pub(crate) use self::loss_scale::LossScale;
use self::state::Held;
pub use self::update::Step;
pub(super) use self::update::{Updater, Verdict, check_widths, report};
use super::{Flow, Gradients, Time};
use crate::Result;
use crate::nn::Gradient;
use crate::optim::{Optimizer, Recipe};

/// The update, on the gradients from `forward_backward`.
pub trait Allreduce<'scope>: super::sealed::Sealed {
    /// Sums the gradients and steps an optimizer or a [`Recipe`]. Every worker's stream reports every step.
    fn allreduce(self, flow: &Flow<'scope>, recipe: impl Into<Recipe>) -> StreamVec<'scope, Time, Step>;
}

impl<'scope> Allreduce<'scope> for Gradients<'scope> {
    fn allreduce(self, flow: &Flow<'scope>, recipe: impl Into<Recipe>) -> StreamVec<'scope, Time, Step> {
        let updater = Arc::new(Mutex::new(flow.or_abort(Updater::new(flow, &self, recipe.into()))));
        let saved = updater.clone();
        let _ = flow.pause.optimizer_state.set(Box::new(move |keeping| saved.lock().unwrap().save(keeping)));
        self.steps(flow, Some(updater), |_| Ok(()))
    }
}

/// One worker's side of the sum and the update. In each step all workers call these in this order.
trait Reducer: Send {
    /// `holders` has the worker of each micro-batch.
    fn begin(&mut self, holders: &[usize]) -> Result<()>;

    /// Each of this worker's micro-batches gives each parameter once, as soon as it can.
    fn add(&mut self, micro_batch: usize, parameter: usize, gradient: Option<Gradient>) -> Result<()>;

    /// The backward passes have just waited for a global sum.
    fn note_backward_sum(&mut self) {}

    /// All backward passes are over. `used` tells for each worker which parameters it had a gradient for.
    fn gather(&mut self, used: &[&[bool]]) -> Result<()>;

    /// That of the summed gradient, the same on all workers. A step may leave it out.
    fn norm(&mut self) -> Result<f64>;

    /// A parameter with no rule keeps its weights and its state. A gradient that is not finite is an
    /// error, and never reaches a weight.
    fn update(&mut self, rules: &[Option<Rule>]) -> Result<()>;

    /// Returns when this worker's replicas have all new weights.
    fn finish(&mut self) -> Result<()>;

    /// A copy of the optimizer state here. With `all` false, without what an earlier worker has too.
    fn state(&self, all: bool) -> Result<Vec<Held>>;
}

/// One parameter's optimizer in one step.
#[derive(Clone, Copy)]
struct Rule<'a> {
    name: &'a str,
    optimizer: &'a dyn Optimizer,
    count: u64,
    learning_rate: f64,
    /// Of the gradient.
    scale: f32,
}

impl Rule<'_> {
    fn non_finite(&self) -> crate::Error {
        crate::Error::non_finite(format!("the gradient of {:?}", self.name))
    }
}
