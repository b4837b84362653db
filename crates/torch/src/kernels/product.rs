//! The matrix product, by whichever kernel suits its operands.

use super::copy::copy_rows;
use super::cpu::Cpu;
use super::dense;
use super::prefetch::Lines;
use super::sparse;
use crate::matrix::{Matrix, Write};
use crate::memory::FloatsMut;
use epochflow_core::Result;

/// Where all sides are longer, or on several threads, libtorch's dense product is as fast as ours or faster. With only
/// AVX2 it is so wherever there are more than a few rows.
const SHORT_SIDE: usize = 256;
/// So few rows do not pay for a copy of the right side, which libtorch then reads where it lies.
const FEW_ROWS: usize = 32;

/// Writes `left · right` to `result`, row after row.
pub(super) fn product(cpu: Cpu, left: Matrix, right: Matrix, result: &mut [f32], write: Write) -> Result<()> {
    product_prefetching(cpu, left, right, result, write, Lines::default())
}

/// Like [`product`], and may meanwhile fetch what the caller needs `next`.
pub(super) fn product_prefetching(
    cpu: Cpu,
    left: Matrix,
    right: Matrix,
    result: &mut [f32],
    write: Write,
    next: Lines,
) -> Result<()> {
    let [rows, depth] = left.shape;
    let columns = right.columns();
    if sparse::pays(cpu, left, right) {
        sparse::multiply(cpu, left, right, result, write)
    } else if tch::get_num_threads() > 1
        || if cpu.has_avx512() { rows.min(depth).min(columns) > SHORT_SIDE } else { rows >= FEW_ROWS }
        || (rows < FEW_ROWS && right.strides[1] == 1)
    {
        left.product_by_libtorch(right, result, write)
    } else if right.strides[1] != 1
        && 2 * rows * (depth + columns) < depth * columns
        && !matches!(write, Write::Add)
    {
        by_transposing(cpu, left, right, result, write)
    } else {
        dense::multiply(cpu, left, right, result, write, next)
    }
}

/// Computes `(rightᵀ · leftᵀ)ᵀ`. With few rows, transposing those twice is less work than transposing the weights once.
fn by_transposing(cpu: Cpu, left: Matrix, right: Matrix, result: &mut [f32], write: Write) -> Result<()> {
    let columns = right.columns();
    let mut transposed = FloatsMut::scratch(result.len())?;
    dense::multiply(
        cpu,
        right.transposed(),
        left.transposed(),
        &mut transposed,
        Write::Set,
        Lines::default(),
    )?;
    copy_rows(cpu, Matrix::new(&transposed, left.rows()).transposed(), result, |row| row * columns);
    if let Write::Bias(bias) = write {
        for row in result.chunks_mut(columns) {
            row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
        }
    }
    Ok(())
}
