//! Rounds gradients and updates to bfloat16.
//!
//! Any subtree's gradient may be the one that travels, so each is rounded, whoever sums it. An update travels as
//! the change of the weights, and what rounding takes off it stays in the owner's master weights for the next step.

use half::bf16;

use crate::Result;
use crate::device::vectorised;

#[inline(always)]
fn narrowed(value: f32) -> u16 {
    bf16::from_f32(value).to_bits()
}

#[inline(always)]
fn widened(bits: u16) -> f32 {
    bf16::from_bits(bits).to_f32()
}

#[inline(always)]
pub(super) fn rounded(value: f32) -> f32 {
    widened(narrowed(value))
}

pub(super) fn round(values: &mut [f32]) {
    vectorised(
        #[inline(always)]
        move || values.iter_mut().for_each(|value| *value = rounded(*value)),
    );
}

pub(super) fn round_into(target: &mut [f32], values: &[f32]) {
    vectorised(
        #[inline(always)]
        move || target.iter_mut().zip(values).for_each(|(target, &value)| *target = rounded(value)),
    );
}

pub(super) fn widen_into(target: &mut [f32], values: &[u16]) {
    vectorised(
        #[inline(always)]
        move || target.iter_mut().zip(values).for_each(|(target, &bits)| *target = widened(bits)),
    );
}

pub(super) fn add_changes(weights: &mut [f32], changes: &[u16]) {
    vectorised(
        #[inline(always)]
        move || weights.iter_mut().zip(changes).for_each(|(weight, &change)| *weight += widened(change)),
    );
}

/// Returns the values in the floats of a message that was [`Packed`]. An odd number of them has a zero after it.
pub(super) fn unpacked(floats: &[f32]) -> &[u16] {
    bytemuck::cast_slice(floats)
}

/// Values in bfloat16, two in the place of each float of a message.
#[derive(Default)]
pub(super) struct Packed {
    floats: Vec<f32>,
    len: usize,
}

impl Packed {
    pub(super) fn reusing(mut floats: Vec<f32>) -> Self {
        floats.clear();
        Self { floats, len: 0 }
    }

    pub(super) fn into_floats(self) -> Vec<f32> {
        self.floats
    }

    pub(super) fn extend(&mut self, values: &[f32]) {
        let added = self.grow(values.len());
        vectorised(
            #[inline(always)]
            move || added.iter_mut().zip(values).for_each(|(bits, &value)| *bits = narrowed(value)),
        );
    }

    fn grow(&mut self, count: usize) -> &mut [u16] {
        let start = self.len;
        self.len += count;
        self.floats.resize(self.len.div_ceil(2), 0.0);
        &mut bytemuck::cast_slice_mut(&mut self.floats)[start..self.len]
    }

    /// Has `update` work on the master weights, which are the weights plus the last entry of `state`. It then moves
    /// the weights after them by a rounded change, and appends that change.
    ///
    /// The change is rounded towards zero, so no weight passes its master. A bound that a stage keeps then holds for both.
    pub(super) fn update_master_weights(
        &mut self,
        weights: &mut [f32],
        state: &mut [Vec<f32>],
        update: impl FnOnce(&mut [f32], &mut [Vec<f32>]) -> Result<()>,
    ) -> Result<()> {
        let (masters, state) = state.split_last_mut().expect("the residual is last");
        masters.iter_mut().zip(&*weights).for_each(|(residual, weight)| *residual += weight);
        update(masters, state)?;
        let changes = self.grow(weights.len());
        vectorised(
            #[inline(always)]
            move || {
                for ((master, weight), change) in masters.iter_mut().zip(weights).zip(changes) {
                    *change = ((*master - *weight).to_bits() >> u16::BITS) as u16;
                    *weight += widened(*change);
                    *master -= *weight;
                }
            },
        );
        Ok(())
    }
}
