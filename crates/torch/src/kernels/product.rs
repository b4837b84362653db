//! The matrix product, by whichever kernel suits its operands.

use super::copy::copy_rows;
use super::cpu::Cpu;
use super::rows::split_range;
use super::sparse;
use super::tile::{self, Panels, Terms, panel_width};
use crate::matrix::{Matrix, Write};
use crate::memory::FloatsMut;
use epochflow_core::Result;

/// The most terms that are added in registers before the result is touched.
pub(super) const DEPTH: usize = 256;
/// Where all sides are longer, or on several threads, libtorch's dense product is as fast as ours or faster.
const SHORT_SIDE: usize = 128;
/// So few rows do not pay for a copy of the right side, which libtorch then reads where it lies.
const FEW_ROWS: usize = 32;
/// The rows of a transposed left side that are copied at once: whole tiles, and an odd number of cache lines.
const STRIP: usize = 48;

/// Writes `left · right` to `result`, row after row.
pub(super) fn product(cpu: Cpu, left: Matrix, right: Matrix, result: &mut [f32], write: Write) -> Result<()> {
    let [rows, depth] = left.shape;
    let columns = right.columns();
    if sparse::pays(cpu, left, right) {
        sparse::multiply(cpu, left, right, result, write)
    } else if tch::get_num_threads() > 1
        || rows.min(depth).min(columns) > SHORT_SIDE
        || (rows < FEW_ROWS && right.strides[1] == 1)
    {
        left.product_by_libtorch(right, result, write)
    } else if right.strides[1] != 1
        && 2 * rows * (depth + columns) < depth * columns
        && !matches!(write, Write::Add)
    {
        by_transposing(cpu, left, right, result, write)
    } else {
        dense(cpu, left, right, result, write)
    }
}

/// Like [`product`], but never by libtorch. Up to [`DEPTH`] terms, it adds exactly what it would set.
pub(super) fn own_product(
    cpu: Cpu,
    left: Matrix,
    right: Matrix,
    result: &mut [f32],
    write: Write,
) -> Result<()> {
    let multiply = if sparse::pays(cpu, left, right) { sparse::multiply } else { dense };
    multiply(cpu, left, right, result, write)
}

/// Copies `right` into panels, a block at a time, and reads `left` where it lies unless it is transposed.
fn dense(cpu: Cpu, left: Matrix, right: Matrix, result: &mut [f32], write: Write) -> Result<()> {
    let [depth, columns] = right.shape;
    let width = panel_width(cpu).min(columns.next_multiple_of(cpu.lanes()));
    let block_depth = depth.div_ceil(depth.div_ceil(DEPTH));
    let panels = (cpu.cached_floats() / (block_depth * width)).clamp(1, columns.div_ceil(width));
    let stride = block_depth * width;
    let mut packed = FloatsMut::scratch(panels * stride)?;
    let mut strip = FloatsMut::scratch(block_depth * STRIP)?;
    let rows = tile::strided(left.rows(), [left.strides[0], columns]);
    for block in split_range(0..columns, panels * width) {
        for terms in split_range(0..depth, block_depth) {
            for (panel, target) in split_range(block.clone(), width).zip(packed.chunks_mut(stride)) {
                copy_rows(cpu, right.block(terms.clone(), panel), target, |row| row * width);
            }
            let right = Panels { values: &packed, columns: block.len(), stride };
            let write = if terms.start == 0 { write.for_columns(block.start) } else { Write::Add };
            let left = left.block(0..left.rows(), terms);
            let result = &mut result[block.start..];
            if left.strides[1] <= STRIP {
                tile::multiply(
                    cpu,
                    left.values,
                    &rows,
                    &Terms::strided(left.columns(), [left.strides[1], width]),
                    right,
                    result,
                    write,
                );
                continue;
            }
            // Terms that lie far apart would evict one another, and the processor would not fetch them ahead.
            let terms = Terms::strided(left.columns(), [STRIP, width]);
            for rows in split_range(0..left.rows(), STRIP) {
                copy_rows(
                    cpu,
                    left.block(rows.clone(), 0..left.columns()).transposed(),
                    &mut strip,
                    |term| term * STRIP,
                );
                let result = &mut result[rows.start * columns..];
                tile::multiply(
                    cpu,
                    &strip,
                    &tile::strided(rows.len(), [1, columns]),
                    &terms,
                    right,
                    result,
                    write,
                );
            }
        }
    }
    Ok(())
}

/// Computes `(rightᵀ · leftᵀ)ᵀ`. With few rows, transposing those twice is less work than transposing the weights once.
fn by_transposing(cpu: Cpu, left: Matrix, right: Matrix, result: &mut [f32], write: Write) -> Result<()> {
    let columns = right.columns();
    let mut transposed = FloatsMut::scratch(result.len())?;
    dense(cpu, right.transposed(), left.transposed(), &mut transposed, Write::Set)?;
    copy_rows(cpu, Matrix::new(&transposed, left.rows()).transposed(), result, |row| row * columns);
    if let Write::Bias(bias) = write {
        for row in result.chunks_mut(columns) {
            row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
        }
    }
    Ok(())
}
