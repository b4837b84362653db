//! Optimizers, and the [`schedule`]s of their learning rates.
//!
//! On the CPU each worker keeps the state of its share of the parameters, and updates that share.

mod adagrad;
mod adam;
mod ftrl;
mod recipe;
mod rmsprop;
pub mod schedule;
mod sgd;

use std::fmt::Debug;

pub use adagrad::Adagrad;
pub use adam::Adam;
pub use ftrl::Ftrl;
pub use recipe::Recipe;
pub use rmsprop::RmsProp;
pub use sgd::Sgd;

use tch::Tensor;

use crate::device::Floats;
use crate::{Error, Result};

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
    /// The rate to use unless the run sets another.
    fn learning_rate(&self) -> f64;

    /// The name and initial value of each number that is kept for every weight.
    fn state(&self) -> Vec<(&'static str, f32)> {
        Vec::new()
    }

    /// Refuses settings that make no sense, before training starts.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Updates a run of one parameter's weights. Where runs begin and end is not fixed.
    fn update(&self, update: Update<'_, '_>);

    /// The same on a GPU, in place. The default copies everything to the host and back.
    fn update_tensors(&self, update: TensorUpdate<'_>) -> Result<()> {
        let TensorUpdate { weights, gradient, state, count, learning_rate } = update;
        let read = |tensor: &Tensor| Ok(Floats::new(tensor.shallow_clone())?.to_vec());
        let (gradient, mut on_host) = (read(gradient)?, read(weights)?);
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
}

/// A run of weights, or some rows of a table, with everything that belongs to them.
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
    /// As in [`Update`].
    pub count: u64,
    /// The rate for this step.
    pub learning_rate: f64,
}

impl TensorUpdate<'_> {
    /// The gradient plus `decay` times the weights.
    fn decayed(&self, decay: f64) -> Result<Tensor> {
        Ok(if decay == 0.0 {
            self.gradient.shallow_clone()
        } else {
            self.weights.f_mul_scalar(decay)?.f_add_(self.gradient)?
        })
    }
}

pub(crate) fn check_learning_rate(rate: f64) -> Result<()> {
    check_not_negative("the learning rate", rate)
}

fn check_weight_decay(decay: f64) -> Result<()> {
    check_not_negative("the weight decay", decay)
}

pub(crate) fn check_not_negative(name: &str, value: f64) -> Result<()> {
    check(name, value, value >= 0.0 && value.is_finite(), "from 0 up")
}

pub(crate) fn check_positive(name: &str, value: f64) -> Result<()> {
    check(name, value, value > 0.0 && value.is_finite(), "above 0")
}

pub(crate) fn check_fraction(name: &str, value: f64) -> Result<()> {
    check(name, value, (0.0..1.0).contains(&value), "from 0 to below 1")
}

fn check(name: &str, value: f64, fits: bool, range: &str) -> Result<()> {
    if fits { Ok(()) } else { Err(Error::settings(format!("{name} is {value}; choose a number {range}"))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has only the default form for tensors.
    #[derive(Debug)]
    struct OnHost<'a>(&'a dyn Optimizer);

    impl Optimizer for OnHost<'static> {
        fn learning_rate(&self) -> f64 {
            self.0.learning_rate()
        }

        fn update(&self, update: Update) {
            self.0.update(update);
        }
    }

    #[test]
    fn each_optimizer_takes_the_same_steps_on_tensors_as_on_slices() {
        let all: [Box<dyn Optimizer>; 10] = [
            Box::new(Sgd::new(0.1).weight_decay(0.1)),
            Box::new(Sgd::new(0.1).momentum(0.9)),
            Box::new(Sgd::new(0.1).nesterov(0.9)),
            Box::new(Adam::new(0.1).weight_decay(0.1)),
            Box::new(Adam::keras(0.1).epsilon(0.1)),
            Box::new(Adam::adamw(0.1, 0.1)),
            Box::new(RmsProp::new(0.1).weight_decay(0.1)),
            Box::new(RmsProp::new(0.1).momentum(0.9)),
            Box::new(Adagrad::new(0.1).epsilon(0.1)),
            Box::new(Ftrl::new(0.1).l1(0.5).l2(0.2)),
        ];
        let wave = |count: u64| {
            (Tensor::arange(60, tch::kind::FLOAT_CPU) * (count as f64 + 0.3)).sin().view([20, 3])
        };
        for optimizer in all.map(|one| &*Box::leak(one)) {
            let [found, expected] = [optimizer, &OnHost(optimizer)].map(|form| {
                let mut weights = wave(0);
                let mut state: Vec<_> =
                    optimizer.state().iter().map(|(_, value)| weights.full_like(f64::from(*value))).collect();
                for (count, learning_rate) in (1..).zip([0.0, 0.1, 0.2, 0.1]) {
                    let update = TensorUpdate {
                        weights: &mut weights,
                        gradient: &wave(count),
                        state: &mut state,
                        count,
                        learning_rate,
                    };
                    form.update_tensors(update).unwrap();
                }
                Tensor::stack(&state.into_iter().chain([weights]).collect::<Vec<_>>(), 0)
            });
            assert!(
                found.allclose(&expected, 1e-5, 1e-5, false) && !found.get(-1).equal(&wave(0)),
                "{optimizer:?}"
            );
        }
    }
}
