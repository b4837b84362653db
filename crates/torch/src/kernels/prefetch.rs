//! Fetches the next operands into the cache while a kernel computes.
//!
//! A core has few misses under way at once, so a burst of prefetches stalls its other loads. The kernels therefore
//! spread them over their arithmetic, a line at a time.

use crate::flat::ALIGNMENT;
use crate::matrix::Matrix;

const LINE_BYTES: usize = ALIGNMENT * size_of::<f32>();

/// The cache lines that will be needed, the most urgent first.
#[derive(Default)]
pub(super) struct Prefetcher {
    /// The next block of the right side.
    pub(super) soon: Lines,
    /// Larger operands, which get what time is left.
    pub(super) later: [Lines; 2],
}

impl Prefetcher {
    /// Hands out the next `count` lines, or as many as are left.
    #[inline(always)]
    pub(super) fn take(&mut self, mut count: usize, mut each: impl FnMut(Run)) {
        let [first, second] = &mut self.later;
        for lines in [&mut self.soon, first, second] {
            while count > 0 && lines.rows_left > 0 {
                let run = lines.take(count);
                count -= run.count;
                each(run);
            }
        }
    }
}

/// Consecutive cache lines.
pub(super) struct Run {
    start: usize,
    count: usize,
}

impl Run {
    #[inline(always)]
    pub(super) fn addresses(self) -> impl Iterator<Item = *const f32> {
        (0..self.count).map(move |line| std::ptr::without_provenance(self.start + line * LINE_BYTES))
    }
}

/// The cache lines of a matrix. The addresses are never read, so they may outlive it.
#[derive(Default)]
pub(super) struct Lines {
    /// The address of the current row, and the distance to the next in bytes.
    row: usize,
    stride: usize,
    lines_per_row: usize,
    /// The lines of the current row that have been taken.
    taken: usize,
    rows_left: usize,
}

impl Lines {
    pub(super) fn of(matrix: Matrix) -> Self {
        let matrix = if matrix.strides[1] == 1 { matrix } else { matrix.transposed() };
        Self {
            row: matrix.values.as_ptr().addr(),
            taken: 0,
            lines_per_row: matrix.columns().div_ceil(ALIGNMENT),
            stride: matrix.strides[0] * size_of::<f32>(),
            rows_left: matrix.rows(),
        }
    }

    pub(super) fn of_slice(values: &[f32]) -> Self {
        Self::of(Matrix { values, shape: [1, values.len()], strides: [0, 1] })
    }

    #[inline(always)]
    fn take(&mut self, most: usize) -> Run {
        let run = Run {
            start: self.row + self.taken * LINE_BYTES,
            count: most.min(self.lines_per_row - self.taken),
        };
        self.taken += run.count;
        if self.taken == self.lines_per_row {
            self.row += self.stride;
            self.taken = 0;
            self.rows_left -= 1;
        }
        run
    }
}
