//! Adam.

use super::checks::{check_fraction, check_positive, check_weight_decay};
use super::optimizer::{Optimizer, TensorUpdate, Update};
use crate::Result;
use crate::device::vectorised;

/// Adam, as PyTorch or as Keras computes it.
///
/// They differ in where epsilon goes: PyTorch adds it after correcting the second moment's bias,
/// and Keras before. No value of PyTorch's epsilon gives Keras's steps.
#[derive(Clone, Debug)]
pub struct Adam {
    learning_rate: f64,
    betas: (f64, f64),
    epsilon: f64,
    /// Whether epsilon is added before the bias correction.
    keras: bool,
    weight_decay: f64,
    decoupled_decay: f64,
}

impl Adam {
    /// Creates the equivalent of `torch.optim.Adam`, with betas of 0.9 and 0.999, and an epsilon of 1e-8.
    pub fn new(learning_rate: f64) -> Self {
        Self {
            learning_rate,
            betas: (0.9, 0.999),
            epsilon: 1e-8,
            keras: false,
            weight_decay: 0.0,
            decoupled_decay: 0.0,
        }
    }

    /// Creates the equivalent of `keras.optimizers.Adam`. It has the same betas, and adds an epsilon of 1e-7
    /// before the bias correction.
    pub fn keras(learning_rate: f64) -> Self {
        Self { epsilon: 1e-7, keras: true, ..Self::new(learning_rate) }
    }

    /// Creates the equivalent of `torch.optim.AdamW`: each step first shrinks the weights by `rate ·
    /// weight_decay` of themselves.
    pub fn adamw(learning_rate: f64, weight_decay: f64) -> Self {
        Self { decoupled_decay: weight_decay, ..Self::new(learning_rate) }
    }

    /// Adds this much of each weight to its gradient, as `torch.optim.Adam` does and AdamW does not.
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

    /// Returns the rate and the epsilon that make up for the moments' bias.
    fn corrected(&self, count: u64, learning_rate: f64) -> (f64, f64) {
        let (beta1, beta2) = self.betas;
        let root_correction = (1.0 - beta2.powf(count as f64)).sqrt();
        let epsilon = if self.keras { self.epsilon } else { self.epsilon * root_correction };
        (learning_rate * root_correction / (1.0 - beta1.powf(count as f64)), epsilon)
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
        check_positive("Adam's epsilon", self.epsilon)?;
        check_weight_decay(self.weight_decay).and(check_weight_decay(self.decoupled_decay))?;
        check_fraction("Adam's first beta", self.betas.0)?;
        check_fraction("Adam's second beta", self.betas.1)
    }

    fn without_weight_decay(&self) -> Option<Box<dyn Optimizer>> {
        Some(Box::new(Self { weight_decay: 0.0, decoupled_decay: 0.0, ..*self }))
    }

    fn update(&self, Update { weights, gradient, state, count, learning_rate }: Update) {
        let [first, second] = state else { unreachable!("Adam asks for two moments") };
        let (rate, epsilon) = self.corrected(count, learning_rate);
        let (beta1, beta2) = self.betas;
        let rate = rate as f32;
        let epsilon = epsilon as f32;
        let gain1 = (1.0 - beta1) as f32;
        let gain2 = (1.0 - beta2) as f32;
        let decay = self.weight_decay as f32;
        let shrink = (1.0 - learning_rate * self.decoupled_decay) as f32;
        vectorised(
            #[inline(always)]
            move || {
                let moments = first.iter_mut().zip(second.iter_mut());
                for ((weight, &gradient), (first, second)) in weights.iter_mut().zip(gradient).zip(moments) {
                    let gradient = gradient + decay * *weight;
                    *first += (gradient - *first) * gain1;
                    *second += (gradient * gradient - *second) * gain2;
                    *weight = *weight * shrink - rate * *first / (second.sqrt() + epsilon);
                }
            },
        );
    }

    fn update_tensors(&self, update: TensorUpdate) -> Result<()> {
        let gradient = update.decayed(self.weight_decay)?;
        let TensorUpdate { weights, state, count, learning_rate, .. } = update;
        let (rate, epsilon) = self.corrected(count, learning_rate);
        let (beta1, beta2) = self.betas;
        let step = state[0].f_lerp_(&gradient, 1.0 - beta1)?.f_mul_scalar(-rate)?;
        let root = state[1].f_lerp_(&gradient.f_square()?, 1.0 - beta2)?.f_sqrt()?.f_add_scalar_(epsilon)?;
        if self.decoupled_decay != 0.0 {
            let _ = weights.f_mul_scalar_(1.0 - learning_rate * self.decoupled_decay)?;
        }
        let _ = weights.f_addcdiv_(&step, &root)?;
        Ok(())
    }
}
