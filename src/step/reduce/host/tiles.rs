//! An optimizer's step on a slice of weights or on scattered rows, a tile at a time, or on a whole parameter.

use tch::Tensor;

use super::tree::{Addends, TILE, TileSums, sum_whole};
use crate::Result;
use crate::device::{Floats, all_finite};
use crate::nn::{Rows, RowsRef};
use crate::optim::Update;
use crate::step::reduce::reducer::UpdateRule;

impl UpdateRule<'_> {
    fn apply(
        &self,
        gradient: &[f32],
        weights: &mut [f32],
        state: &mut [&mut [f32]],
        scaled: &mut Vec<f32>,
    ) -> Result<()> {
        let Self { optimizer, count, learning_rate, scale, ema, .. } = *self;
        if !all_finite(gradient) {
            return Err(self.non_finite());
        }
        if scale != 1.0 {
            scaled.clear();
            scaled.extend(gradient.iter().map(|value| value * scale));
        }
        let gradient = if scale == 1.0 { gradient } else { scaled };
        let (state, average) = state.split_at_mut(state.len() - usize::from(ema.is_some()));
        optimizer.update(Update { weights, gradient, state, count, learning_rate });
        if let Some(gain) = ema {
            move_average(average[0], weights, gain);
        }
        Ok(())
    }

    /// Sums and updates in one pass. Looking for what is not finite beforehand would cost another.
    pub(super) fn apply_to_slice(
        &self,
        addends: &Addends,
        weights: &mut [f32],
        state: &mut [Vec<f32>],
    ) -> Result<()> {
        let mut sums = TileSums::of(addends);
        let mut scaled = Vec::new();
        let mut entries: Vec<_> = state.iter_mut().map(|values| values.chunks_mut(TILE)).collect();
        let mut tiles = Vec::with_capacity(entries.len());
        for weights in weights.chunks_mut(TILE) {
            tiles.clear();
            tiles.extend(entries.iter_mut().filter_map(Iterator::next));
            let gradient = sums.next_tile().expect("the gradient is as long as the weights");
            self.apply(gradient, weights, &mut tiles, &mut scaled)?;
        }
        Ok(())
    }

    /// Updates a whole parameter, and returns its new weights.
    pub(super) fn apply_to_parameter(
        &self,
        addends: &Addends,
        weights: &[f32],
        state: &mut [Vec<f32>],
    ) -> Result<Floats> {
        if self.optimizer.as_parameter_optimizer().is_none() {
            return self.apply_to_staged(addends, weights.to_vec(), state);
        }
        let gradient = sum_whole(addends);
        if !all_finite(&gradient) {
            return Err(self.non_finite());
        }
        let mut weights = Tensor::f_from_slice(weights)?;
        let mut entries =
            state.iter().map(|entry| Tensor::f_from_slice(entry)).collect::<Result<Vec<_>, _>>()?;
        self.apply_to_tensors(Tensor::f_from_slice(&gradient)?, &mut weights, &mut entries, None)?;
        for (entry, tensor) in state.iter_mut().zip(entries) {
            entry.copy_from_slice(&Floats::new(tensor)?);
        }
        Floats::new(weights)
    }

    /// Updates a parameter that is whole only for its stages. It rounds as the slices would, so a stage that only
    /// looks changes nothing.
    fn apply_to_staged(
        &self,
        addends: &Addends,
        mut weights: Vec<f32>,
        state: &mut [Vec<f32>],
    ) -> Result<Floats> {
        let (state, average) = state.split_at_mut(state.len() - usize::from(self.ema.is_some()));
        Self { ema: None, ..*self }.apply_to_slice(addends, &mut weights, state)?;
        let weights = Tensor::f_from_slice(&weights)?;
        let changed = self.after_update.map(|call| call.run(&weights, None)).transpose()?.flatten();
        let weights = Floats::new(changed.unwrap_or(weights))?;
        if let Some(gain) = self.ema {
            move_average(&mut average[0], &weights, gain);
        }
        Ok(weights)
    }

    /// `weights` and each entry of `state` hold a table's rows from `first` on. Returns the new rows.
    pub(super) fn apply_to_rows(
        &self,
        gradient: RowsRef,
        first: usize,
        weights: &mut [f32],
        state: &mut [Vec<f32>],
    ) -> Result<Rows> {
        let Some(width) = gradient.values.len().checked_div(gradient.ids.len()) else {
            return Ok(Rows::default());
        };
        let mut tables: Vec<_> =
            [weights].into_iter().chain(state.iter_mut().map(Vec::as_mut_slice)).collect();
        let mut tiles = vec![Vec::new(); tables.len()];
        let mut values = Vec::with_capacity(gradient.values.len());
        let rows = TILE.div_ceil(width);
        let mut scaled = Vec::new();
        for (ids, gradient) in gradient.ids.chunks(rows).zip(gradient.values.chunks(rows * width)) {
            let ranges =
                || ids.iter().map(|&id| (id as usize - first) * width).map(|start| start..start + width);
            for (tile, table) in tiles.iter_mut().zip(&tables) {
                tile.clear();
                ranges().for_each(|range| tile.extend_from_slice(&table[range]));
            }
            let (weights, state) = tiles.split_first_mut().expect("the weights are first");
            self.apply(
                gradient,
                weights,
                &mut state.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>(),
                &mut scaled,
            )?;
            for (tile, table) in tiles.iter().zip(&mut tables) {
                ranges().zip(tile.chunks(width)).for_each(|(range, row)| table[range].copy_from_slice(row));
            }
            values.extend_from_slice(&tiles[0]);
        }
        Ok(Rows { ids: gradient.ids.to_vec(), values })
    }
}

fn move_average(average: &mut [f32], weights: &[f32], gain: f64) {
    let gain = gain as f32;
    average.iter_mut().zip(weights).for_each(|(average, weight)| *average += (*weight - *average) * gain);
}
