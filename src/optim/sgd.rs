//! Stochastic gradient descent.

use super::checks::{check_fraction, check_weight_decay};
use super::optimizer::{Optimizer, TensorUpdate, Update};
use crate::Result;
use crate::device::vectorised;

/// Gradient descent as in `torch.optim.SGD`: `u ← momentum · u + g`, then `w ← w − rate · u`.
///
/// The rate stays outside the velocity, so changing it needs none of Horovod's momentum correction.
#[derive(Clone, Debug)]
pub struct Sgd {
    learning_rate: f64,
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
}

impl Sgd {
    /// Creates an optimizer with no momentum and no weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, momentum: 0.0, nesterov: false, weight_decay: 0.0 }
    }

    /// Sets how much of the velocity is kept from step to step.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Uses Nesterov's momentum, with which the step is `rate · (g + momentum · u)`.
    pub fn nesterov(self, momentum: f64) -> Self {
        Self { momentum, nesterov: true, ..self }
    }

    /// Adds this much of each weight to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl Optimizer for Sgd {
    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn state(&self) -> Vec<(&'static str, f32)> {
        if self.momentum == 0.0 { Vec::new() } else { vec![("momentum_buffer", 0.0)] }
    }

    fn check(&self) -> Result<()> {
        check_fraction("SGD's momentum", self.momentum).and(check_weight_decay(self.weight_decay))
    }

    fn without_weight_decay(&self) -> Option<Box<dyn Optimizer>> {
        Some(Box::new(self.clone().weight_decay(0.0)))
    }

    fn update(&self, Update { weights, gradient, state, learning_rate, .. }: Update) {
        let rate = learning_rate as f32;
        let momentum = self.momentum as f32;
        let decay = self.weight_decay as f32;
        let pairs = weights.iter_mut().zip(gradient);
        vectorised(
            #[inline(always)]
            move || match state.first_mut() {
                None => pairs.for_each(|(weight, gradient)| *weight -= rate * (gradient + decay * *weight)),
                Some(velocity) => {
                    for ((weight, gradient), velocity) in pairs.zip(velocity.iter_mut()) {
                        let gradient = gradient + decay * *weight;
                        *velocity = momentum * *velocity + gradient;
                        *weight -=
                            rate * if self.nesterov { gradient + momentum * *velocity } else { *velocity };
                    }
                }
            },
        );
    }

    fn update_tensors(&self, update: TensorUpdate) -> Result<()> {
        let gradient = update.decayed(self.weight_decay)?;
        let TensorUpdate { weights, state, learning_rate, .. } = update;
        let velocity =
            state.first_mut().map(|velocity| velocity.f_mul_scalar_(self.momentum)?.f_add_(&gradient));
        let step = match velocity.transpose()? {
            Some(velocity) if self.nesterov => velocity.f_mul_scalar(self.momentum)?.f_add_(&gradient)?,
            velocity => velocity.unwrap_or(gradient),
        };
        let _ = weights.f_sub_(&step.f_mul_scalar(learning_rate)?)?;
        Ok(())
    }
}
