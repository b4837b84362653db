//! Where the time of some epochs went, and what to do about it.

use crate::state::Usage;

/// A worker that computes this much longer than the mean is what the others wait for.
const STRAGGLING: f64 = 1.2;
/// With fewer steps, or fewer seconds above the mean, a cold start or another program could explain that.
const SIGNIFICANT_STEPS: u64 = 20;
const SIGNIFICANT_SECONDS: f64 = 0.5;

/// Each worker's seconds, in the order of [`Usage::times`].
#[derive(Default)]
pub(super) struct TimeSplit(Vec<[f64; 4]>);

impl TimeSplit {
    pub(super) fn of(workers: &[Usage]) -> Self {
        let mut split = Self::default();
        split.add(workers);
        split
    }

    pub(super) fn add(&mut self, workers: &[Usage]) {
        self.0.resize(workers.len(), [0.0; 4]);
        for (totals, usage) in self.0.iter_mut().zip(workers) {
            totals.iter_mut().zip(usage.times()).for_each(|(total, (_, seconds))| *total += seconds);
        }
    }

    /// Returns the mean of each time over the workers.
    pub(super) fn means(&self) -> [(&'static str, f64); 4] {
        let names = Usage::default().times();
        std::array::from_fn(|at| {
            (names[at].0, self.0.iter().map(|own| own[at]).sum::<f64>() / self.0.len() as f64)
        })
    }

    /// Names the bottleneck. Returns `None` if no step was taken.
    pub(super) fn verdict(&self, steps: u64) -> Option<String> {
        let means = self.means();
        let whole =
            Some(means.iter().map(|(_, seconds)| seconds).sum::<f64>()).filter(|&whole| whole > 0.0)?;
        let percentages =
            means.map(|(name, seconds)| format!("{name} {:.0}%", 100.0 * seconds / whole)).join(", ");
        let (slowest, own) =
            self.0.iter().enumerate().max_by(|left, right| left.1[1].total_cmp(&right.1[1]))?;
        let [_, (_, compute), (_, communication), _] = means;
        let excess = own[1] - compute;
        let straggles = own[1] > STRAGGLING * compute && excess > communication / 2.0;
        let bottleneck = match means.iter().max_by(|left, right| left.1.total_cmp(&right.1))?.0 {
            "data" => "data: look at the stages, --cache-mb and the free cores, and raise --readers if they wait for a disk or a network".to_owned(),
            "other" => "what lies outside the steps: the start, callbacks and checkpoints".to_owned(),
            _ if straggles && (steps < SIGNIFICANT_STEPS || excess < SIGNIFICANT_SECONDS) => {
                "not clear from so short a run".to_owned()
            }
            _ if straggles => {
                format!(
                    "worker {slowest}, which computes {:.1} times as long as the mean: look at its host and its share of the rows",
                    own[1] / compute
                )
            }
            "compute" => "compute".to_owned(),
            _ => "communication: take larger batches, or fewer processes with more workers each".to_owned(),
        };
        Some(format!("time: {percentages}; the bottleneck is {bottleneck}"))
    }
}
