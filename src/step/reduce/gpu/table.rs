//! An embedding table on a GPU. The ids stay on the host, so no step waits to learn how many there are.

use tch::{Kind, Tensor};

use crate::Result;
use crate::device::{bytes_of, upload};
use crate::step::reduce::initial_state::InitialState;
use crate::step::reduce::reducer::{SliceState, UpdateRule};

const ABSENT: u32 = u32::MAX;

pub(super) struct GpuTable {
    weights: Tensor,
    state: Vec<Tensor>,
    /// This step's lookups on this worker: the ids, and a row of gradient for each.
    pub(super) uses: Vec<(Vec<u32>, Tensor)>,
    /// For each row, its position in the list that is being made. All are absent between calls.
    positions: Vec<u32>,
    /// The rows that any worker has looked up, and their gradient.
    pub(super) summed: Option<(Tensor, Tensor)>,
    /// A stage gets the rows in ascending order.
    sorts: bool,
}

impl GpuTable {
    pub(super) fn new(parameter: usize, weights: Tensor, initial: &InitialState) -> Result<Self> {
        let entries = initial.state(parameter, 0..weights.numel())?;
        let state = entries
            .iter()
            .map(|entry| Tensor::f_from_slice(entry)?.f_to_device(weights.device())?.f_view_as(&weights));
        Ok(Self {
            state: state.collect::<Result<_, _>>()?,
            positions: vec![ABSENT; weights.size()[0] as usize],
            weights,
            uses: Vec::new(),
            summed: None,
            sorts: initial.assignment.is_whole(parameter),
        })
    }

    /// Returns the ids that this worker has looked up, each once.
    pub(super) fn own_ids(&mut self) -> Vec<u32> {
        let ids = distinct(&mut self.positions, self.uses.iter().flat_map(|(ids, _)| ids));
        ids.iter().for_each(|&id| self.positions[id as usize] = ABSENT);
        ids
    }

    /// Returns this worker's gradient, with a row for each of all workers' ids. It is then summed in place.
    pub(super) fn gradient_over<'a>(
        &mut self,
        all_ids: impl Iterator<Item = &'a u32>,
    ) -> Result<Option<Tensor>> {
        let mut ids = distinct(&mut self.positions, all_ids);
        if self.sorts {
            ids.sort_unstable();
            ids.iter().zip(0..).for_each(|(&id, position)| self.positions[id as usize] = position);
        }
        let device = self.weights.device();
        let indices = |numbers: Vec<i64>| upload(Tensor::f_from_slice(&numbers)?, device);
        if ids.is_empty() {
            self.uses.clear();
            return Ok(None);
        }
        let mut gradient =
            Tensor::f_zeros([ids.len() as i64, self.weights.size()[1]], (Kind::Float, device))?;
        for (used, rows) in self.uses.drain(..) {
            let positions = used.iter().map(|&id| i64::from(self.positions[id as usize]));
            let _ = gradient.f_index_add_(0, &indices(positions.collect())?, &rows)?;
        }
        ids.iter().for_each(|&id| self.positions[id as usize] = ABSENT);
        self.summed = Some((indices(ids.into_iter().map(i64::from).collect())?, gradient.shallow_clone()));
        Ok(Some(gradient))
    }

    pub(super) fn update(&mut self, rule: UpdateRule) -> Result<()> {
        let Some((ids, gradient)) = self.summed.take() else { return Ok(()) };
        let mut weights = self.weights.f_index_select(0, &ids)?;
        let mut state =
            self.state.iter().map(|entry| entry.f_index_select(0, &ids)).collect::<Result<Vec<_>, _>>()?;
        rule.apply_to_tensors(gradient, &mut weights, &mut state, Some(&ids))?;
        for (table, rows) in self.state.iter_mut().zip(state).chain([(&mut self.weights, weights)]) {
            let _ = table.f_index_copy_(0, &ids, &rows)?;
        }
        Ok(())
    }

    pub(super) fn state(&self, parameter: usize) -> Result<SliceState> {
        Ok(SliceState {
            parameter,
            offset: 0,
            entries: self.state.iter().map(|entry| Ok(bytes_of(entry)?.into())).collect::<Result<_>>()?,
        })
    }
}

/// Returns the distinct ids in the order in which they first come, and notes each one's position.
fn distinct<'a>(positions: &mut [u32], ids: impl Iterator<Item = &'a u32>) -> Vec<u32> {
    let mut found = Vec::new();
    for &id in ids {
        if positions[id as usize] == ABSENT {
            positions[id as usize] = found.len() as u32;
            found.push(id);
        }
    }
    found
}
