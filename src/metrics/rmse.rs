//! The root mean squared error.

use tch::Tensor;

use super::metric::Metric;
use super::pairs::pairs;
use crate::Result;

/// The root mean squared error over all elements whose target is a number, so NaN marks what was not
/// observed.
#[derive(Clone, Copy, Debug)]
pub struct Rmse;

impl Metric for Rmse {
    fn measure(&self, prediction: &Tensor, target: &Tensor) -> Result<Vec<f64>> {
        let observed = pairs(prediction, target)?.filter(|(_, target)| !target.is_nan());
        let add = |[sum, count]: [f64; 2], (prediction, target): (f64, f64)| {
            [sum + (prediction - target).powi(2), count + 1.0]
        };
        Ok(observed.fold([0.0; 2], add).into())
    }

    fn value(&self, total: &[f64]) -> f64 {
        (total[0] / total[1]).sqrt()
    }
}
