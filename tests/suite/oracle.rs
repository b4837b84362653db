//! The order of samples as a plain sequential loop, written from docs/guarantees.md. It shares no
//! code with the library.

use twox_hash::XxHash3_64;

const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;

fn mix(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}

fn permutation(len: usize, seed: u64, purpose: &str, coordinates: &[u64]) -> Vec<usize> {
    let mut state = 0;
    for coordinate in [seed, XxHash3_64::oneshot(purpose.as_bytes())].iter().chain(coordinates) {
        state = mix(state ^ mix(coordinate.wrapping_add(GOLDEN)));
    }
    let mut items: Vec<_> = (0..len).collect();
    for last in (1..len).rev() {
        state = state.wrapping_add(GOLDEN);
        items.swap(last, ((mix(state) as u128 * (last as u128 + 1)) >> 64) as usize);
    }
    items
}

#[derive(Clone, Debug)]
pub struct Job {
    pub files: Vec<i64>,
    pub group_rows: usize,
    pub seed: u64,
    pub epochs: u64,
    pub batch: usize,
    pub buffer: usize,
    /// Filters before the shuffle, before `batch` and after it.
    pub filters: [Filter; 3],
}

/// Keeps the values whose quotient by `run` is a multiple of `every`.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    pub run: i64,
    pub every: i64,
}

impl Filter {
    pub const NONE: Self = Self { run: 1, every: 1 };

    pub fn keeps(self, value: i64) -> bool {
        value / self.run % self.every == 0
    }
}

impl Job {
    /// Each step's epoch and its samples in order.
    pub fn steps(&self) -> Vec<(u64, Vec<i64>)> {
        self.steps_keeping(|_, _| true)
    }

    /// `keep` gets the epoch and each value, as an operator before the shuffle does.
    pub fn steps_keeping(&self, mut keep: impl FnMut(u64, i64) -> bool) -> Vec<(u64, Vec<i64>)> {
        let mut steps = Vec::new();
        for epoch in 0..self.epochs {
            let mut order = Vec::new();
            for (number, mut window) in self.windows(epoch).into_iter().enumerate() {
                window.retain(|&value| self.filters[0].keeps(value) && keep(epoch, value));
                let mut shuffled = window.clone();
                if self.buffer > 0 {
                    let positions = permutation(window.len(), self.seed, "rows", &[epoch, number as u64]);
                    positions
                        .into_iter()
                        .zip(window)
                        .for_each(|(position, value)| shuffled[position] = value);
                }
                order.extend(shuffled.into_iter().filter(|&value| self.filters[1].keeps(value)));
            }
            for batch in order.chunks(self.batch) {
                steps.push((
                    epoch,
                    batch.iter().copied().filter(|&value| self.filters[2].keeps(value)).collect(),
                ));
            }
        }
        steps.retain(|(_, batch): &(u64, Vec<i64>)| !batch.is_empty());
        steps
    }

    fn windows(&self, epoch: u64) -> Vec<Vec<i64>> {
        let mut blocks = Vec::new();
        let mut rows = 0;
        for size in &self.files {
            blocks
                .extend((rows..rows + size).collect::<Vec<_>>().chunks(self.group_rows).map(<[i64]>::to_vec));
            rows += size;
        }
        if self.buffer == 0 {
            return blocks;
        }
        let mut windows = Vec::<Vec<i64>>::new();
        let mut left = rows as usize;
        let mut share = 0;
        for block in
            permutation(blocks.len(), self.seed, "blocks", &[epoch]).into_iter().map(|at| &blocks[at])
        {
            match windows.last_mut() {
                Some(open) if open.len() < share && open.len() + block.len() <= self.buffer => {
                    open.extend(block)
                }
                _ => {
                    share = left.div_ceil(left.div_ceil(self.buffer));
                    windows.push(block.clone());
                }
            }
            left -= block.len();
        }
        windows.iter_mut().for_each(|window| window.sort_unstable());
        windows
    }
}
