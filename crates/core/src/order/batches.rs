//! How positions in an epoch become batches, micro-batches and workers' shares.

use std::ops::Range;

/// The sizes that cut an epoch.
#[derive(Clone, Copy, Debug)]
pub struct BatchLayout {
    pub batch_rows: u64,
    pub micro_batches: u64,
    pub workers: u64,
}

/// Where part `index` starts when `total` is cut into `parts` of nearly equal size.
#[inline]
fn edge(total: u64, parts: u64, index: u64) -> u64 {
    (total * index).div_ceil(parts)
}

impl BatchLayout {
    /// The rows of a micro-batch within a batch of `rows`. It is empty if the batch is too short.
    #[inline]
    pub fn micro_batch(&self, rows: u64, index: u64) -> Range<u64> {
        edge(rows, self.micro_batches, index)..edge(rows, self.micro_batches, index + 1)
    }

    /// The micro-batch that holds `row` of a batch of `rows`.
    #[inline]
    pub fn micro_batch_of(&self, rows: u64, row: u64) -> u64 {
        row * self.micro_batches / rows
    }

    /// The worker that trains a micro-batch. Each worker's micro-batches are neighbours.
    #[inline]
    pub fn worker_of(&self, micro_batch: u64) -> usize {
        (micro_batch * self.workers / self.micro_batches) as usize
    }

    /// The rows of a full batch that `worker` trains.
    pub fn worker_rows(&self, worker: usize) -> Range<u64> {
        let start = |worker: u64| {
            edge(self.batch_rows, self.micro_batches, edge(self.micro_batches, self.workers, worker))
        };
        start(worker as u64)..start(worker as u64 + 1)
    }

    /// How many of the epoch's positions before `position` fall in `share`, if batches are full.
    #[inline]
    pub fn index_in(&self, share: &Range<u64>, position: u64) -> u64 {
        let (batches, row) = (position / self.batch_rows, position % self.batch_rows);
        batches * (share.end - share.start) + row.clamp(share.start, share.end) - share.start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_view_of_the_cut_agrees_with_counting() {
        for (batch_rows, micro_batches, workers) in
            (1..12).flat_map(|b| (1..9).flat_map(move |m| (1..7).map(move |w| (b, m, w))))
        {
            let cut = BatchLayout { batch_rows, micro_batches, workers };
            let mut seen = vec![0; workers as usize];
            for position in 0..3 * batch_rows {
                let row = position % batch_rows;
                let micro_batch = cut.micro_batch_of(batch_rows, row);
                let worker = cut.worker_of(micro_batch);
                assert!(cut.micro_batch(batch_rows, micro_batch).contains(&row), "{cut:?}");
                assert!(cut.worker_rows(worker).contains(&row), "{cut:?}");
                assert_eq!(cut.index_in(&cut.worker_rows(worker), position), seen[worker], "{cut:?}");
                seen[worker] += 1;
            }
        }
    }
}
