//! The trait that a metric implements.

use std::fmt::Debug;

use tch::Tensor;

use crate::{Error, Result};

/// Turns predictions and targets into a state, merges states, and turns the total into a value.
///
/// States are merged in the order of the rows.
pub trait Metric: Debug + Send + Sync + 'static {
    /// Returns the state of one micro-batch, such as a sum and a count. Both tensors are on the CPU, and not
    /// narrower than `f32` if they are floats.
    fn measure(&self, prediction: &Tensor, target: &Tensor) -> Result<Vec<f64>>;

    /// Like [`measure`](Self::measure), but for a metric over groups of rows. It gets a number for each row's
    /// group.
    fn measure_by(&self, _prediction: &Tensor, _target: &Tensor, _groups: &[u64]) -> Result<Vec<f64>> {
        Err(Error::user("it has no use for groups; feed it with Meter::update"))
    }

    /// Adds a state to the total, which starts empty. The default adds element by element.
    fn merge(&self, total: &mut Vec<f64>, state: &[f64]) {
        total.resize(total.len().max(state.len()), 0.0);
        total.iter_mut().zip(state).for_each(|(total, part)| *total += part);
    }

    /// Returns the value of a total. It is not called if nothing was measured.
    #[doc(alias("compute", "result"))]
    fn value(&self, total: &[f64]) -> f64;
}
