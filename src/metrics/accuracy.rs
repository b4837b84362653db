//! The fraction of rows that are classified correctly.

use tch::{Kind, Tensor};

use super::metric::Metric;
use super::pairs::{binary_pairs, pairs, shape_mismatch};
use crate::{Error, Result};

/// The fraction of rows whose highest score is the right class's. It takes scores `[rows, classes]` with
/// class numbers `[rows]`; the first of equal scores wins.
#[derive(Clone, Copy, Debug)]
pub struct Accuracy;

/// The accuracy over two classes. It takes one score for each target of 0 or 1, and counts a score above its
/// threshold as a 1.
#[derive(Clone, Copy, Debug)]
pub struct BinaryAccuracy(f64);

impl BinaryAccuracy {
    /// A threshold of 0, for scores before a sigmoid.
    pub const LOGITS: Self = Self(0.0);
    /// A threshold of 0.5, for scores after a sigmoid.
    pub const PROBABILITIES: Self = Self(0.5);

    /// Creates the metric with a threshold of your own.
    pub const fn new(threshold: f64) -> Self {
        Self(threshold)
    }
}

impl Metric for BinaryAccuracy {
    fn measure(&self, scores: &Tensor, target: &Tensor) -> Result<Vec<f64>> {
        let is_right =
            |&(score, target): &(f64, f64)| if target == 1.0 { score > self.0 } else { score <= self.0 };
        Ok(vec![
            binary_pairs(scores, target)?.into_iter().filter(is_right).count() as f64,
            target.numel() as f64,
        ])
    }

    fn value(&self, total: &[f64]) -> f64 {
        Accuracy.value(total)
    }
}

/// The fraction of rows for which fewer than `k` other classes score at least as high as the
/// right one. It takes scores `[rows, classes]` and class numbers `[rows]`.
#[derive(Clone, Copy, Debug)]
#[doc(alias("top_k_accuracy", "TopKCategoricalAccuracy"))]
pub struct TopK(i64);

impl TopK {
    /// Creates the metric. `k` must be 1 or more.
    pub const fn new(k: i64) -> Self {
        Self(k)
    }
}

impl Metric for Accuracy {
    fn measure(&self, scores: &Tensor, target: &Tensor) -> Result<Vec<f64>> {
        if !matches!(scores.size()[..], [_, 2..=i64::MAX]) {
            let advice = match scores.dim() {
                0..=2 => "for one score a row use BinaryAccuracy",
                _ => "for tokens, give it those that the mask keeps, as `scores.index(&[Some(&mask)])`",
            };
            return Err(Error::user(format!(
                "Accuracy takes [rows, classes], and got {:?}; {advice}",
                scores.size()
            )));
        }
        let right = pairs(&scores.f_argmax(1, false)?, target)?.filter(|(best, class)| best == class).count();
        Ok(vec![right as f64, target.numel() as f64])
    }

    fn value(&self, total: &[f64]) -> f64 {
        total[0] / total[1]
    }
}

impl Metric for TopK {
    fn measure(&self, scores: &Tensor, classes: &Tensor) -> Result<Vec<f64>> {
        if self.0 < 1 {
            return Err(Error::user(format!("TopK has a k of {}; choose 1 or more", self.0)));
        }
        if scores.dim() != 2 || classes.size() != scores.size()[..1] {
            return Err(shape_mismatch(scores, classes));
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
