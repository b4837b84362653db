//! The traits that an optimizer implements, and what it is given.

use std::fmt::Debug;

use tch::Tensor;

use crate::Result;
use crate::device::Floats;

/// A rule that updates each weight from its own gradient and its own state.
///
/// Its `Debug` form is recorded with the run and compared between processes.
///
/// ```
/// use epochflow::optim::{Optimizer, Update};
///
/// #[derive(Debug)]
/// struct SignSgd(f64);
///
/// impl Optimizer for SignSgd {
///     fn learning_rate(&self) -> f64 {
///         self.0
///     }
///
///     fn update(&self, update: Update) {
///         for (weight, gradient) in update.weights.iter_mut().zip(update.gradient) {
///             *weight -= update.learning_rate as f32 * gradient.signum();
///         }
///     }
/// }
/// ```
pub trait Optimizer: Debug + Send + Sync + 'static {
    /// Returns the rate to use unless the run sets another.
    fn learning_rate(&self) -> f64;

    /// Returns the name and initial value of each number that is kept for every weight. The names `ema` and
    /// `wire_residual` are the run's own.
    fn state(&self) -> Vec<(&'static str, f32)> {
        Vec::new()
    }

    /// Refuses settings that make no sense, before training starts.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Returns this optimizer with no weight decay and the same [`state`](Self::state), for
    /// [`Recipe::no_decay`](super::Recipe::no_decay). The default, `None`, has the run refuse that.
    fn without_weight_decay(&self) -> Option<Box<dyn Optimizer>> {
        None
    }

    /// Updates a slice of one parameter's weights. Do not rely on where slices begin and end.
    #[doc(alias("step", "apply_gradients"))]
    fn update(&self, update: Update<'_, '_>);

    /// Does the same as [`update`](Self::update) on a GPU, in place. The default copies everything to the
    /// host and back.
    fn update_tensors(&self, update: TensorUpdate<'_>) -> Result<()> {
        let TensorUpdate { weights, gradient, state, count, learning_rate } = update;
        let read = |tensor: &Tensor| Ok(Floats::new(tensor.shallow_clone())?.to_vec());
        let gradient = read(gradient)?;
        let mut on_host = read(weights)?;
        let mut entries = state.iter().map(read).collect::<Result<Vec<_>>>()?;
        let mut slices: Vec<_> = entries.iter_mut().map(Vec::as_mut_slice).collect();
        self.update(Update {
            weights: &mut on_host,
            gradient: &gradient,
            state: &mut slices,
            count,
            learning_rate,
        });
        for (tensor, values) in state.iter_mut().zip(entries).chain([(weights, on_host)]) {
            tensor.f_copy_(&Tensor::f_from_slice(&values)?.f_view_as(tensor)?)?;
        }
        Ok(())
    }

    /// Returns the rule that takes the place of both updates, if it needs whole parameters.
    #[doc(hidden)]
    fn as_parameter_optimizer(&self) -> Option<&dyn ParameterOptimizer> {
        None
    }
}

/// A rule that updates a whole parameter at once, as [`Muon`](super::Muon) and [`Lamb`](super::Lamb) do. Each is an
/// [`Optimizer`] too, which describes the methods that they share.
///
/// On the CPU one worker updates each such parameter, and only that worker keeps its state.
///
/// ```
/// use epochflow::optim::{ParameterOptimizer, ParameterUpdate};
///
/// #[derive(Debug)]
/// struct NormalisedSgd(f64);
///
/// impl ParameterOptimizer for NormalisedSgd {
///     fn learning_rate(&self) -> f64 {
///         self.0
///     }
///
///     fn update_parameter(&self, update: ParameterUpdate) -> epochflow::Result<()> {
///         *update.weights -= update.gradient / (update.gradient.norm() + 1e-12) * update.learning_rate;
///         Ok(())
///     }
/// }
/// ```
#[doc(alias = "layerwise")]
pub trait ParameterOptimizer: Debug + Send + Sync + 'static {
    /// See [`Optimizer::learning_rate`].
    fn learning_rate(&self) -> f64;

    /// See [`Optimizer::state`].
    fn state(&self) -> Vec<(&'static str, f32)> {
        Vec::new()
    }

    /// See [`Optimizer::check`].
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Refuses a parameter that it cannot update, before training starts.
    fn check_parameter(&self, _name: &str, _shape: &[i64]) -> Result<()> {
        Ok(())
    }

    /// See [`Optimizer::without_weight_decay`].
    fn without_weight_decay(&self) -> Option<Box<dyn Optimizer>> {
        None
    }

    /// Updates one parameter and its state in place, on the CPU or on a GPU.
    fn update_parameter(&self, update: ParameterUpdate<'_>) -> Result<()>;
}

impl<O: ParameterOptimizer> Optimizer for O {
    fn learning_rate(&self) -> f64 {
        ParameterOptimizer::learning_rate(self)
    }

    fn state(&self) -> Vec<(&'static str, f32)> {
        ParameterOptimizer::state(self)
    }

    fn check(&self) -> Result<()> {
        ParameterOptimizer::check(self)
    }

    fn without_weight_decay(&self) -> Option<Box<dyn Optimizer>> {
        ParameterOptimizer::without_weight_decay(self)
    }

    fn update(&self, _: Update) {
        panic!("{self:?} cannot update a slice; wrap it in a ParameterOptimizer, and call update_parameter")
    }

    fn as_parameter_optimizer(&self) -> Option<&dyn ParameterOptimizer> {
        Some(self)
    }
}

/// One parameter, with everything that belongs to it. All tensors have its shape.
#[non_exhaustive]
pub struct ParameterUpdate<'a> {
    /// Its full name.
    pub name: &'a str,
    /// The weights to change in place.
    pub weights: &'a mut Tensor,
    /// Their gradient over the whole batch.
    pub gradient: &'a Tensor,
    /// A tensor for each entry of [`ParameterOptimizer::state`], to change in place.
    pub state: &'a mut [Tensor],
    /// How many updates the parameter has had, this one included.
    pub count: u64,
    /// The rate for this step.
    pub learning_rate: f64,
}

/// A slice of weights, or some rows of a table, with everything that belongs to them.
/// All slices have the same length.
#[non_exhaustive]
pub struct Update<'a, 'state> {
    /// The weights to change.
    pub weights: &'a mut [f32],
    /// Their gradient over the whole batch.
    pub gradient: &'a [f32],
    /// A slice for each entry of [`Optimizer::state`].
    pub state: &'a mut [&'state mut [f32]],
    /// How many updates the parameter has had, this one included. Steps that do not use it do not count.
    pub count: u64,
    /// The rate for this step.
    pub learning_rate: f64,
}

/// An [`Update`] as tensors of one shape, which may span several parameters.
#[non_exhaustive]
pub struct TensorUpdate<'a> {
    /// The weights to change.
    pub weights: &'a mut Tensor,
    /// Their gradient over the whole batch.
    pub gradient: &'a Tensor,
    /// A tensor for each entry of [`Optimizer::state`].
    pub state: &'a mut [Tensor],
    /// How many updates the parameters have had, this one included.
    pub count: u64,
    /// The rate for this step.
    pub learning_rate: f64,
}

impl TensorUpdate<'_> {
    /// Returns the gradient plus `decay` times the weights.
    pub(super) fn decayed(&self, decay: f64) -> Result<Tensor> {
        Ok(if decay == 0.0 {
            self.gradient.shallow_clone()
        } else {
            self.weights.f_mul_scalar(decay)?.f_add_(self.gradient)?
        })
    }
}
