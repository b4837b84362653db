//! Randomness as a function of named coordinates.
//!
//! Every sample order and initial weight follows from these functions, so they must never change.

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

/// The increment of SplitMix64's state.
pub const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
/// The shift and the factor of each stage of `mix`.
pub const MIXING: [(u32, u64); 3] = [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)];

/// SplitMix64's finaliser, a bijection in which every input bit affects every output bit.
#[inline]
fn mix(bits: u64) -> u64 {
    MIXING.into_iter().fold(bits, |bits, (shift, factor)| (bits ^ (bits >> shift)).wrapping_mul(factor))
}

/// A hash of a sequence of coordinates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key(u64);

impl Key {
    #[inline]
    pub fn new(seed: u64) -> Self {
        Self(0).with(seed)
    }

    #[inline]
    pub fn with(self, coordinate: u64) -> Self {
        Self(mix(self.0 ^ mix(coordinate.wrapping_add(GOLDEN_RATIO))))
    }

    pub fn named(self, name: &str) -> Self {
        self.with(XxHash3_64::oneshot(name.as_bytes()))
    }

    #[inline]
    pub fn bits(self) -> u64 {
        self.0
    }

    #[inline]
    pub fn rng(self) -> Rng {
        Rng { state: self.0 }
    }

    /// Returns a uniform permutation of `0..len`, by Fisher and Yates.
    pub fn permutation(self, len: u32) -> Vec<u32> {
        let mut rng = self.rng();
        let mut items: Vec<u32> = (0..len).collect();
        for last in (1..items.len()).rev() {
            items.swap(last, rng.below(last as u64 + 1) as usize);
        }
        items
    }
}

/// A random number generator (SplitMix64) that belongs to one sample, epoch and purpose.
///
/// It comes from `Samples::rngs`, and draws the same numbers on whichever
/// worker the sample lands.
#[derive(Clone, Debug)]
#[doc(alias("random", "Generator"))]
pub struct Rng {
    state: u64,
}

impl Rng {
    /// Creates a generator that depends only on these numbers, for generating data.
    #[doc(alias("seed", "manual_seed", "seed_from_u64"))]
    pub fn keyed(coordinates: &[u64]) -> Self {
        coordinates.iter().copied().fold(Key::new(0), Key::with).rng()
    }

    /// Returns 64 random bits.
    #[inline]
    pub fn bits(&mut self) -> u64 {
        self.state = self.state.wrapping_add(GOLDEN_RATIO);
        mix(self.state)
    }

    /// Returns a whole number from 0 to `bound - 1`, or 0 if `bound` is 0.
    #[inline]
    #[doc(alias("randint", "gen_range"))]
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.bits()) * u128::from(bound)) >> 64) as u64
    }

    /// Returns a number from 0 up to, but not including, 1.
    #[inline]
    pub fn uniform(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Returns a number from the standard normal distribution.
    pub fn normal(&mut self) -> f64 {
        let radius = (-2.0 * (1.0 - self.uniform()).ln()).sqrt();
        radius * (std::f64::consts::TAU * self.uniform()).cos()
    }
}

/// Returns the generator's state, for a kernel that makes the same draws elsewhere.
pub fn rng_state(rng: &Rng) -> u64 {
    rng.state
}

/// Moves a generator on, as if it had drawn so many times.
#[inline]
pub fn skip_draws(rng: &mut Rng, draws: u64) {
    rng.state = rng.state.wrapping_add(GOLDEN_RATIO.wrapping_mul(draws));
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    #[test]
    fn the_generator_is_splitmix64() {
        // The published outputs for the seed 1234567.
        let mut rng = Rng { state: 1_234_567 };
        assert_eq!([rng.bits(), rng.bits()], [6457827717110365317, 3203168211198807973]);
    }

    #[test]
    fn coordinates_do_not_commute_or_add() {
        let keys: BTreeSet<_> =
            (0..100).flat_map(|a| (0..100).map(move |b| Key::new(a).with(b).bits())).collect();
        assert_eq!(keys.len(), 10_000);
    }

    #[test]
    fn every_permutation_is_equally_likely() {
        let mut counts = BTreeMap::new();
        for epoch in 0..24_000 {
            *counts.entry(Key::new(0).with(epoch).permutation(4)).or_insert(0.0) += 1.0;
        }
        let chi_square: f64 = counts.values().map(|n: &f64| (n - 1000.0).powi(2) / 1000.0).sum();
        assert_eq!(counts.len(), 24);
        assert!(chi_square < 49.7, "{chi_square} is past the 99.9th percentile");
    }
}
