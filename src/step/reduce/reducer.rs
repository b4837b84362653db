//! What the CPU's and the GPUs' ways to sum and update have in common.

use bytes::Bytes;
use tch::Tensor;

use super::stages::StageCall;
use crate::nn::Gradient;
use crate::optim::{Optimizer, ParameterUpdate, TensorUpdate};
use crate::state::StateDestination;
use crate::{Error, Result};

/// One worker's side of the sum and the update. In each step, all workers call these methods in this order.
pub(super) trait Reducer: Send {
    /// Starts a step. `ranks` has the worker of each micro-batch.
    fn begin(&mut self, ranks: &[usize]) -> Result<()>;

    /// Takes a gradient. Each of this worker's micro-batches gives each parameter once, as soon as it can.
    fn add(&mut self, micro_batch: usize, parameter: usize, gradient: Option<Gradient>) -> Result<()>;

    /// Notes that the backward passes have just waited for a global sum.
    fn note_backward_sum(&mut self) {}

    /// Notes that all backward passes are over. `used` tells for each worker which parameters it had a gradient for.
    fn end_backward(&mut self, used: &[&[bool]]) -> Result<()>;

    /// Passes the summed gradient of each parameter that has a call through it, whole. A step may leave this out.
    fn run_stages(&mut self, calls: &[Option<StageCall>]) -> Result<()>;

    /// Returns the norm of the summed gradient, which is the same on all workers. A step may leave this out.
    fn norm(&mut self) -> Result<f64>;

    /// Updates the weights. A parameter with no rule keeps its weights and its state. A gradient that is
    /// not finite is an error, and never reaches a weight.
    fn update(&mut self, rules: &[Option<UpdateRule>]) -> Result<()>;

    /// Returns when this worker's replicas have all new weights, but for any that are [incoming](super::IncomingWeights).
    fn finish(&mut self) -> Result<()>;

    /// Returns a copy of this worker's optimizer state.
    fn state(&self, destination: StateDestination) -> Result<Vec<SliceState>>;
}

/// How one parameter is updated in one step.
#[derive(Clone, Copy)]
pub(super) struct UpdateRule<'a> {
    pub(super) name: &'a str,
    pub(super) shape: &'a [i64],
    /// How far the average moves towards the new weights. It is then the last entry of the state.
    pub(super) ema: Option<f64>,
    pub(super) optimizer: &'a dyn Optimizer,
    /// The number of this update of the parameter, counted from 1.
    pub(super) count: u64,
    pub(super) learning_rate: f64,
    /// The factor on the gradient, which clips it and undoes the loss scale.
    pub(super) scale: f32,
    pub(super) after_update: Option<StageCall<'a>>,
}

impl UpdateRule<'_> {
    pub(super) fn non_finite(&self) -> Error {
        Error::non_finite(format!("the gradient of {:?}", self.name))
    }

    /// Updates tensors in place. They must be one whole parameter if the optimizer or a stage needs that, or else the
    /// `rows` of a table.
    pub(super) fn apply_to_tensors(
        &self,
        mut gradient: Tensor,
        weights: &mut Tensor,
        state: &mut [Tensor],
        rows: Option<&Tensor>,
    ) -> Result<()> {
        let Self { name, shape, ema, optimizer, count, learning_rate, scale, after_update } = *self;
        if scale != 1.0 {
            let _ = gradient.f_mul_scalar_(f64::from(scale))?;
        }
        let (state, average) = state.split_at_mut(state.len() - usize::from(ema.is_some()));
        if let Some(optimizer) = optimizer.as_parameter_optimizer() {
            let views = || [&*weights].into_iter().chain(&*state).map(|tensor| tensor.f_view(shape));
            let mut given = views().collect::<Result<Vec<_>, _>>()?;
            let (weights, state) = given.split_first_mut().expect("the weights are first");
            let gradient = &gradient.f_view(shape)?;
            optimizer.update_parameter(ParameterUpdate {
                name,
                weights,
                gradient,
                state,
                count,
                learning_rate,
            })?;
            // An optimizer that assigns a new tensor would otherwise lose its work in silence.
            for (own, given) in views().zip(&given) {
                let mut own = own?;
                if own.data_ptr() != given.data_ptr() {
                    own.f_copy_(given)?;
                }
            }
        } else {
            optimizer.update_tensors(TensorUpdate {
                weights,
                gradient: &gradient,
                state,
                count,
                learning_rate,
            })?;
        }
        if let Some(changed) = after_update.map(|call| call.run(weights, rows)).transpose()?.flatten() {
            weights.f_copy_(&changed)?;
        }
        if let Some(gain) = ema {
            let _ = average[0].f_lerp_(weights, gain)?;
        }
        Ok(())
    }
}

/// The optimizer state of a slice of one parameter's weights, by index rather than by name.
pub(super) struct SliceState {
    pub(super) parameter: usize,
    pub(super) offset: usize,
    pub(super) entries: Vec<Bytes>,
}
