//! A run's time, summed over the epochs that can be compared.

use super::html::span;
use super::logs::{EpochLine, Split};

impl Split {
    pub(super) fn parts(&self) -> [f64; 4] {
        [self.compute, self.data, self.communication, self.other]
    }

    pub(super) fn total(&self) -> f64 {
        self.parts().iter().sum()
    }

    fn add(&mut self, more: &Self) {
        self.data += more.data;
        self.compute += more.compute;
        self.communication += more.communication;
        self.other += more.other;
        self.bytes_sent = self.bytes_sent.saturating_add(more.bytes_sent);
        self.messages_sent = self.messages_sent.saturating_add(more.messages_sent);
    }
}

/// The sums over a run's last complete epochs that have one phase and one number of workers.
///
/// A mean over different data or different clusters would be the speed of neither.
#[derive(Default)]
pub(super) struct Timing {
    phase: u64,
    first_epoch: u64,
    last_epoch: u64,
    rows: f64,
    seconds: f64,
    pub(super) mean: Split,
    pub(super) workers: Vec<Split>,
}

impl Timing {
    pub(super) fn add(so_far: &mut Option<Self>, line: &EpochLine) {
        so_far.take_if(|timing| timing.phase != line.phase || timing.workers.len() != line.workers.len());
        let timing = so_far.get_or_insert_with(|| Self {
            phase: line.phase,
            first_epoch: line.epoch,
            workers: vec![Split::default(); line.workers.len()],
            ..Self::default()
        });
        timing.last_epoch = line.epoch;
        timing.rows += line.rows as f64;
        timing.seconds += line.seconds;
        timing.mean.add(&line.time.unwrap_or_default());
        timing.workers.iter_mut().zip(&line.workers).for_each(|(sum, more)| sum.add(more));
    }

    pub(super) fn rows_per_second(&self) -> Option<f64> {
        (self.rows > 0.0 && self.seconds > 0.0).then(|| self.rows / self.seconds)
    }

    pub(super) fn epochs(&self) -> String {
        let noun = if self.first_epoch == self.last_epoch { "epoch" } else { "epochs" };
        format!("{noun} {}", span(self.first_epoch, self.last_epoch))
    }
}
