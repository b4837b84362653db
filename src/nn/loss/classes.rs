//! Finds classes that are out of range on a GPU, without a wait.
//!
//! CUDA's kernels assert on one. That spoils the device, and surfaces later, somewhere else or as an abort.

use tch::{Kind, Tensor};

use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct ClassCheck {
    /// The number of classes that were out of range, to be read with the losses.
    pub(super) wrong: Tensor,
    count: i64,
}

impl ClassCheck {
    /// Returns classes that are safe to use. On the CPU those are the given ones, since its kernels return an error.
    pub(super) fn clamp(
        classes: &Tensor,
        logits: &Tensor,
        weights: Option<&Tensor>,
    ) -> Result<(Tensor, Option<Self>)> {
        let shape = logits.size();
        let count = shape.get(1).or(shape.first()).copied().unwrap_or(0);
        let count = weights.map_or(count, |weights| count.min(weights.numel() as i64));
        if !classes.device().is_cuda()
            || !matches!(classes.f_kind()?, Kind::Int64 | Kind::Uint8)
            || count == 0
        {
            return Ok((classes.shallow_clone(), None));
        }
        let classes = classes.f_to_kind(Kind::Int64)?;
        let clamped = classes.f_clamp(0, count - 1)?;
        let wrong = clamped.f_ne_tensor(&classes)?.f_sum(Kind::Double)?;
        Ok((clamped, Some(Self { wrong, count })))
    }

    pub(super) fn error(&self, head: &str, wrong: f64) -> Error {
        Error::user(format!(
            "the cross-entropy {head:?} got {wrong} classes outside 0 to {}; give a logit for each class from 0 on, \
             and leave places out with Loss::masked_cross_entropy",
            self.count - 1
        ))
    }
}
