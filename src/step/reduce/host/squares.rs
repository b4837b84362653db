//! A sum of squares that is the same however the floats are divided among workers and threads.
//!
//! Each cache line's squares are summed in a fixed order, and shards are whole lines. Those sums
//! are then added as integers, which is exact.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::device::{ALIGNMENT, vectorised};

/// This many exponents share an integer. With 53 bits of mantissa, that leaves room for 2⁴³ lines.
const BIN: u64 = 32;
const MANTISSA: u64 = 52;

/// An exact sum for each bin of exponents.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct SumOfSquares(BTreeMap<u64, u128>);

impl SumOfSquares {
    /// Each slice must start on a line of its parameter, or be a row of a table.
    pub(super) fn add<'a>(&mut self, slices: impl IntoIterator<Item = &'a [f32]>) {
        let mut bins = [0_u128; 2048 / BIN as usize];
        let mut add_line = |line: &[f32; ALIGNMENT]| {
            let mut lanes = [0.0; 4];
            for quarter in line.as_chunks::<4>().0 {
                lanes = std::array::from_fn(|at| lanes[at] + f64::from(quarter[at]) * f64::from(quarter[at]));
            }
            // The square of an `f32` is zero or a normal `f64`. The mask clears the sign of a NaN.
            let bits = ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])).to_bits() & (u64::MAX >> 1);
            let exponent = bits >> MANTISSA;
            let mantissa = bits & ((1 << MANTISSA) - 1) | (1 << MANTISSA);
            bins[(exponent / BIN) as usize] += u128::from(mantissa) << (exponent % BIN);
        };
        for values in slices {
            let (lines, rest) = values.as_chunks();
            let mut last = [0.0; ALIGNMENT];
            last[..rest.len()].copy_from_slice(rest);
            vectorised(
                #[inline(always)]
                || {
                    for line in lines.iter().chain([&last]) {
                        add_line(line);
                    }
                },
            );
        }
        let used = (0..).zip(bins).skip(1).filter(|(_, sum)| *sum > 0);
        used.for_each(|(bin, sum)| *self.0.entry(bin).or_default() += sum);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(&bin, sum)| *self.0.entry(bin).or_default() += sum);
    }

    /// The norm is infinite if any value was not finite, since the last bin then overflows.
    pub(super) fn norm(&self) -> f64 {
        let scaled = |(&bin, &sum): (&u64, &u128)| {
            sum as f64 * 2_f64.powi((bin * BIN) as i32 - 1023 - MANTISSA as i32)
        };
        self.0.iter().map(scaled).fold(0.0, |total, part| total + part).sqrt()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn norm(values: &[f32]) -> f64 {
        let mut squares = SumOfSquares::default();
        squares.add([values]);
        squares.norm()
    }

    #[test]
    fn the_norm_is_right_from_zero_to_infinity() {
        assert_eq!([norm(&[0.0; 40]), norm(&[3.0, 0.0, -4.0]), norm(&[2.0; 100])], [0.0, 5.0, 20.0]);
        for value in [f32::MAX, f32::MIN_POSITIVE] {
            assert_eq!(norm(&[value; 64]), 8.0 * f64::from(value));
        }
        for bad in [f32::NAN, -f32::NAN, f32::NEG_INFINITY] {
            assert_eq!(norm(&[1.0, bad]), f64::INFINITY);
        }
    }
}
