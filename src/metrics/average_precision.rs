//! The mean average precision of rankings.

use tch::Tensor;

use super::metric::Metric;
use super::pairs::binary_pairs;
use crate::{Error, Result};

/// MAP at `k`, as TensorFlow's `average_precision_at_k`. Feed it with
/// [`Meter::update_by`](crate::nn::Meter::update_by): one score a row, targets of 0 and 1, and the column of the groups.
///
/// Each group's rows are ranked by falling score, wherever in the data they lie, and a tie goes to the
/// earlier row. A group with one relevant row at place `r` scores `1/r`, and one with none is left out.
/// It is exact, so it keeps 24 bytes for each row.
#[derive(Clone, Copy, Debug)]
#[doc(alias("MAP", "average_precision_at_k"))]
pub struct MeanAveragePrecision(usize);

impl MeanAveragePrecision {
    /// Creates the metric over the first `k` places of each ranking.
    pub const fn new(k: usize) -> Self {
        Self(k)
    }
}

impl Metric for MeanAveragePrecision {
    fn measure(&self, _: &Tensor, _: &Tensor) -> Result<Vec<f64>> {
        Err(Error::user("it ranks rows within groups; feed it with Meter::update_by"))
    }

    fn measure_by(&self, scores: &Tensor, target: &Tensor, groups: &[u64]) -> Result<Vec<f64>> {
        let pairs = binary_pairs(scores, target)?;
        if pairs.len() != groups.len() || self.0 == 0 {
            return Err(Error::user(format!(
                "it has {} scores for {} rows, and {} places; give one score a row, and at least one place",
                pairs.len(),
                groups.len(),
                self.0
            )));
        }
        // A group's 64 bits and the target do not fit one `f64`, so they are spread over two.
        let row = |((score, target), group): ((f64, f64), &u64)| {
            [(group >> 32) as f64, 2.0 * f64::from(*group as u32) + target, score + 0.0]
        };
        Ok(pairs.into_iter().zip(groups).flat_map(row).collect())
    }

    fn merge(&self, total: &mut Vec<f64>, state: &[f64]) {
        total.extend(state);
    }

    fn value(&self, total: &[f64]) -> f64 {
        let row = |&[high, low, score]: &[f64; 3]| {
            ((high as u64) << 32 | (low as u64) >> 1, score, low as u64 & 1 == 1)
        };
        let mut rows: Vec<_> = total.as_chunks().0.iter().map(row).collect();
        if rows.iter().any(|(_, score, _)| score.is_nan()) {
            return f64::NAN;
        }
        rows.sort_by(|left, right| left.0.cmp(&right.0).then(right.1.total_cmp(&left.1)));
        let mut sum = 0.0;
        let mut groups = 0.0;
        for ranked in rows.chunk_by(|left, right| left.0 == right.0) {
            let places =
                (1..).zip(ranked).filter(|(_, (.., is_relevant))| *is_relevant).map(|(place, _)| place);
            let relevant = places.clone().count();
            if relevant > 0 {
                let hits = (1..).zip(places.take_while(|&place| place <= self.0));
                sum += hits.map(|(hit, place)| f64::from(hit) / place as f64).sum::<f64>()
                    / relevant.min(self.0) as f64;
                groups += 1.0;
            }
        }
        sum / groups
    }
}
