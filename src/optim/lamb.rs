//! LAMB.

use super::checks::{check_fraction, check_positive, check_weight_decay};
use super::optimizer::{Optimizer, ParameterOptimizer, ParameterUpdate};
use crate::Result;

/// LAMB (You et al., 2020), for large batches: AdamW's step, scaled for each parameter to the norm of its weights.
///
/// Where the weights or the step are all zero, it is not scaled.
///
/// ```
/// use epochflow::optim::{Lamb, Recipe};
///
/// let recipe = Recipe::new(Lamb::new(2e-3).weight_decay(0.01)).no_decay("*.bias");
/// ```
#[derive(Clone, Debug)]
pub struct Lamb {
    learning_rate: f64,
    weight_decay: f64,
    betas: (f64, f64),
    epsilon: f64,
}

impl Lamb {
    /// Creates one with the paper's betas of 0.9 and 0.999, its epsilon of 1e-6, and no weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, weight_decay: 0.0, betas: (0.9, 0.999), epsilon: 1e-6 }
    }

    /// Adds this much of each weight to its step, before the step is scaled.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Sets how much of the first and of the second moment is kept from step to step.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: (first, second), ..self }
    }

    /// Sets the number that is added to the root of the second moment.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }
}

impl ParameterOptimizer for Lamb {
    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn state(&self) -> Vec<(&'static str, f32)> {
        vec![("exp_avg", 0.0), ("exp_avg_sq", 0.0)]
    }

    fn check(&self) -> Result<()> {
        check_positive("LAMB's epsilon", self.epsilon).and(check_weight_decay(self.weight_decay))?;
        check_fraction("LAMB's first beta", self.betas.0)?;
        check_fraction("LAMB's second beta", self.betas.1)
    }

    fn without_weight_decay(&self) -> Option<Box<dyn Optimizer>> {
        Some(Box::new(Self { weight_decay: 0.0, ..*self }))
    }

    fn update_parameter(&self, update: ParameterUpdate) -> Result<()> {
        let ParameterUpdate { weights, gradient, state, count, learning_rate, .. } = update;
        let (beta1, beta2) = self.betas;
        let correction = |beta: f64| 1.0 - beta.powf(count as f64);
        let mut first = state[0].f_lerp_(gradient, 1.0 - beta1)?.f_div_scalar(correction(beta1))?;
        let mut second =
            state[1].f_lerp_(&gradient.f_square()?, 1.0 - beta2)?.f_div_scalar(correction(beta2))?;
        let mut step = first.f_div_(&second.f_sqrt_()?.f_add_scalar_(self.epsilon)?)?;
        let _ = step.f_add_(&weights.f_mul_scalar(self.weight_decay)?)?;
        // The ratio stays a tensor, so that the host does not wait for a GPU.
        let [weight_norm, step_norm] = [weights.f_norm()?, step.f_norm()?];
        let is_degenerate = weight_norm.f_minimum(&step_norm)?.f_eq(0.0)?;
        let trust = weight_norm.f_div(&step_norm)?.f_masked_fill(&is_degenerate, 1.0)?;
        let _ = weights.f_addcmul_(&step, &trust.f_mul_scalar(-learning_rate)?)?;
        Ok(())
    }
}
