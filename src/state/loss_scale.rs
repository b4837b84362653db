//! The factor on the loss, without which small gradients would vanish in `f16`.

use serde::{Deserialize, Serialize};

/// The steps without an overflow after which the scale doubles.
const GROWTH_INTERVAL: u32 = 2000;
/// A gradient that is not finite at this scale has another cause.
const LEAST_EXPONENT: i32 = -8;

/// The scale is a power of two, so that dividing by it is exact. The constants are those of PyTorch's `GradScaler`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LossScale {
    exponent: i32,
    #[serde(rename = "calm_steps")]
    finite_steps: u32,
}

impl Default for LossScale {
    fn default() -> Self {
        Self { exponent: 16, finite_steps: 0 }
    }
}

impl LossScale {
    pub(crate) fn value(self) -> f64 {
        2_f64.powi(self.exponent)
    }

    pub(crate) fn after_overflow(self) -> Option<Self> {
        (self.exponent > LEAST_EXPONENT).then_some(Self { exponent: self.exponent - 1, finite_steps: 0 })
    }

    pub(crate) fn after_step(self) -> Self {
        match self.finite_steps + 1 {
            GROWTH_INTERVAL.. => Self { exponent: self.exponent + 1, finite_steps: 0 },
            finite_steps => Self { finite_steps, ..self },
        }
    }
}
