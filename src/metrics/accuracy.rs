//! The share of rows that are classified rightly.

use tch::{Kind, Tensor};

use super::{Metric, misfit, pairs};
use crate::Result;

/// Takes scores `[rows, classes]` with class numbers `[rows]`; the first of equal scores wins.
/// Or takes one logit a row with targets of 0 and 1.
#[derive(Clone, Copy, Debug)]
pub struct Accuracy;

/// The share of rows for which fewer than this many other classes score at least as high as the
/// right one. It takes scores `[rows, classes]` and class numbers `[rows]`.
#[derive(Clone, Copy, Debug)]
pub struct TopK(pub i64);

impl Metric for Accuracy {
    fn measure(&self, scores: &Tensor, target: &Tensor) -> Result<Vec<f64>> {
        let right = match scores.size()[..] {
            [_, 2..=i64::MAX] => {
                pairs(&scores.f_argmax(1, false)?, target)?.filter(|(best, class)| best == class).count()
            }
            _ => pairs(scores, target)?
                .filter(|&(logit, target)| if target > 0.5 { logit > 0.0 } else { logit <= 0.0 })
                .count(),
        };
        Ok(vec![right as f64, target.numel() as f64])
    }

    fn value(&self, total: &[f64]) -> f64 {
        total[0] / total[1]
    }
}

impl Metric for TopK {
    fn measure(&self, scores: &Tensor, classes: &Tensor) -> Result<Vec<f64>> {
        if scores.dim() != 2 || classes.size() != scores.size()[..1] {
            return Err(misfit(scores, classes));
        }
        // Counting the lower ones gives no credit for ties, or for a score that is not a number.
        let own = scores.f_gather(1, &classes.f_unsqueeze(1)?, false)?;
        let lower = scores.f_lt_tensor(&own)?.f_sum_dim_intlist(1, false, Kind::Int64)?;
        let right = lower.f_ge(scores.size()[1] - self.0)?.f_sum(Kind::Double)?;
        Ok(vec![right.f_double_value(&[])?, classes.numel() as f64])
    }

    fn value(&self, total: &[f64]) -> f64 {
        Accuracy.value(total)
    }
}
