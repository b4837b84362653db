//! The product that skips the zeros of its left side.
//!
//! After a ReLU most activations are zero, and so are their gradients. The left side is compressed to lists of
//! (value, column). The right side is copied a block at a time into the first-level cache, and each entry of a list
//! adds one scaled row of that block to a row of the result, which stays in registers. Each sum goes in the order of
//! the columns, so the number of threads does not change it.

use std::arch::asm;
use std::ops::Range;

use super::copy::copy_rows;
use super::cpu::{Cpu, dispatch};
use super::prefetch::{Lines, Prefetcher};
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
pub(super) const ROWS: usize = 512;
/// With fewer rows or terms, copying costs more than the zeros save.
const FEWEST_ROWS: usize = 32;
/// With a smaller right side, compressing the left costs more than they save.
const SMALLEST_RIGHT: usize = 128 * 128;
/// The highest fraction of non-zeros at which this is faster than a dense product.
const DENSEST: f64 = 0.55;
/// The rows of the result that are fetched before the first is computed.
const ROWS_AHEAD: usize = 4;
const SAMPLED: u64 = 256;

/// Returns the rows and columns of a block of the right side, which fills up to three quarters of the first-level cache.
pub(super) fn block_shape(cpu: Cpu) -> [usize; 2] {
    [if cpu.has_avx512() { 64 } else { 96 }, VECTORS * cpu.lanes()]
}

pub(super) fn pays(cpu: Cpu, left: Matrix, right: Matrix) -> bool {
    let [rows, depth] = left.shape;
    if rows.min(depth) < FEWEST_ROWS || depth * right.columns() < SMALLEST_RIGHT {
        return false;
    }
    density(left) * right.columns().next_multiple_of(block_shape(cpu)[1]) as f64
        <= DENSEST * right.columns() as f64
}

/// Estimates the share of non-zeros, from places that follow no row or column.
pub(super) fn density(matrix: Matrix) -> f64 {
    let [rows, columns] = matrix.shape;
    let is_nonzero = |at: &u64| {
        let place = u128::from(at.wrapping_mul(GOLDEN_RATIO)) * rows as u128;
        matrix.get((place >> 64) as usize, ((u128::from(place as u64) * columns as u128) >> 64) as usize)
            != 0.0
    };
    (0..SAMPLED).filter(is_nonzero).count() as f64 / SAMPLED as f64
}

pub(super) fn multiply(
    cpu: Cpu,
    left: Matrix,
    right: Matrix,
    result: &mut [f32],
    write: Write,
) -> Result<()> {
    let [_, width] = block_shape(cpu);
    for (rows, result) in split_range(0..left.rows(), ROWS).zip(result.chunks_mut(ROWS * right.columns())) {
        let compressed = Compressed::new(cpu, left.block(rows.clone(), 0..left.columns()))?;
        let mut panels: Vec<_> = split_range(0..right.columns(), width)
            .map(|columns| {
                let lines =
                    Lines::of(Matrix::new(result, right.columns()).block(0..rows.len(), columns.clone()));
                (columns, lines, Vec::with_capacity(rows.len()))
            })
            .collect();
        for row in result.chunks_mut(right.columns()) {
            panels.iter_mut().zip(row.chunks_mut(width)).for_each(|((.., rows), part)| rows.push(part));
        }
        try_for_each_in_parallel(panels, |(columns, lines, mut rows)| {
            let mut prefetcher = Prefetcher { later: [lines, Lines::default()], ..Prefetcher::default() };
            let write = write.for_columns(columns.start);
            compressed.multiply(right, columns, &mut rows, write, &mut prefetcher)
        })?;
    }
    Ok(())
}

/// The non-zeros of up to [`ROWS`] rows of the left side.
pub(super) struct Compressed {
    cpu: Cpu,
    blocks: Vec<Lists>,
}

impl Compressed {
    pub(super) fn new(cpu: Cpu, left: Matrix) -> Result<Self> {
        let [depth, _] = block_shape(cpu);
        let mut blocks: Vec<_> =
            split_range(0..left.columns(), depth).map(|terms| Lists { terms, ..Lists::default() }).collect();
        try_for_each_in_parallel(blocks.iter_mut().collect(), |lists| {
            let block = left.block(0..left.rows(), lists.terms.clone());
            dispatch!(cpu, lists.fill::<V>(cpu, block))
        })?;
        Ok(Self { cpu, blocks })
    }

    /// Computes as many `columns` of the result as a block has at most. Its rows come cut to them.
    pub(super) fn multiply(
        &self,
        right: Matrix,
        columns: Range<usize>,
        result: &mut [&mut [f32]],
        write: Write,
        prefetcher: &mut Prefetcher,
    ) -> Result<()> {
        dispatch!(self.cpu, panel::<V>(self, right, columns, result, write, prefetcher))
    }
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

#[inline(always)]
fn panel<V: Vector>(
    Compressed { cpu, blocks }: &Compressed,
    right: Matrix,
    columns: Range<usize>,
    result: &mut [&mut [f32]],
    write: Write,
    prefetcher: &mut Prefetcher,
) -> Result<()> {
    let [depth, width] = block_shape(*cpu);
    let mut block = FloatsMut::scratch(depth * width)?;
    // These are kept apart from the result, whose rows may lie a power of two apart and evict one another.
    let mut unfinished = FloatsMut::scratch(result.len() * width)?;
    // At this pace each pass fetches the next block, and all passes together the result.
    let lines_in_row = width / ALIGNMENT;
    let fetched_per_row = (depth * lines_in_row).div_ceil(result.len()) + lines_in_row.div_ceil(blocks.len());
    prefetch::<V>(prefetcher, ROWS_AHEAD * lines_in_row);

    for (pass, lists) in blocks.iter().enumerate() {
        copy_rows(*cpu, right.block(lists.terms.clone(), columns.clone()), &mut block, |row| row * width);
        let is_last = pass + 1 == blocks.len();
        let next_block = match blocks.get(pass + 1) {
            Some(next) => Some((next.terms.clone(), columns.clone())),
            None => split_range(columns.end..right.columns(), width)
                .next()
                .map(|next| (blocks[0].terms.clone(), next)),
        };
        prefetcher.soon =
            next_block.map(|(terms, columns)| Lines::of(right.block(terms, columns))).unwrap_or_default();
        let mut first = 0;
        let rows = result.iter_mut().zip(unfinished.chunks_exact_mut(VECTORS * V::LANES));
        for (&end, (result, unfinished)) in lists.ends.iter().zip(rows) {
            prefetch::<V>(prefetcher, fetched_per_row);
            let mut sums = [V::zero(); VECTORS];
            if pass > 0 {
                for (sum, part) in sums.iter_mut().zip(unfinished.chunks_exact(V::LANES)) {
                    *sum = V::load(part);
                }
            }
            for (&value, &offset) in lists.values[first..end].iter().zip(&lists.offsets[first..end]) {
                let start = in_register(block.as_ptr().wrapping_add(offset as usize));
                for (at, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: an offset is the start of one of the block's rows.
                    let part = unsafe { V::read(start.add(at * V::LANES)) };
                    *sum = V::splat(value).mul_add(part, *sum);
                }
            }
            first = end;
            // The sums stay in registers only if every write of them has a constant length.
            match (result.get_mut(..VECTORS * V::LANES), write) {
                _ if !is_last => write_row(&sums, unfinished, Write::Set),
                (Some(result), Write::Set) => write_row(&sums, result, Write::Set),
                (Some(result), Write::Add) => write_row(&sums, result, Write::Add),
                (Some(result), Write::Bias(bias)) => {
                    write_row(&sums, result, Write::Bias(&bias[..VECTORS * V::LANES]))
                }
                (None, _) => {
                    write_row(&sums, unfinished, Write::Set);
                    let sums: [V; VECTORS] = std::array::from_fn(
                        #[inline(always)]
                        |at| V::load(&unfinished[at * V::LANES..]),
                    );
                    write_row(&sums, result, write);
                }
            }
        }
    }
    Ok(())
}

/// Keeps the compiler from folding an address's sum into each load, which Intel's cores then issue as two operations.
#[inline(always)]
fn in_register(pointer: *const f32) -> *const f32 {
    let mut address = pointer.addr();
    // SAFETY: this has no instruction.
    unsafe { asm!("/* {} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags)) };
    pointer.with_addr(address)
}

#[inline(always)]
fn prefetch<V: Vector>(prefetcher: &mut Prefetcher, lines: usize) {
    prefetcher.take(lines, |run| run.addresses().for_each(V::prefetch));
}
