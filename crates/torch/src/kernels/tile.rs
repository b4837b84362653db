//! The inner loop of every dense product: a tile of the result stays in registers while its terms are added.
//!
//! Rows and terms are given as offsets, so one loop serves matrices in any layout and convolutions.

use std::hint::black_box;

use super::cpu::{Cpu, dispatch};
use super::vector::Vector;
use crate::matrix::{Matrix, Write};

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

/// Computes some rows of a product. Each of `rows` has its start in `left` and its start in `result`.
pub(super) fn multiply(
    cpu: Cpu,
    left: &[f32],
    rows: &[[usize; 2]],
    terms: &Terms,
    right: Panels,
    result: &mut [f32],
    write: Write,
) {
    let width = panel_width(cpu);
    let Some(last_panel) = right.columns.div_ceil(width).checked_sub(1) else { return };
    let last_width = (right.columns - last_panel * width).next_multiple_of(cpu.lanes());
    let fits = last_panel * right.stride + terms.highest[1] + last_width <= right.values.len()
        && (last_panel == 0 || right.stride >= width)
        && rows.iter().all(|[start, _]| start + terms.highest[0] < left.len());
    assert!(fits || terms.offsets.is_empty(), "every term lies within the operands");

    // Narrow tiles need more rows, to have enough sums under way at once.
    let full_height = if right.columns <= width / 2 { 8 } else { 6 };
    let mut rest = rows;
    while !rest.is_empty() {
        let height = if rest.len() <= 4 || (full_height == 6 && matches!(rest.len(), 7 | 8)) {
            4
        } else {
            full_height
        };
        let rows = rest.split_off(..height.min(rest.len())).expect("so many are left");
        for panel in 0..=last_panel {
            let first = panel * width;
            let columns = width.min(right.columns - first);
            let tile = Tile {
                left,
                rows,
                terms: &terms.offsets,
                right: &right.values[panel * right.stride..],
                result: &mut result[first..],
                columns,
                write: write.for_columns(first),
            };
            match (height, columns.div_ceil(cpu.lanes())) {
                (4, 1) => dispatch!(cpu, tile.compute::<V, 4, 1>()),
                (4, 2) => dispatch!(cpu, tile.compute::<V, 4, 2>()),
                (4, 3) => dispatch!(cpu, tile.compute::<V, 4, 3>()),
                (4, _) => dispatch!(cpu, tile.compute::<V, 4, 4>()),
                (6, 1) => dispatch!(cpu, tile.compute::<V, 6, 1>()),
                (6, 2) => dispatch!(cpu, tile.compute::<V, 6, 2>()),
                (6, 3) => dispatch!(cpu, tile.compute::<V, 6, 3>()),
                (6, _) => dispatch!(cpu, tile.compute::<V, 6, 4>()),
                (_, 1) => dispatch!(cpu, tile.compute::<V, 8, 1>()),
                (_, _) => dispatch!(cpu, tile.compute::<V, 8, 2>()),
            }
        }
    }
}

/// Multiplies two matrices where they lie. The rows of `right` must be readable up to a whole vector, and those of the
/// result start `stride` apart.
pub(super) fn multiply_in_place(
    cpu: Cpu,
    left: Matrix,
    right: Matrix,
    result: &mut [f32],
    stride: usize,
    write: Write,
) {
    assert!(right.strides[1] == 1 && left.columns() == right.rows());
    let terms = Terms::strided(left.columns(), [left.strides[1], right.strides[0]]);
    let right = Panels { values: right.values, columns: right.columns(), stride: panel_width(cpu) };
    multiply(
        cpu,
        left.values,
        &strided(left.rows(), [left.strides[0], stride]),
        &terms,
        right,
        result,
        write,
    );
}

/// Only [`multiply`] makes one, after it has checked that the terms lie within `left` and `right`.
struct Tile<'a> {
    left: &'a [f32],
    rows: &'a [[usize; 2]],
    terms: &'a [[usize; 2]],
    right: &'a [f32],
    result: &'a mut [f32],
    columns: usize,
    write: Write<'a>,
}

impl Tile<'_> {
    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "loops over constant ranges are unrolled, so the sums stay in registers"
    )]
    fn compute<V: Vector, const HEIGHT: usize, const VECTORS: usize>(self) {
        // A tile with too few rows repeats its last.
        let mut left = [self.left.as_ptr(); HEIGHT];
        for row in 0..HEIGHT {
            let [start, result] = self.rows[row.min(self.rows.len() - 1)];
            left[row] = left[row].wrapping_add(start);
            for vector in (0..VECTORS).filter(|_| !matches!(self.write, Write::Add)) {
                V::prefetch(self.result.as_ptr().wrapping_add(result + vector * V::LANES));
            }
        }
        let mut sums = [[V::zero(); VECTORS]; HEIGHT];
        for &[in_left, in_right] in self.terms {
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
        if self.rows.len() == HEIGHT && self.columns == VECTORS * V::LANES {
            // Each loop is unrolled, which matters where a sum has few terms.
            macro_rules! write_all {
                ($write:expr) => {
                    for row in 0..HEIGHT {
                        write_row(
                            &sums[row],
                            &mut self.result[self.rows[row][1]..][..VECTORS * V::LANES],
                            $write,
                        );
                    }
                };
            }
            match self.write {
                Write::Set => write_all!(Write::Set),
                Write::Add => write_all!(Write::Add),
                Write::Bias(bias) => write_all!(Write::Bias(&bias[..VECTORS * V::LANES])),
            }
            return;
        }
        for (sums, [_, start]) in { sums }.iter().zip(self.rows) {
            write_row(sums, &mut self.result[*start..][..self.columns], self.write);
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
