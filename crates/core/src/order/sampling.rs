//! Sampling by weight.
//!
//! An epoch's draws are dealt to the blocks, and each block's to its rows, by systematic sampling. So the total is
//! exact, and each count is its expectation rounded up or down.

use super::Key;

/// Deals `draws` to items in proportion to their weights. If all of those are 0, they count as equal.
pub fn deal_draws(key: Key, weights: &[f64], draws: u64) -> Vec<u64> {
    // In their own order, items of a regular pattern could all be hit or all be missed.
    let order = key.named("order").permutation(weights.len() as u32);
    let is_uniform = weights.iter().all(|&weight| weight == 0.0);
    let weight = |item: u32| if is_uniform { 1.0 } else { weights[item as usize] };
    let total: f64 = order.iter().map(|&item| weight(item)).sum();
    let offset = key.named("offset").rng().uniform();

    let mut counts = vec![0; weights.len()];
    let mut sum = 0.0;
    let mut dealt = 0;
    for item in order {
        sum += weight(item);
        let end =
            if sum == total { draws } else { ((sum / total * draws as f64 + offset) as u64).min(draws) };
        counts[item as usize] = end - dealt;
        dealt = end;
    }
    counts
}

/// Some of a block's draws. Taking every so many puts the repeats of a row into different slices.
#[derive(Clone, Copy, Debug)]
pub struct DrawSlice {
    /// The draws of the whole block.
    pub draws: u64,
    pub index: u64,
    pub slices: u64,
}

impl DrawSlice {
    /// Cuts a block's draws into slices of at most `most`.
    pub fn all(draws: u64, most: u64) -> impl Iterator<Item = Self> {
        let slices = draws.div_ceil(most);
        (0..slices).map(move |index| Self { draws, index, slices })
    }

    pub fn size(self) -> u64 {
        (self.draws - self.index).div_ceil(self.slices)
    }

    /// Returns each draw's row, and how often the block's draws have had that row before.
    pub fn rows(self, key: Key, weights: &[f64]) -> Vec<(usize, u32)> {
        let mut rows = Vec::with_capacity(self.size() as usize);
        let mut next = self.index;
        let mut start = 0;
        for (row, count) in deal_draws(key, weights, self.draws).into_iter().enumerate() {
            while next < start + count {
                rows.push((row, (next - start) as u32));
                next += self.slices;
            }
            start += count;
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_count_is_its_expectation_rounded_and_right_on_average() {
        let weights = [0.0, 0.3, 5.0, 1e-3, 0.0, 2.2, 1.0];
        let expected = weights.map(|weight| 20.0 * weight / weights.iter().sum::<f64>());
        let mut means = [0.0; 7];
        for epoch in 0..4000 {
            let counts = deal_draws(Key::new(epoch), &weights, 20);
            assert_eq!(counts.iter().sum::<u64>(), 20);
            for ((count, expected), mean) in counts.into_iter().zip(expected).zip(&mut means) {
                assert!(
                    (expected.floor()..=expected.ceil()).contains(&(count as f64)),
                    "{count} for {expected}"
                );
                *mean += count as f64 / 4000.0;
            }
        }
        assert!(
            means.iter().zip(expected).all(|(mean, expected)| (mean - expected).abs() < 0.03),
            "{means:?}"
        );
    }

    #[test]
    fn the_slices_have_every_draw_once() {
        let slices =
            DrawSlice::all(12, 5).map(|slice| (slice.size(), slice.rows(Key::new(0), &[1.0, 0.0, 3.0])));
        let (sizes, rows): (Vec<_>, Vec<_>) = slices.unzip();
        assert_eq!(sizes, [4; 3]);
        assert_eq!(rows[1], [(0, 1), (2, 1), (2, 4), (2, 7)]);
        let mut rows = rows.concat();
        rows.sort_unstable();
        assert!(
            rows.into_iter().eq((0..3).map(|repeat| (0, repeat)).chain((0..9).map(|repeat| (2, repeat))))
        );
    }
}
