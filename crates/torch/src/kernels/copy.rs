//! Copies a matrix in any layout into rows.

use super::cpu::{Cpu, dispatch};
use super::vector::{Vector, starts};
use crate::matrix::Matrix;

/// Copies each row of `source` to the place in `target` that `start` gives for it.
pub(super) fn copy_rows(cpu: Cpu, source: Matrix, target: &mut [f32], start: impl Fn(usize) -> usize) {
    match source.strides {
        [_, 1] => dispatch!(cpu, straight::<V>(source, target, start)),
        [1, _] => dispatch!(cpu, transposing::<V>(source, target, start)),
        _ => one_by_one(source, target, start),
    }
}

#[inline(always)]
fn straight<V: Vector>(source: Matrix, target: &mut [f32], start: impl Fn(usize) -> usize) {
    for row in 0..source.rows() {
        let from = source.row(row);
        let to = &mut target[start(row)..][..from.len()];
        for at in starts::<V>(from.len()) {
            V::load(&from[at..]).store(&mut to[at..]);
        }
    }
}

#[inline(always)]
fn transposing<V: Vector>(source: Matrix, target: &mut [f32], start: impl Fn(usize) -> usize) {
    let [rows, columns] = source.shape;
    if rows < 8 || columns < 8 {
        return one_by_one(source, target, start);
    }
    // The last square overlaps the one before it, so there is no remainder.
    let squares = |len: usize| (0..len.div_ceil(8)).map(move |square| (8 * square).min(len - 8));
    let places: Vec<_> = (0..rows).map(start).collect();
    assert!(places.iter().all(|place| place + columns <= target.len()));
    let target = target.as_mut_ptr();
    // Sixteen columns fill a line of the target.
    for band in (0..columns).step_by(16) {
        let halves = [band, band + 8].map(|column| column.min(columns - 8));
        let stored = halves
            .map(|column| std::array::from_fn::<_, 8, _>(|at| source.transposed().row(column + at).as_ptr()));
        for row in squares(rows) {
            let places: &[_; 8] = places[row..].first_chunk().expect("a square is whole");
            for (column, stored) in halves.into_iter().zip(stored) {
                // SAFETY: the square lies within the source's columns, and within the rows that were checked above.
                unsafe {
                    V::transpose(
                        stored.map(|one| one.add(row)),
                        places.map(|place| target.add(place + column)),
                    )
                };
            }
        }
    }
}

fn one_by_one(source: Matrix, target: &mut [f32], start: impl Fn(usize) -> usize) {
    for row in 0..source.rows() {
        let to = &mut target[start(row)..][..source.columns()];
        to.iter_mut().enumerate().for_each(|(column, value)| *value = source.get(row, column));
    }
}
