//! The softmax of one row.

use super::vector::Vector;

/// Replaces a row by the softmax of `scale` times it, and returns the highest value and the sum that it divided by.
/// `scale` is positive. A row of only `-inf` becomes zeros.
#[inline(always)]
pub(super) fn softmax<V: Vector>(row: &mut [f32], scale: f32) -> (f32, f32) {
    let mut highest = V::splat(f32::MIN);
    for part in row.chunks(V::LANES) {
        highest = V::load_or(part, f32::MIN).max(highest);
    }
    let highest = highest.highest();
    let mut sum = V::zero();
    for part in row.chunks_mut(V::LANES) {
        let power = ((V::load_or(part, f32::NEG_INFINITY) - V::splat(highest)) * V::splat(scale)).exp();
        power.store(part);
        sum = sum + power;
    }
    let sum = sum.sum();
    let factor = V::splat(if sum == 0.0 { 0.0 } else { sum.recip() });
    for part in row.chunks_mut(V::LANES) {
        (V::load(part) * factor).store(part);
    }
    (highest, sum)
}
