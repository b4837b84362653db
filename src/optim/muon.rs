//! Muon.

use tch::{Kind, Tensor};

use super::checks::{check_fraction, check_weight_decay};
use super::optimizer::{Optimizer, ParameterOptimizer, ParameterUpdate};
use crate::{Error, Result};

/// The coefficients, steps and epsilon of the Newton-Schulz iteration are PyTorch's.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.7750, 2.0315];
const ITERATIONS: usize = 5;
const EPSILON: f64 = 1e-7;

/// The equivalent of `torch.optim.Muon`, which orthogonalises the momentum of each matrix. A convolution's kernel counts
/// as a matrix with a row for each output.
///
/// Give it the hidden layers' matrices, and all other parameters to Adam. It iterates in `bf16` on a GPU, as PyTorch
/// does, and in `f32` on the CPU, where `bf16` can be far slower.
///
/// ```
/// use epochflow::optim::schedule::Constant;
/// use epochflow::optim::{Adam, Muon, Recipe};
///
/// let recipe = Recipe::new(Adam::new(1e-3)).group("blocks.*.linear?.weight", Muon::new(0.02), Constant);
/// ```
#[derive(Clone, Debug)]
pub struct Muon {
    learning_rate: f64,
    weight_decay: f64,
    momentum: f64,
    nesterov: bool,
    matches_adamw: bool,
}

impl Muon {
    /// Creates one with PyTorch's defaults: a decoupled weight decay of 0.1, and Nesterov's momentum at 0.95.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, weight_decay: 0.1, momentum: 0.95, nesterov: true, matches_adamw: false }
    }

    /// Makes each step first shrink the weights by `rate · weight_decay` of themselves.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Sets how much of the momentum is kept from step to step.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Uses plain momentum, as PyTorch's `nesterov=False` does.
    pub fn without_nesterov(self) -> Self {
        Self { nesterov: false, ..self }
    }

    /// Scales each matrix's step to the size of AdamW's, so that rates which were tuned for that carry over.
    #[doc(alias = "adjust_lr_fn")]
    pub fn match_rms_adamw(self) -> Self {
        Self { matches_adamw: true, ..self }
    }
}

impl ParameterOptimizer for Muon {
    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn state(&self) -> Vec<(&'static str, f32)> {
        vec![("momentum_buffer", 0.0)]
    }

    fn check(&self) -> Result<()> {
        check_weight_decay(self.weight_decay).and(check_fraction("Muon's momentum", self.momentum))
    }

    fn check_parameter(&self, name: &str, shape: &[i64]) -> Result<()> {
        if shape.len() < 2 {
            return Err(Error::settings(format!(
                "Muon takes matrices, and {name:?} has the shape {shape:?}; give it to another optimizer with Recipe::group"
            )));
        }
        Ok(())
    }

    fn without_weight_decay(&self) -> Option<Box<dyn Optimizer>> {
        Some(Box::new(self.clone().weight_decay(0.0)))
    }

    fn update_parameter(&self, update: ParameterUpdate) -> Result<()> {
        let ParameterUpdate { weights, gradient, state, learning_rate, .. } = update;
        let momentum = state[0].f_lerp_(gradient, 1.0 - self.momentum)?;
        let direction = if self.nesterov { gradient.f_lerp(&momentum, self.momentum)? } else { momentum };
        let matrix = direction.f_flatten(1, -1)?;
        let (rows, columns) = matrix.size2()?;
        let [rows, columns] = [rows as f64, columns as f64];
        let scale = if self.matches_adamw {
            0.2 * rows.max(columns).sqrt()
        } else {
            (rows / columns).max(1.0).sqrt()
        };
        let step =
            if rows > columns { orthogonalised(&matrix.f_tr()?)?.f_tr()? } else { orthogonalised(&matrix)? };
        let step =
            step.f_to_kind(Kind::Float)?.f_mul_scalar_(learning_rate * scale)?.f_reshape_as(weights)?;
        let _ = weights.f_mul_scalar_(1.0 - learning_rate * self.weight_decay)?.f_sub_(&step)?;
        Ok(())
    }
}

/// Brings a wide matrix's singular values near 1.
fn orthogonalised(matrix: &Tensor) -> Result<Tensor> {
    let [linear, cubic, quintic] = COEFFICIENTS;
    let matrix = matrix.f_to_kind(if matrix.device().is_cuda() { Kind::BFloat16 } else { Kind::Float })?;
    let mut matrix = matrix.f_div(&matrix.f_norm()?.f_clamp_min(EPSILON)?)?;
    for _ in 0..ITERATIONS {
        let gram = matrix.f_mm(&matrix.f_tr()?)?;
        let factor = gram.f_mul_scalar(cubic)?.f_addmm_(&gram.f_mul_scalar(quintic)?, &gram)?;
        matrix = matrix.f_mul_scalar(linear)?.f_addmm_(&factor, &matrix)?;
    }
    Ok(matrix)
}
