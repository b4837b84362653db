//! The inner loop of every dense product: a tile of the result stays in registers while its terms are added.
//!
//! Rows and terms are given as offsets, so one loop serves matrices in any layout and convolutions.

use std::hint::black_box;
use std::ops::Range;

use super::cpu::{Cpu, dispatch};
use super::prefetch::Prefetcher;
use super::vector::Vector;
use crate::flat::ALIGNMENT;
use crate::matrix::{Matrix, Write};

/// A tile fetches one cache line for so many multiply-adds of vectors, which is about what memory can deliver.
const MULTIPLY_ADDS_PER_LINE: usize = 48;

/// The terms of each sum. Each has its offset from the start of a left row, and from that of a right panel.
pub(super) struct Terms {
    offsets: Vec<[usize; 2]>,
    highest: [usize; 2],
}

impl Terms {
    pub(super) fn new(offsets: Vec<[usize; 2]>) -> Self {
        let highest = offsets.iter().fold([0, 0], |[left, right], one| [left.max(one[0]), right.max(one[1])]);
        Self { offsets, highest }
    }

    pub(super) fn strided(count: usize, strides: [usize; 2]) -> Self {
        Self {
            offsets: strided(count, strides),
            highest: strides.map(|stride| stride * count.saturating_sub(1)),
        }
    }
}

/// Returns the first `count` multiples of two strides.
pub(super) fn strided(count: usize, [first, second]: [usize; 2]) -> Vec<[usize; 2]> {
    (0..count).map(|at| [at * first, at * second]).collect()
}

/// The right side, in panels of [`panel_width`] columns that start `stride` apart. Whole vectors are read from it.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    pub(super) values: &'a [f32],
    pub(super) columns: usize,
    pub(super) stride: usize,
}

/// Returns the columns in a tile, six rows of which fill three quarters of the registers.
pub(super) fn panel_width(cpu: Cpu) -> usize {
    if cpu.has_avx512() { 64 } else { 16 }
}

/// Returns the floats in a row of a panel, for a right side of so many columns in all.
pub(super) fn packed_width(cpu: Cpu, columns: usize) -> usize {
    panel_width(cpu).min(columns.next_multiple_of(cpu.lanes()))
}

/// Where a product goes.
pub(super) struct Output<'a> {
    pub(super) values: &'a mut [f32],
    pub(super) write: Write<'a>,
    /// Whether it is in the cache already, so that fetching it ahead would only cost time.
    pub(super) is_cached: bool,
}

/// Computes some rows of a product. Each of `rows` has its start in `left` and its start in `output`.
pub(super) fn multiply(
    cpu: Cpu,
    left: &[f32],
    rows: &[[usize; 2]],
    terms: &Terms,
    right: Panels,
    output: Output,
    prefetcher: &mut Prefetcher,
) {
    let width = panel_width(cpu);
    let Some(last_panel) = right.columns.div_ceil(width).checked_sub(1) else { return };
    let last_width = (right.columns - last_panel * width).next_multiple_of(cpu.lanes());
    let last_start = rows.iter().map(|[start, _]| *start).max();
    let fits = last_panel * right.stride + terms.highest[1] + last_width <= right.values.len()
        && (last_panel == 0 || right.stride >= width)
        && last_start.is_none_or(|start| start + terms.highest[0] < left.len());
    assert!(fits || terms.offsets.is_empty(), "every term lies within the operands");

    for panel in 0..=last_panel {
        let first = panel * width;
        let columns = width.min(right.columns - first);
        // Narrow tiles need more rows, to have enough sums under way at once.
        let height = if columns <= width / 2 { 8 } else { 6 };
        // The last rows go in tiles of 4 where that wastes less.
        let split = match rows.len() % height {
            rest @ (1 | 2) if height == 6 => rows.len().saturating_sub(rest + 6),
            rest @ 1..=4 => rows.len() - rest,
            _ => rows.len(),
        };
        for (height, wanted) in [(height, 0..split), (4, split..rows.len())] {
            if wanted.is_empty() {
                continue;
            }
            let tiles = Tiles {
                left,
                rows,
                wanted,
                terms: &terms.offsets,
                right: &right.values[panel * right.stride..],
                columns,
                output: Output {
                    values: &mut output.values[first..],
                    write: output.write.for_columns(first),
                    is_cached: output.is_cached,
                },
                prefetcher,
            };
            match (height, columns.div_ceil(cpu.lanes())) {
                (4, 1) => dispatch!(cpu, tiles.compute::<V, 4, 1>()),
                (4, 2) => dispatch!(cpu, tiles.compute::<V, 4, 2>()),
                (4, 3) => dispatch!(cpu, tiles.compute::<V, 4, 3>()),
                (4, _) => dispatch!(cpu, tiles.compute::<V, 4, 4>()),
                (6, 2) => dispatch!(cpu, tiles.compute::<V, 6, 2>()),
                (6, 3) => dispatch!(cpu, tiles.compute::<V, 6, 3>()),
                (6, _) => dispatch!(cpu, tiles.compute::<V, 6, 4>()),
                (_, 1) => dispatch!(cpu, tiles.compute::<V, 8, 1>()),
                (_, _) => dispatch!(cpu, tiles.compute::<V, 8, 2>()),
            }
        }
    }
}

/// Multiplies two small matrices without packing either. The rows of `right` must be readable up to a whole vector,
/// and those of the output start `stride` apart.
pub(super) fn multiply_unpacked(
    cpu: Cpu,
    left: Matrix,
    right: Matrix,
    output: Output,
    stride: usize,
    prefetcher: &mut Prefetcher,
) {
    assert!(right.strides[1] == 1 && left.columns() == right.rows());
    let terms = Terms::strided(left.columns(), [left.strides[1], right.strides[0]]);
    let right = Panels { values: right.values, columns: right.columns(), stride: panel_width(cpu) };
    let rows = strided(left.rows(), [left.strides[0], stride]);
    multiply(cpu, left.values, &rows, &terms, right, output, prefetcher);
}

/// The tiles of one panel. Only [`multiply`] makes this, after it has checked that the terms lie within `left` and
/// `right`.
struct Tiles<'a> {
    left: &'a [f32],
    rows: &'a [[usize; 2]],
    /// Those of `rows` that are computed.
    wanted: Range<usize>,
    terms: &'a [[usize; 2]],
    right: &'a [f32],
    columns: usize,
    output: Output<'a>,
    prefetcher: &'a mut Prefetcher,
}

#[expect(
    clippy::needless_range_loop,
    reason = "loops over constant ranges are unrolled, so the sums stay in registers"
)]
impl Tiles<'_> {
    #[inline(always)]
    fn compute<V: Vector, const HEIGHT: usize, const VECTORS: usize>(mut self) {
        let terms_per_line = MULTIPLY_ADDS_PER_LINE.div_ceil(HEIGHT * VECTORS);
        let most_lines = self.terms.len() / terms_per_line;
        let mut lines = Vec::new();
        let mut first = self.wanted.start;
        while first < self.wanted.end {
            let end = self.wanted.end.min(first + HEIGHT);
            lines.clear();
            if !self.output.is_cached {
                for [_, start] in self.rows[end..].iter().take(HEIGHT) {
                    let row = self.output.values.as_ptr().wrapping_add(*start);
                    let count = (VECTORS * V::LANES).div_ceil(ALIGNMENT);
                    lines.extend((0..count).map(|line| row.wrapping_add(line * ALIGNMENT)));
                }
            }
            self.prefetcher.take(most_lines.saturating_sub(lines.len()), |run| lines.extend(run.addresses()));
            let (spread, at_once) = lines.split_at(lines.len().min(most_lines));
            at_once.iter().for_each(|&line| V::prefetch(line));
            let rows = &self.rows[first..end];
            let sums = self.sums::<V, HEIGHT, VECTORS>(rows, spread, terms_per_line);
            self.write(rows, sums);
            first = end;
        }
    }

    /// Adds up one tile, and meanwhile fetches `lines`.
    #[inline(always)]
    fn sums<V: Vector, const HEIGHT: usize, const VECTORS: usize>(
        &self,
        rows: &[[usize; 2]],
        lines: &[*const f32],
        terms_per_line: usize,
    ) -> [[V; VECTORS]; HEIGHT] {
        // A tile with too few rows repeats its last.
        let mut left = [self.left.as_ptr(); HEIGHT];
        for row in 0..HEIGHT {
            left[row] = left[row].wrapping_add(rows[row.min(rows.len() - 1)][0]);
        }
        let mut sums = [[V::zero(); VECTORS]; HEIGHT];
        let (early, late) = self.terms.split_at(lines.len() * terms_per_line);
        for (terms, &line) in early.chunks_exact(terms_per_line).zip(lines) {
            V::prefetch(line);
            for &term in terms {
                self.add_term(left, term, &mut sums);
            }
        }
        for &term in late {
            self.add_term(left, term, &mut sums);
        }
        sums
    }

    #[inline(always)]
    fn add_term<V: Vector, const HEIGHT: usize, const VECTORS: usize>(
        &self,
        left: [*const f32; HEIGHT],
        [in_left, in_right]: [usize; 2],
        sums: &mut [[V; VECTORS]; HEIGHT],
    ) {
        let mut right = [V::zero(); VECTORS];
        for vector in 0..VECTORS {
            // SAFETY: `multiply` has checked it.
            right[vector] = unsafe { V::read(self.right.as_ptr().add(in_right + vector * V::LANES)) };
        }
        for row in 0..HEIGHT {
            // SAFETY: as above.
            let factor = V::splat(unsafe { *left[row].add(in_left) });
            for vector in 0..VECTORS {
                sums[row][vector] = factor.mul_add(right[vector], sums[row][vector]);
            }
        }
    }

    #[inline(always)]
    fn write<V: Vector, const HEIGHT: usize, const VECTORS: usize>(
        &mut self,
        rows: &[[usize; 2]],
        sums: [[V; VECTORS]; HEIGHT],
    ) {
        let Output { values, write, .. } = &mut self.output;
        if rows.len() == HEIGHT && self.columns == VECTORS * V::LANES {
            // Each loop is unrolled, which matters where a sum has few terms.
            macro_rules! write_all {
                ($write:expr) => {
                    for row in 0..HEIGHT {
                        write_row(&sums[row], &mut values[rows[row][1]..][..VECTORS * V::LANES], $write);
                    }
                };
            }
            match *write {
                Write::Set => write_all!(Write::Set),
                Write::Add => write_all!(Write::Add),
                Write::Bias(bias) => write_all!(Write::Bias(&bias[..VECTORS * V::LANES])),
            }
            return;
        }
        for (sums, [_, start]) in { sums }.iter().zip(rows) {
            write_row(sums, &mut values[*start..][..self.columns], *write);
        }
    }
}

/// Writes as many of the sums as `row` has room for.
#[inline(always)]
pub(super) fn write_row<V: Vector, const VECTORS: usize>(sums: &[V; VECTORS], row: &mut [f32], write: Write) {
    #[inline(always)]
    fn each<V: Vector>(sums: &[V], row: &mut [f32], write: Write) {
        for (at, (&sum, part)) in sums.iter().zip(row.chunks_mut(V::LANES)).enumerate() {
            match write {
                Write::Set => sum.store(part),
                Write::Bias(bias) => (sum + V::load(&bias[at * V::LANES..])).store(part),
                Write::Add => sum.add_to(part),
            }
        }
    }
    // With a known length, the usual case needs no checks.
    match row.get_mut(..VECTORS * V::LANES) {
        Some(whole) => each(sums, whole, write),
        None => each(sums, row, write),
    }
}

/// Runs nothing but independent fused multiply-adds, and returns the count of operations on floats. It returns `None`
/// where there are no kernels.
pub fn multiply_add_at_peak(rounds: u64) -> Option<u64> {
    #[inline(always)]
    fn run<V: Vector>(rounds: u64) -> u64 {
        let factor = V::splat(black_box(0.5));
        let mut sums = black_box([factor; 12]);
        for _ in 0..rounds {
            for sum in &mut sums {
                *sum = sum.mul_add(factor, factor);
            }
        }
        2 * rounds * (black_box(sums).len() * V::LANES) as u64
    }
    let cpu = Cpu::taking([])?;
    Some(dispatch!(cpu, run::<V>(rounds)))
}
