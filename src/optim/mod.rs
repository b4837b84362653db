//! Optimizers, and the [`schedule`]s of their learning rates.
//!
//! Each worker keeps the state of one slice of the parameters, and updates that slice.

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
    fn update(&self, update: Update<'_>);
}

/// A run of weights, or some rows of a table, with everything that belongs to them.
/// All slices have the same length.
#[non_exhaustive]
pub struct Update<'a> {
    /// The weights to change.
    pub weights: &'a mut [f32],
    /// Their gradient over the whole batch.
    pub gradient: &'a [f32],
    /// A slice for each entry of [`Optimizer::state`].
    pub state: Vec<&'a mut [f32]>,
    /// How many updates the parameter has had, this one included. Steps that do not use it do not count.
    pub count: u64,
    /// The rate for this step.
    pub learning_rate: f64,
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
