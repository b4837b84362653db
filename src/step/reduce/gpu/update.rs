//! An optimizer's step on tensors.

use tch::Tensor;

use crate::Result;
use crate::optim::TensorUpdate;
use crate::step::reduce::reducer::UpdateRule;

impl UpdateRule<'_> {
    pub(super) fn apply_to_tensors(
        &self,
        mut gradient: Tensor,
        weights: &mut Tensor,
        state: &mut [Tensor],
    ) -> Result<()> {
        let Self { optimizer, count, learning_rate, scale, .. } = *self;
        if scale != 1.0 {
            let _ = gradient.f_mul_scalar_(f64::from(scale))?;
        }
        optimizer.update_tensors(TensorUpdate { weights, gradient: &gradient, state, count, learning_rate })
    }
}
