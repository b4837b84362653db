//! Stochastic gradient descent.

use super::{Optimizer, Update, check_fraction};
use crate::Result;
use crate::device::vectorised;

/// Gradient descent as in `torch.optim.SGD`: `u ← momentum · u + g`, then `w ← w − rate · u`.
///
/// The rate stays outside the velocity, so changing it needs none of Horovod's momentum correction.
#[derive(Clone, Debug)]
pub struct Sgd {
    learning_rate: f64,
    momentum: f64,
}

impl Sgd {
    /// Plain descent, with no momentum.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, momentum: 0.0 }
    }

    /// How much of the velocity is kept from step to step.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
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
        check_fraction("SGD's momentum", self.momentum)
    }

    fn update(&self, Update { weights, gradient, mut state, learning_rate, .. }: Update) {
        let (rate, momentum) = (learning_rate as f32, self.momentum as f32);
        let pairs = weights.iter_mut().zip(gradient);
        vectorised(
            #[inline(always)]
            move || match state.pop() {
                None => pairs.for_each(|(weight, gradient)| *weight -= rate * gradient),
                Some(velocity) => {
                    for ((weight, gradient), velocity) in pairs.zip(velocity) {
                        *velocity = momentum * *velocity + gradient;
                        *weight -= rate * *velocity;
                    }
                }
            },
        );
    }
}
