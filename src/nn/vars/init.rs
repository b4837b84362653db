//! Initial values of parameters.

use tch::Tensor;

use crate::Rng;
use crate::device::write_floats;

/// The deviation of a standard normal distribution that is cut at ±2.
const TRUNCATED_DEVIATION: f64 = 0.879_625_661_034_239_8;

/// How a parameter is initialised. Fans follow PyTorch's layout, `[outputs, inputs, kernel...]`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[doc(alias = "initializer")]
pub enum Init {
    /// Every element has this value.
    Constant(f64),
    /// Uniform between minus and plus this bound.
    Uniform(f64),
    /// Normal around 0, with this deviation.
    Normal(f64),
    /// Like `Normal`, but a draw beyond two deviations is drawn again.
    TruncatedNormal(f64),
    /// Keras's `glorot_uniform`: uniform in ±√(6 / (fan in + fan out)).
    #[doc(alias = "xavier_uniform")]
    GlorotUniform,
    /// Keras's `glorot_normal`: truncated, with a variance of 2 / (fan in + fan out).
    #[doc(alias = "xavier_normal")]
    GlorotNormal,
    /// Keras's `he_normal`: truncated, with a variance of 2 / fan in.
    #[doc(alias = "kaiming_normal")]
    HeNormal,
}

impl Init {
    pub(in crate::nn) fn draw(self, shape: &[i64], rng: Rng) -> Tensor {
        let drawn = write_floats(shape, |values| {
            self.fill(shape, rng, values.zero_rest());
            Ok(())
        });
        drawn.unwrap_or_else(|error| error.within(format!("a parameter of the shape {shape:?}")).raise())
    }

    /// Fills `values`, which may be only a part of a parameter of `shape`.
    pub(in crate::nn) fn fill(self, shape: &[i64], mut rng: Rng, values: &mut [f32]) {
        let (fan_in, fan_out) = match shape {
            [] => (1, 1),
            [len] => (*len, *len),
            [outputs, inputs, kernel @ ..] => {
                let area: i64 = kernel.iter().product();
                (inputs * area, outputs * area)
            }
        };
        let fans = (fan_in + fan_out) as f64;
        let fan_in = fan_in as f64;
        let uniform = |rng: &mut Rng| 2.0 * rng.uniform() - 1.0;
        let truncated = |rng: &mut Rng| loop {
            let value = rng.normal();
            if value.abs() <= 2.0 {
                break value;
            }
        };
        let (scale, draw): (f64, fn(&mut Rng) -> f64) = match self {
            Self::Constant(value) => (value, |_| 1.0),
            Self::Uniform(bound) => (bound, uniform),
            Self::Normal(deviation) => (deviation, Rng::normal),
            Self::TruncatedNormal(deviation) => (deviation, truncated),
            Self::GlorotUniform => ((6.0 / fans).sqrt(), uniform),
            Self::GlorotNormal => ((2.0 / fans).sqrt() / TRUNCATED_DEVIATION, truncated),
            Self::HeNormal => ((2.0 / fan_in).sqrt() / TRUNCATED_DEVIATION, truncated),
        };
        values.fill_with(|| (scale * draw(&mut rng)) as f32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::order::Key;

    #[test]
    fn draws_have_the_deviation_and_the_bound_of_their_formula() {
        let glorot = (2.0_f64 / (900.0 + 1800.0)).sqrt();
        let he = (2.0_f64 / 900.0).sqrt();
        for (init, deviation, bound) in [
            (Init::Uniform(0.3), 0.3 / 3_f64.sqrt(), 0.3),
            (Init::Normal(2.0), 2.0, 12.0),
            (Init::TruncatedNormal(1.0), 0.8796, 2.0),
            (Init::GlorotUniform, glorot, glorot * 3_f64.sqrt()),
            (Init::GlorotNormal, glorot, glorot * 2.0 / 0.8796),
            (Init::HeNormal, he, he * 2.0 / 0.8796),
        ] {
            let drawn = init.draw(&[200, 100, 3, 3], Key::new(3).rng());
            let found = drawn.square().mean(None).sqrt().double_value(&[]);
            assert!((found / deviation - 1.0).abs() < 0.01, "{init:?}: {found}");
            assert!(drawn.mean(None).double_value(&[]).abs() < deviation / 100.0, "{init:?}");
            assert!(drawn.abs().max().double_value(&[]) <= bound * 1.000_001, "{init:?}");
        }
    }
}
