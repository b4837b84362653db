//! Adagrad.

use super::checks::{check_not_negative, check_positive};
use super::optimizer::{Optimizer, TensorUpdate, Update};
use crate::Result;
use crate::device::vectorised;

/// Adagrad: `n ← n + g²`, then `w ← w − rate · g / (√n + epsilon)`.
///
/// The defaults are TensorFlow 1's. PyTorch's are `.initial_accumulator(0.0).epsilon(1e-10)`.
#[derive(Clone, Debug)]
pub struct Adagrad {
    learning_rate: f64,
    initial_accumulator: f64,
    epsilon: f64,
}

impl Adagrad {
    /// Creates an optimizer with `n` starting at 0.1, and no epsilon.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, initial_accumulator: 0.1, epsilon: 0.0 }
    }

    /// Sets the initial value of `n`. Gradients well below its root take plain steps of `rate / √n`.
    pub fn initial_accumulator(self, initial_accumulator: f64) -> Self {
        Self { initial_accumulator, ..self }
    }

    /// Sets the number that is added to the root of `n`.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }
}

impl Optimizer for Adagrad {
    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn state(&self) -> Vec<(&'static str, f32)> {
        vec![("sum", self.initial_accumulator as f32)]
    }

    fn check(&self) -> Result<()> {
        check_not_negative("Adagrad's accumulator", self.initial_accumulator)?;
        check_not_negative("Adagrad's epsilon", self.epsilon)?;
        check_positive("Adagrad's accumulator or its epsilon", self.initial_accumulator + self.epsilon)
    }

    fn without_weight_decay(&self) -> Option<Box<dyn Optimizer>> {
        Some(Box::new(self.clone()))
    }

    fn update(&self, Update { weights, gradient, state, learning_rate, .. }: Update) {
        let sums = &mut *state[0];
        let rate = learning_rate as f32;
        let epsilon = self.epsilon as f32;
        vectorised(
            #[inline(always)]
            move || {
                for ((weight, gradient), sum) in weights.iter_mut().zip(gradient).zip(sums) {
                    *sum += gradient * gradient;
                    *weight -= rate * gradient / (sum.sqrt() + epsilon);
                }
            },
        );
    }

    fn update_tensors(&self, update: TensorUpdate) -> Result<()> {
        let TensorUpdate { weights, gradient, state, learning_rate, .. } = update;
        let root = state[0].f_addcmul_(gradient, gradient)?.f_sqrt()?.f_add_scalar_(self.epsilon)?;
        let _ = weights.f_addcdiv_(&gradient.f_mul_scalar(-learning_rate)?, &root)?;
        Ok(())
    }
}
