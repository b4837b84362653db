//! What the kernels need of a vector of floats.

use std::ops::{Add, Div, Mul, Sub};

/// Only `dispatch!` names a type that implements this, after a `Cpu` has shown that its instructions exist.
pub(super) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;

    fn splat(value: f32) -> Self;
    /// # Safety
    /// There are `LANES` floats at `from`.
    unsafe fn read(from: *const f32) -> Self;
    /// # Safety
    /// There are `LANES` floats at `to`, which nothing else uses.
    unsafe fn write(self, to: *mut f32);
    /// Loads the first values, and `fill` where there are too few.
    fn load_or(values: &[f32], fill: f32) -> Self;
    /// Stores as many lanes as there is room for.
    fn store(self, values: &mut [f32]);
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Returns `other` where either is NaN.
    fn max(self, other: Self) -> Self;
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;
    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// Moves each lane's low bits to the place of the exponent.
    fn shift_into_exponent(self) -> Self;
    fn sum(self) -> f32;
    fn highest(self) -> f32;
    /// Moves the lanes that are not zero to the front, and those of `labels` with them. It also returns their number.
    fn compress(self, labels: Self) -> (Self, Self, usize);
    /// Transposes 8 × 8 floats.
    ///
    /// # Safety
    /// There are 8 floats at each pointer, and nothing else uses those of `to`.
    unsafe fn transpose(from: [*const f32; 8], to: [*mut f32; 8]);
    fn prefetch(address: *const f32);

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    fn load(values: &[f32]) -> Self {
        Self::load_or(values, 0.0)
    }

    /// Adds to as many of `totals` as there are.
    #[inline(always)]
    fn add_to(self, totals: &mut [f32]) {
        (Self::load(totals) + self).store(totals);
    }

    /// Evaluates the polynomial with these coefficients, of which the first is the highest power's.
    #[inline(always)]
    fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut sum = Self::splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            sum = sum.mul_add(self, Self::splat(coefficient));
        }
        sum
    }

    /// Returns `eˣ` for `x ≤ 0`, within a relative 3e-7. It is 0 below the normal numbers, and NaN stays NaN.
    #[inline(always)]
    fn exp(self) -> Self {
        /// Adding this rounds to a whole number, and leaves that in the low bits with an exponent's bias.
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32 + 127.0;
        /// ln 2 in two parts, the first so short that its multiples are exact.
        const LN_2: (f32, f32) = (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);
        let rounded = self.mul_add(Self::splat(std::f32::consts::LOG2_E), Self::splat(ROUNDER));
        let twos = rounded - Self::splat(ROUNDER);
        let rest = twos.mul_add(Self::splat(-LN_2.1), twos.mul_add(Self::splat(-LN_2.0), self));
        let series = rest.polynomial([1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
        self.if_less(Self::splat(-87.0), Self::zero(), series * rounded.shift_into_exponent())
    }
}

/// Returns where each vector of a slice starts.
#[inline(always)]
pub(super) fn starts<V: Vector>(len: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(V::LANES)).map(|index| index * V::LANES)
}
