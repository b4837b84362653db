//! The product that skips the zeros of its left side.
//!
//! After a ReLU most activations are zero, and so are their gradients. The left side is compressed to lists of
//! (value, column). The right side is copied a block at a time into the first-level cache, and each entry of a list
//! adds one scaled row of that block to a row of the result, which stays in registers. Each sum goes in the order of
//! the columns, so the number of threads does not change it.

use std::ops::Range;

use super::copy::copy_rows;
use super::cpu::{Cpu, dispatch};
use super::rows::split_range;
use super::tile::write_row;
use super::vector::{Vector, starts};
use crate::flat::ALIGNMENT;
use crate::matrix::{Matrix, Write};
use crate::memory::FloatsMut;
use crate::shim::try_for_each_in_parallel;
use epochflow_core::Result;
use epochflow_core::order::GOLDEN_RATIO;

/// The vectors in a row of a block.
const VECTORS: usize = 8;
/// The rows of the result whose unfinished sums fit in the second-level cache.
const ROWS: usize = 512;
/// With fewer rows or terms, copying costs more than the zeros save.
const FEWEST_ROWS: usize = 32;
/// With a smaller right side, compressing the left costs more than they save.
const SMALLEST_RIGHT: usize = 128 * 128;
/// The highest fraction of non-zeros at which this is faster than a dense product.
const DENSEST: f64 = 0.55;
/// How far ahead the rows of the result are fetched. They lie too far apart for the processor to guess.
const ROWS_AHEAD: usize = 4;
const SAMPLED: u64 = 256;

/// Returns the rows and columns of a block of the right side, which fills up to three quarters of the first-level cache.
fn block_shape(cpu: Cpu) -> [usize; 2] {
    [if cpu.has_avx512() { 64 } else { 96 }, VECTORS * cpu.lanes()]
}

pub(super) fn pays(cpu: Cpu, left: Matrix, right: Matrix) -> bool {
    let [rows, depth] = left.shape;
    if rows.min(depth) < FEWEST_ROWS || depth * right.columns() < SMALLEST_RIGHT {
        return false;
    }
    // These places follow no row or column.
    let is_nonzero = |at: &u64| {
        let place = u128::from(at.wrapping_mul(GOLDEN_RATIO)) * rows as u128;
        left.get((place >> 64) as usize, ((u128::from(place as u64) * depth as u128) >> 64) as usize) != 0.0
    };
    let density = (0..SAMPLED).filter(is_nonzero).count() as f64 / SAMPLED as f64;
    density * right.columns().next_multiple_of(block_shape(cpu)[1]) as f64 <= DENSEST * right.columns() as f64
}

pub(super) fn multiply(
    cpu: Cpu,
    left: Matrix,
    right: Matrix,
    result: &mut [f32],
    write: Write,
) -> Result<()> {
    let [depth, width] = block_shape(cpu);
    for (rows, result) in split_range(0..left.rows(), ROWS).zip(result.chunks_mut(ROWS * right.columns())) {
        let mut lists: Vec<_> =
            split_range(0..left.columns(), depth).map(|terms| Lists { terms, ..Lists::default() }).collect();
        try_for_each_in_parallel(lists.iter_mut().collect(), |lists| {
            let block = left.block(rows.clone(), lists.terms.clone());
            dispatch!(cpu, lists.fill::<V>(cpu, block))
        })?;

        let mut panels: Vec<_> = split_range(0..right.columns(), width)
            .map(|columns| (columns, Vec::with_capacity(rows.len())))
            .collect();
        for row in result.chunks_mut(right.columns()) {
            panels.iter_mut().zip(row.chunks_mut(width)).for_each(|((_, rows), part)| rows.push(part));
        }
        try_for_each_in_parallel(panels, |(columns, mut rows)| {
            dispatch!(cpu, panel::<V>(cpu, &lists, right, columns, &mut rows, write))
        })?;
    }
    Ok(())
}

/// The non-zeros of a block of the left side, row by row.
#[derive(Default)]
struct Lists {
    terms: Range<usize>,
    values: Vec<f32>,
    /// For each value, where the row that it multiplies starts in a block, in floats.
    offsets: Vec<u32>,
    ends: Vec<usize>,
}

impl Lists {
    #[inline(always)]
    fn fill<V: Vector>(&mut self, cpu: Cpu, block: Matrix) -> Result<()> {
        let [depth, width] = block_shape(cpu);
        assert!(block.columns() <= depth && depth % V::LANES == 0);
        let all_offsets: Vec<_> = (0..depth).map(|term| f32::from_bits((term * width) as u32)).collect();
        let mut values = Vec::<f32>::with_capacity(block.rows() * depth);
        let mut offsets = Vec::<u32>::with_capacity(block.rows() * depth);
        let mut len = 0;
        let mut copy = FloatsMut::scratch(ALIGNMENT * depth)?;
        self.ends.reserve(block.rows());
        for rows in split_range(0..block.rows(), ALIGNMENT) {
            copy_rows(cpu, block.block(rows.clone(), 0..block.columns()), &mut copy, |row| row * depth);
            for row in copy.chunks(depth).take(rows.len()) {
                let row = &row[..block.columns()];
                for at in starts::<V>(row.len()) {
                    let (kept, their_offsets, count) =
                        V::load(&row[at..]).compress(V::load(&all_offsets[at..]));
                    // SAFETY: both have room for every vector of the block, and no vector adds more than its lanes.
                    unsafe {
                        kept.write(values.as_mut_ptr().add(len));
                        their_offsets.write(offsets.as_mut_ptr().add(len).cast());
                    }
                    len += count;
                }
                self.ends.push(len);
            }
        }
        // SAFETY: the first `len` entries of both have been written.
        unsafe {
            values.set_len(len);
            offsets.set_len(len);
        }
        (self.values, self.offsets) = (values, offsets);
        Ok(())
    }
}

/// Computes `columns` of the result, whose rows come cut to them.
#[inline(always)]
fn panel<V: Vector>(
    cpu: Cpu,
    left: &[Lists],
    right: Matrix,
    columns: Range<usize>,
    result: &mut [&mut [f32]],
    write: Write,
) -> Result<()> {
    let [depth, width] = block_shape(cpu);
    let write = write.for_columns(columns.start);
    let mut block = FloatsMut::scratch(depth * width)?;
    // These are kept apart from the result, whose rows may lie a power of two apart and evict one another.
    let mut unfinished: Vec<[V; VECTORS]> = Vec::with_capacity(result.len());
    let [slices, slice_len, stride] = match right.strides {
        [stride, 1] => [depth, width, stride],
        [_, stride] => [width, depth, stride],
    };
    let slices_per_row = slices.div_ceil(result.len());

    for (pass, lists) in left.iter().enumerate() {
        copy_rows(cpu, right.block(lists.terms.clone(), columns.clone()), &mut block, |row| row * width);
        let is_last = pass + 1 == left.len();
        let next_block = if is_last { [0, columns.end] } else { [lists.terms.end, columns.start] };
        let next_block = right.values.as_ptr().wrapping_add(right.offset(next_block[0], next_block[1]));
        let mut first = 0;
        for (row, (&end, result)) in lists.ends.iter().zip(&mut *result).enumerate() {
            for slice in row * slices_per_row..slices.min((row + 1) * slices_per_row) {
                prefetch::<V>(next_block.wrapping_add(slice * stride), slice_len);
            }
            if is_last {
                prefetch::<V>(result.as_ptr().wrapping_add(ROWS_AHEAD * right.columns()), VECTORS * V::LANES);
            }
            let mut sums = if pass == 0 { [V::zero(); VECTORS] } else { unfinished[row] };
            for (&value, &offset) in lists.values[first..end].iter().zip(&lists.offsets[first..end]) {
                for (at, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: an offset is the start of one of the block's rows.
                    let part = unsafe { V::read(block.as_ptr().add(offset as usize + at * V::LANES)) };
                    *sum = V::splat(value).mul_add(part, *sum);
                }
            }
            first = end;
            if is_last {
                write_row(&{ sums }, result, write);
            } else if pass == 0 {
                unfinished.push(sums);
            } else {
                unfinished[row] = sums;
            }
        }
    }
    Ok(())
}

#[inline(always)]
fn prefetch<V: Vector>(start: *const f32, len: usize) {
    for line in 0..len / ALIGNMENT {
        V::prefetch(start.wrapping_add(line * ALIGNMENT));
    }
}
