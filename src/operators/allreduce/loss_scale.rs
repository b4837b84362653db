//! What the loss is multiplied by, so that small gradients do not vanish in `f16`.

use serde::{Deserialize, Serialize};

/// The steps without an overflow after which the scale doubles.
const CALM_STEPS: u32 = 2000;
/// A gradient that is not finite at this scale has another cause.
const LEAST_EXPONENT: i32 = -8;

/// A power of two, so that dividing by it is exact. The constants are those of PyTorch's `GradScaler`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LossScale {
    exponent: i32,
    calm_steps: u32,
}

impl Default for LossScale {
    fn default() -> Self {
        Self { exponent: 16, calm_steps: 0 }
    }
}

impl LossScale {
    pub(crate) fn value(self) -> f64 {
        2_f64.powi(self.exponent)
    }

    pub(super) fn after_overflow(self) -> Option<Self> {
        (self.exponent > LEAST_EXPONENT).then_some(Self { exponent: self.exponent - 1, calm_steps: 0 })
    }

    pub(super) fn after_step(self) -> Self {
        match self.calm_steps + 1 {
            CALM_STEPS.. => Self { exponent: self.exponent + 1, calm_steps: 0 },
            calm_steps => Self { calm_steps, ..self },
        }
    }
}
