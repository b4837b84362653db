//! Adam.

use super::{Optimizer, Update, check_fraction};
use crate::device::vectorised;
use crate::nn::Convention;
use crate::{Error, Result};

/// Adam, as PyTorch or as Keras computes it.
///
/// They differ in where epsilon goes: PyTorch adds it after correcting the second moment's bias,
/// and Keras before. No value of PyTorch's epsilon gives Keras's steps.
#[derive(Clone, Debug)]
pub struct Adam {
    learning_rate: f64,
    betas: (f64, f64),
    epsilon: f64,
    convention: Convention,
}

impl Adam {
    /// As `torch.optim.Adam`: betas of 0.9 and 0.999, and an epsilon of 1e-8.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, betas: (0.9, 0.999), epsilon: 1e-8, convention: Convention::PyTorch }
    }

    /// As `keras.optimizers.Adam`: the same betas, and an epsilon of 1e-7 in Keras's place.
    pub fn keras(learning_rate: f64) -> Self {
        Self { epsilon: 1e-7, convention: Convention::Keras, ..Self::new(learning_rate) }
    }

    /// How much of the first and of the second moment is kept from step to step.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: (first, second), ..self }
    }

    /// What is added to the root of the second moment.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }
}

impl Optimizer for Adam {
    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn state(&self) -> Vec<(&'static str, f32)> {
        vec![("exp_avg", 0.0), ("exp_avg_sq", 0.0)]
    }

    fn check(&self) -> Result<()> {
        if !(self.epsilon > 0.0 && self.epsilon.is_finite()) {
            return Err(Error::settings(format!("Adam's epsilon is {}; choose one above 0", self.epsilon)));
        }
        check_fraction("Adam's first beta", self.betas.0)?;
        check_fraction("Adam's second beta", self.betas.1)
    }

    fn update(&self, Update { weights, gradient, state, count, learning_rate }: Update) {
        let [first, second]: [_; 2] = state.try_into().expect("Adam asks for two moments");
        let (beta1, beta2) = self.betas;
        let root_correction = (1.0 - beta2.powf(count as f64)).sqrt();
        let rate = (learning_rate * root_correction / (1.0 - beta1.powf(count as f64))) as f32;
        let epsilon = match self.convention {
            Convention::PyTorch => self.epsilon * root_correction,
            Convention::Keras => self.epsilon,
        } as f32;
        let (gain1, gain2) = ((1.0 - beta1) as f32, (1.0 - beta2) as f32);
        vectorised(
            #[inline(always)]
            move || {
                let moments = first.iter_mut().zip(second);
                for ((weight, &gradient), (first, second)) in weights.iter_mut().zip(gradient).zip(moments) {
                    *first += (gradient - *first) * gain1;
                    *second += (gradient * gradient - *second) * gain2;
                    *weight -= rate * *first / (second.sqrt() + epsilon);
                }
            },
        );
    }
}
