//! Follow the regularised leader.

use super::checks::{check_not_negative, check_positive};
use super::optimizer::{Optimizer, TensorUpdate, Update};
use crate::Result;
use crate::device::vectorised;

/// FTRL-Proximal (McMahan et al., 2013) as TensorFlow computes it, with a power of −0.5. It suits
/// linear models over many ids, whose weights L1 makes exactly zero.
///
/// A step computes each weight afresh from the optimizer's state, so start the weights at zero.
#[derive(Clone, Debug)]
pub struct Ftrl {
    learning_rate: f64,
    l1: f64,
    l2: f64,
    initial_accumulator: f64,
}

impl Ftrl {
    /// Creates an optimizer with no penalties, and the sum of squared gradients starting at 0.1.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, l1: 0.0, l2: 0.0, initial_accumulator: 0.1 }
    }

    /// Sets the strength of the penalty on `|w|`.
    pub fn l1(self, l1: f64) -> Self {
        Self { l1, ..self }
    }

    /// Sets the strength of the penalty on `w²`.
    pub fn l2(self, l2: f64) -> Self {
        Self { l2, ..self }
    }

    /// Sets the initial value of the sum of squared gradients.
    pub fn initial_accumulator(self, initial_accumulator: f64) -> Self {
        Self { initial_accumulator, ..self }
    }
}

impl Optimizer for Ftrl {
    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn state(&self) -> Vec<(&'static str, f32)> {
        vec![("accumulator", self.initial_accumulator as f32), ("linear", 0.0)]
    }

    fn check(&self) -> Result<()> {
        check_not_negative("FTRL's L1", self.l1).and(check_not_negative("FTRL's L2", self.l2))?;
        check_positive("FTRL's accumulator", self.initial_accumulator)
    }

    fn without_weight_decay(&self) -> Option<Box<dyn Optimizer>> {
        Some(Box::new(self.clone().l2(0.0)))
    }

    fn update(&self, Update { weights, gradient, state, learning_rate, .. }: Update) {
        let [sums, linears] = state else { unreachable!("FTRL asks for two sums") };
        let rate = learning_rate as f32;
        let l1 = self.l1 as f32;
        let l2 = self.l2 as f32;
        // The formula divides by the rate, which a warmup starts at 0.
        if rate == 0.0 {
            return;
        }
        vectorised(
            #[inline(always)]
            move || {
                for ((weight, gradient), (sum, linear)) in
                    weights.iter_mut().zip(gradient).zip(sums.iter_mut().zip(linears.iter_mut()))
                {
                    let before = sum.sqrt();
                    *sum += gradient * gradient;
                    *linear += gradient - (sum.sqrt() - before) / rate * *weight;
                    *weight = (linear.max(-l1).min(l1) - *linear) / (sum.sqrt() / rate + 2.0 * l2);
                }
            },
        );
    }

    fn update_tensors(&self, update: TensorUpdate) -> Result<()> {
        let TensorUpdate { weights, gradient, state, learning_rate: rate, .. } = update;
        if rate == 0.0 {
            return Ok(());
        }
        let before = state[0].f_sqrt()?;
        let mut root = state[0].f_addcmul_(gradient, gradient)?.f_sqrt()?;
        let linear =
            state[1].f_add_(&gradient.f_addcmul(&before.f_sub(&root)?.f_div_scalar_(rate)?, weights)?)?;
        let excess = linear.f_clamp(-self.l1, self.l1)?.f_sub_(&linear)?;
        let _ = excess.f_div_out(weights, &root.f_div_scalar_(rate)?.f_add_scalar_(2.0 * self.l2)?)?;
        Ok(())
    }
}
