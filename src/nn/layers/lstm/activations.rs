//! The sigmoid and tanh as plain arithmetic, which vectorises. Both are within 3e-7 of the true value.

/// Returns `eˣ`, with `x` clamped so that the result is a normal number. NaN stays NaN.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Adding this rounds to a whole number, and leaves that in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    /// ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);
    let x = x.clamp(-80.0, 80.0);
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let twos = rounded - ROUNDER;
    let rest = x - twos * LN_2.0 - twos * LN_2.1;
    let high = 1.0 / 24.0 + rest * (1.0 / 120.0 + rest * (1.0 / 720.0));
    let series = 1.0 + rest * (1.0 + rest * (0.5 + rest * (1.0 / 6.0 + rest * high)));
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    1.0 - 2.0 / (1.0 + exp(2.0 * x))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_are_close_everywhere_and_keep_nan() {
        for x in (-200_000..200_000).map(|at| at as f32 / 1999.0).chain([f32::INFINITY, f32::NEG_INFINITY]) {
            assert!((f64::from(sigmoid(x)) - 1.0 / (1.0 + f64::from(-x).exp())).abs() < 3e-7, "{x}");
            assert!((f64::from(tanh(x)) - f64::from(x).tanh()).abs() < 3e-7, "{x}");
        }
        assert!(sigmoid(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
    }
}
