//! One parameter's optimizer in one step, applied to a run of its weights or to scattered rows.

use crate::device::all_finite;
use crate::nn::{Rows, RowsRef};
use crate::optim::{Optimizer, Update};
use crate::{Error, Result};

/// The floats that are summed or gathered and then updated, while they are in the nearest cache.
pub(super) const STRIP: usize = 1 << 11;

#[derive(Clone, Copy)]
pub(super) struct Rule<'a> {
    pub(super) name: &'a str,
    pub(super) optimizer: &'a dyn Optimizer,
    pub(super) count: u64,
    pub(super) learning_rate: f64,
    /// Of the gradient.
    pub(super) scale: f32,
}

impl Rule<'_> {
    pub(super) fn apply(&self, gradient: &[f32], weights: &mut [f32], state: Vec<&mut [f32]>) -> Result<()> {
        let Self { name, optimizer, count, learning_rate, scale } = *self;
        if !all_finite(gradient) {
            return Err(Error::non_finite(format!("the gradient of {name:?}")));
        }
        let scaled: Option<Vec<_>> =
            (scale != 1.0).then(|| gradient.iter().map(|value| value * scale).collect());
        let (gradient, state) = (scaled.as_deref().unwrap_or(gradient), state.into_iter().collect());
        optimizer.update(Update { weights, gradient, state, count, learning_rate });
        Ok(())
    }

    /// `weights` and each entry of `state` hold a table's rows from `first` on. Returns the new rows.
    pub(super) fn apply_to_rows<'a>(
        &self,
        gradient: RowsRef,
        first: usize,
        weights: &'a mut [f32],
        state: Vec<&'a mut [f32]>,
    ) -> Result<Rows> {
        let Some(width) = gradient.values.len().checked_div(gradient.ids.len()) else {
            return Ok(Rows::default());
        };
        let mut tables: Vec<_> = [weights].into_iter().chain(state).collect();
        let (mut strips, mut values) =
            (vec![Vec::new(); tables.len()], Vec::with_capacity(gradient.values.len()));
        let rows = STRIP.div_ceil(width);
        for (ids, gradient) in gradient.ids.chunks(rows).zip(gradient.values.chunks(rows * width)) {
            let places =
                || ids.iter().map(|&id| (id as usize - first) * width).map(|start| start..start + width);
            for (strip, table) in strips.iter_mut().zip(&tables) {
                strip.clear();
                places().for_each(|place| strip.extend_from_slice(&table[place]));
            }
            let (weights, state) = strips.split_first_mut().expect("the weights are first");
            self.apply(gradient, weights, state.iter_mut().map(Vec::as_mut_slice).collect())?;
            for (strip, table) in strips.iter().zip(&mut tables) {
                places().zip(strip.chunks(width)).for_each(|(place, row)| table[place].copy_from_slice(row));
            }
            values.extend_from_slice(&strips[0]);
        }
        Ok(Rows { ids: gradient.ids.to_vec(), values })
    }
}
