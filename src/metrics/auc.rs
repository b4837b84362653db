//! The area under the ROC curve.

use tch::Tensor;

use super::metric::Metric;
use super::pairs::binary_pairs;
use crate::Result;

/// The area under the ROC curve: the chance that a positive row scores above a negative one, with a tie
/// counting as half.
///
/// It takes one score a row, with targets of 0 and 1. It is exact, so it keeps 16 bytes for each row.
#[derive(Clone, Copy, Debug)]
#[doc(alias("AUROC", "roc_auc_score"))]
pub struct Auc;

impl Metric for Auc {
    fn measure(&self, scores: &Tensor, target: &Tensor) -> Result<Vec<f64>> {
        Ok(binary_pairs(scores, target)?.into_iter().flat_map(<[f64; 2]>::from).collect())
    }

    fn merge(&self, total: &mut Vec<f64>, state: &[f64]) {
        total.extend(state);
    }

    fn value(&self, total: &[f64]) -> f64 {
        let mut rows = total.as_chunks::<2>().0.to_vec();
        if rows.as_flattened().iter().any(|value| value.is_nan()) {
            return f64::NAN;
        }
        rows.sort_unstable_by(|left, right| left[0].total_cmp(&right[0]));
        let mut positives = 0.0;
        let mut negatives = 0.0;
        let mut wins = 0.0;
        for tied in rows.chunk_by(|left, right| left[0] == right[0]) {
            let positive = tied.iter().filter(|[_, target]| *target > 0.5).count() as f64;
            let negative = tied.len() as f64 - positive;
            wins += positive * (negatives + negative / 2.0);
            positives += positive;
            negatives += negative;
        }
        wins / (positives * negatives)
    }
}
