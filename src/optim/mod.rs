//! Optimizers.
//!
//! Each worker keeps the state of one slice of the parameters, and updates that slice.

mod adam;
mod sgd;

use std::fmt::Debug;
use std::sync::Arc;

pub use adam::Adam;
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

/// A run of weights, with everything that belongs to them. All slices have the same length.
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

impl<O: Optimizer + ?Sized> Optimizer for Arc<O> {
    fn learning_rate(&self) -> f64 {
        O::learning_rate(self)
    }

    fn state(&self) -> Vec<(&'static str, f32)> {
        O::state(self)
    }

    fn check(&self) -> Result<()> {
        O::check(self)
    }

    fn update(&self, update: Update<'_>) {
        O::update(self, update);
    }
}

fn check_fraction(name: &str, value: f64) -> Result<()> {
    if (0.0..1.0).contains(&value) {
        return Ok(());
    }
    Err(Error::settings(format!("{name} is {value}; choose a number from 0 to below 1")))
}
