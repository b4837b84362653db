//! How positions in an epoch become batches, micro-batches and each worker's rows.

use std::cmp::Reverse;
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

/// Sorts a batch's rows by falling length, and cuts them into micro-batches that cost about the same once padded.
/// Returns each row's micro-batch and its place in the sorted batch.
pub fn cut_by_length(lengths: &[u64], micro_batches: u64) -> Vec<(u64, u64)> {
    let mut order: Vec<_> = (0..lengths.len()).collect();
    order.sort_by_key(|&row| Reverse(lengths[row]));
    let sorted: Vec<_> = order.iter().map(|&row| lengths[row]).collect();
    let mut parts = Vec::with_capacity(sorted.len());
    bisect(&sorted, 0..micro_batches, &mut parts);
    let mut places = vec![(0, 0); lengths.len()];
    for (place, (row, part)) in (0..).zip(order.into_iter().zip(parts)) {
        places[row] = (part, place);
    }
    places
}

/// Halving keeps neighbouring micro-batches in balance too, and those go to one worker.
fn bisect(sorted: &[u64], micro_batches: Range<u64>, parts: &mut Vec<u64>) {
    let Range { start, end } = micro_batches;
    if end - start == 1 || sorted.len() < 2 {
        return parts.extend(sorted.iter().map(|_| start));
    }
    let middle = start + (end - start).div_ceil(2);
    // Each further cut is taken to remove its share of the padding.
    let cost = |rows: &[u64], tokens: u64, count: u64| {
        let padding = rows[0] * rows.len() as u64 - tokens;
        (tokens as f64 + padding as f64 / count as f64) / count as f64
    };
    let total: u64 = sorted.iter().sum();
    let mut before = 0;
    let costs = (1..sorted.len()).map(|cut| {
        before += sorted[cut - 1];
        let left = cost(&sorted[..cut], before, middle - start);
        (cut, left.max(cost(&sorted[cut..], total - before, end - middle)))
    });
    let (cut, _) = costs.min_by(|left, right| left.1.total_cmp(&right.1)).expect("there are two rows");
    bisect(&sorted[..cut], start..middle, parts);
    bisect(&sorted[cut..], middle..end, parts);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_of_like_length_share_a_micro_batch() {
        let places = cut_by_length(&[2, 12, 2, 6, 2, 2, 6, 2, 2], 3);
        assert_eq!(places, [(2, 3), (0, 0), (2, 4), (1, 1), (2, 5), (2, 6), (1, 2), (2, 7), (2, 8)]);
        assert_eq!(cut_by_length(&[5, 7], 8), [(4, 1), (0, 0)]);
    }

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
