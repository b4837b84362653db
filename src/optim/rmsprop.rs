//! RMSprop.

use super::checks::{check_fraction, check_positive, check_weight_decay};
use super::optimizer::{Optimizer, TensorUpdate, Update};
use crate::Result;
use crate::device::vectorised;

/// RMSprop as in `torch.optim.RMSprop`. It divides the gradient by the root of its running mean square.
#[derive(Clone, Debug)]
pub struct RmsProp {
    learning_rate: f64,
    alpha: f64,
    epsilon: f64,
    momentum: f64,
    weight_decay: f64,
}

impl RmsProp {
    /// Creates an optimizer with an alpha of 0.99, an epsilon of 1e-8 and no momentum.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, alpha: 0.99, epsilon: 1e-8, momentum: 0.0, weight_decay: 0.0 }
    }

    /// Sets how much of the mean square is kept from step to step: Keras's `rho`.
    #[doc(alias = "rho")]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Sets the number that is added to the root of the mean square.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets how much of the velocity is kept from step to step.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Adds this much of each weight to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl Optimizer for RmsProp {
    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn state(&self) -> Vec<(&'static str, f32)> {
        let velocity = (self.momentum != 0.0).then_some(("momentum_buffer", 0.0));
        [("square_avg", 0.0)].into_iter().chain(velocity).collect()
    }

    fn check(&self) -> Result<()> {
        check_fraction("RMSprop's alpha", self.alpha)?;
        check_fraction("RMSprop's momentum", self.momentum)?;
        check_positive("RMSprop's epsilon", self.epsilon)?;
        check_weight_decay(self.weight_decay)
    }

    fn without_weight_decay(&self) -> Option<Box<dyn Optimizer>> {
        Some(Box::new(self.clone().weight_decay(0.0)))
    }

    fn update(&self, Update { weights, gradient, state, learning_rate, .. }: Update) {
        let rate = learning_rate as f32;
        let gain = (1.0 - self.alpha) as f32;
        let epsilon = self.epsilon as f32;
        let momentum = self.momentum as f32;
        let decay = self.weight_decay as f32;
        let mut state = state.iter_mut().map(|entry| &mut **entry);
        let elements =
            weights.iter_mut().zip(gradient).zip(state.next().expect("RMSprop asks for a mean square"));
        let scaled = |weight: f32, gradient: f32, square: &mut f32| {
            let gradient = gradient + decay * weight;
            *square += (gradient * gradient - *square) * gain;
            gradient / (square.sqrt() + epsilon)
        };
        vectorised(
            #[inline(always)]
            move || match state.next() {
                None => elements.for_each(|((weight, &gradient), square)| {
                    *weight -= rate * scaled(*weight, gradient, square)
                }),
                Some(velocity) => {
                    for (((weight, &gradient), square), velocity) in elements.zip(velocity) {
                        *velocity = momentum * *velocity + scaled(*weight, gradient, square);
                        *weight -= rate * *velocity;
                    }
                }
            },
        );
    }

    fn update_tensors(&self, update: TensorUpdate) -> Result<()> {
        let gradient = update.decayed(self.weight_decay)?;
        let TensorUpdate { weights, state, learning_rate, .. } = update;
        let root = state[0]
            .f_lerp_(&gradient.f_square()?, 1.0 - self.alpha)?
            .f_sqrt()?
            .f_add_scalar_(self.epsilon)?;
        let step = match state.get_mut(1) {
            Some(velocity) => velocity.f_mul_scalar_(self.momentum)?.f_addcdiv_(&gradient, &root)?,
            None => gradient.f_div(&root)?,
        };
        let _ = weights.f_sub_(&step.f_mul_scalar(learning_rate)?)?;
        Ok(())
    }
}
