//! How positions in an epoch become batches, micro-batches and each worker's rows.

use std::ops::Range;

/// The sizes that divide an epoch into batches, micro-batches and workers' rows.
#[derive(Clone, Copy, Debug)]
pub struct BatchLayout {
    pub batch_rows: u64,
    pub micro_batches: u64,
    pub workers: u64,
}

/// Returns where part `index` starts when `total` is cut into `parts` of nearly equal size.
#[inline]
fn edge(total: u64, parts: u64, index: u64) -> u64 {
    (total * index).div_ceil(parts)
}

impl BatchLayout {
    /// Returns the rows of a micro-batch within a batch of `rows`. The range is empty if the batch is too
    /// short.
    #[inline]
    pub fn micro_batch(&self, rows: u64, index: u64) -> Range<u64> {
        edge(rows, self.micro_batches, index)..edge(rows, self.micro_batches, index + 1)
    }

    /// Returns the micro-batch that holds `row` of a batch of `rows`.
    #[inline]
    pub fn micro_batch_of(&self, rows: u64, row: u64) -> u64 {
        row * self.micro_batches / rows
    }

    /// Returns the worker that trains a micro-batch. Each worker's micro-batches are neighbours.
    #[inline]
    pub fn worker_of(&self, micro_batch: u64) -> usize {
        (micro_batch * self.workers / self.micro_batches) as usize
    }

    /// Returns the rows of a full batch that `worker` trains.
    pub fn worker_rows(&self, worker: usize) -> Range<u64> {
        let start = |worker: u64| {
            edge(self.batch_rows, self.micro_batches, edge(self.micro_batches, self.workers, worker))
        };
        start(worker as u64)..start(worker as u64 + 1)
    }

    /// Counts the epoch's positions before `position` that fall in `rows` of their batch, if batches are
    /// full.
    #[inline]
    pub fn index_in(&self, rows: &Range<u64>, position: u64) -> u64 {
        let batches = position / self.batch_rows;
        let row = position % self.batch_rows;
        batches * (rows.end - rows.start) + row.clamp(rows.start, rows.end) - rows.start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_view_of_the_layout_agrees_with_counting() {
        for (batch_rows, micro_batches, workers) in
            (1..12).flat_map(|b| (1..9).flat_map(move |m| (1..7).map(move |w| (b, m, w))))
        {
            let layout = BatchLayout { batch_rows, micro_batches, workers };
            let mut seen = vec![0; workers as usize];
            for position in 0..3 * batch_rows {
                let row = position % batch_rows;
                let micro_batch = layout.micro_batch_of(batch_rows, row);
                let worker = layout.worker_of(micro_batch);
                assert!(layout.micro_batch(batch_rows, micro_batch).contains(&row), "{layout:?}");
                assert!(layout.worker_rows(worker).contains(&row), "{layout:?}");
                assert_eq!(
                    layout.index_in(&layout.worker_rows(worker), position),
                    seen[worker],
                    "{layout:?}"
                );
                seen[worker] += 1;
            }
        }
    }
}
