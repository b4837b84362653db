//! The Nash-Sutcliffe efficiency.

use tch::Tensor;

use super::metric::Metric;
use super::pairs::pairs;
use crate::Result;

/// The Nash-Sutcliffe efficiency, also known as R²: one minus the mean squared error over the targets'
/// variance. 1 is perfect, and 0 is as good as the targets' mean. NaN marks a target that was not observed.
#[derive(Clone, Copy, Debug)]
#[doc(alias("R2Score", "r2_score"))]
pub struct Nse;

/// A state is the count, the targets' mean, their squared distances from it, and the squared errors.
impl Metric for Nse {
    fn measure(&self, prediction: &Tensor, target: &Tensor) -> Result<Vec<f64>> {
        let mut total = vec![0.0; 4];
        for (prediction, target) in pairs(prediction, target)?.filter(|(_, target)| !target.is_nan()) {
            self.merge(&mut total, &[1.0, target, 0.0, (prediction - target).powi(2)]);
        }
        Ok(total)
    }

    fn merge(&self, total: &mut Vec<f64>, state: &[f64]) {
        total.resize(4, 0.0);
        let count = total[0] + state[0];
        let gap = state[1] - total[1];
        let fraction = state[0] / count.max(1.0);
        total[3] += state[3];
        total[2] += state[2] + gap * gap * total[0] * fraction;
        total[1] += gap * fraction;
        total[0] = count;
    }

    fn value(&self, total: &[f64]) -> f64 {
        1.0 - total[3] / total[2]
    }
}
