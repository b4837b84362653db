//! Work on rows in chunks, whose size does not depend on the threads.

use std::ops::Range;

use tch::Tensor;

use super::cpu::{Cpu, dispatch};
use super::vector::{Vector, starts};
use crate::flat::ALIGNMENT;
use crate::matrix::Aligned;
use crate::shim::for_each_in_parallel;
use epochflow_core::Result;

pub(super) const ROWS_AT_ONCE: usize = 4;

/// Returns the floats in a chunk of rows of this width. So few rows can be summed in `f32`.
pub(super) fn chunk_len(width: usize) -> usize {
    width * ((1 << 15) / width).clamp(32, 256)
}

/// Splits a range into consecutive ranges of at most `len`.
pub(super) fn split_range(all: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(len).map(move |start| start..all.end.min(start + len))
}

/// Like [`split_range`], but the ranges have about equal lengths. Those are rounded up to a multiple of `unit`.
pub(super) fn split_evenly(all: Range<usize>, len: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let even = all.len().div_ceil(all.len().div_ceil(len).max(1));
    split_range(all, even.max(1).next_multiple_of(unit))
}

/// Has `work` add each chunk to `width` zeros, and returns the sums of those.
pub(super) fn sum_over_chunks<T: Send>(
    chunks: impl Iterator<Item = T>,
    width: usize,
    work: impl Fn(T, &mut [f32]) + Sync,
) -> Vec<f64> {
    let chunks: Vec<_> = chunks.collect();
    // A vector that straddles two cache lines is slow to store and load again.
    let stride = width.next_multiple_of(ALIGNMENT);
    let mut partial = Aligned::zeros(chunks.len() * stride);
    for_each_in_parallel(chunks.into_iter().zip(partial.chunks_mut(stride)).collect(), |(chunk, sums)| {
        work(chunk, &mut sums[..width])
    });
    let mut totals = vec![0.0; width];
    for sums in partial.chunks(stride) {
        totals.iter_mut().zip(sums).for_each(|(total, &sum)| *total += f64::from(sum));
    }
    totals
}

/// Adds rows to `sums`, a few at a time.
#[inline(always)]
pub(super) fn add_rows<V: Vector>(rows: &[f32], sums: &mut [f32]) {
    let width = sums.len();
    for rows in rows.chunks(ROWS_AT_ONCE * width) {
        for at in starts::<V>(width) {
            let mut sum = V::zero();
            for row in rows.chunks_exact(width) {
                sum = sum + V::load(&row[at..]);
            }
            sum.add_to(&mut sums[at..]);
        }
    }
}

pub(super) fn column_sums(cpu: Cpu, values: &[f32], width: usize) -> Vec<f64> {
    sum_over_chunks(values.chunks(chunk_len(width)), width, |rows, sums| {
        dispatch!(cpu, add_rows::<V>(rows, sums))
    })
}

pub(super) fn float_tensor(values: &[f64]) -> Result<Tensor> {
    Ok(Tensor::f_from_slice(&values.iter().map(|&value| value as f32).collect::<Vec<_>>())?)
}
