//! An embedding table on a GPU. The ids stay on the host, so no step waits to learn how many there are.

use tch::{Kind, Tensor};

use crate::Result;
use crate::device::{bytes_of, upload};
use crate::operators::allreduce::Rule;
use crate::operators::allreduce::state::{Held, Initial};

const ABSENT: u32 = u32::MAX;

pub(super) struct Table {
    weights: Tensor,
    state: Vec<Tensor>,
    /// This step's lookups on this worker: the ids, and a row of gradient for each.
    pub(super) uses: Vec<(Vec<u32>, Tensor)>,
    /// For each row, its place in the list that is being made. All are absent between calls.
    places: Vec<u32>,
    /// The rows that any worker has looked up, and their gradient.
    pub(super) summed: Option<(Tensor, Tensor)>,
}

impl Table {
    pub(super) fn new(parameter: usize, weights: Tensor, initial: &Initial) -> Result<Self> {
        let entries = initial.state(parameter, 0..weights.numel())?;
        let state = entries
            .iter()
            .map(|entry| Tensor::f_from_slice(entry)?.f_to_device(weights.device())?.f_view_as(&weights));
        Ok(Self {
            state: state.collect::<Result<_, _>>()?,
            places: vec![ABSENT; weights.size()[0] as usize],
            weights,
            uses: Vec::new(),
            summed: None,
        })
    }

    /// Each once.
    pub(super) fn own_ids(&mut self) -> Vec<u32> {
        let ids = distinct(&mut self.places, self.uses.iter().flat_map(|(ids, _)| ids));
        ids.iter().for_each(|&id| self.places[id as usize] = ABSENT);
        ids
    }

    /// This worker's gradient, with a row for each of all workers' ids. It is then summed in place.
    pub(super) fn spread<'a>(&mut self, all_ids: impl Iterator<Item = &'a u32>) -> Result<Option<Tensor>> {
        let (ids, device) = (distinct(&mut self.places, all_ids), self.weights.device());
        let indices = |numbers: Vec<i64>| upload(Tensor::f_from_slice(&numbers)?, device);
        if ids.is_empty() {
            self.uses.clear();
            return Ok(None);
        }
        let mut gradient =
            Tensor::f_zeros([ids.len() as i64, self.weights.size()[1]], (Kind::Float, device))?;
        for (used, rows) in self.uses.drain(..) {
            let places = used.iter().map(|&id| i64::from(self.places[id as usize]));
            let _ = gradient.f_index_add_(0, &indices(places.collect())?, &rows)?;
        }
        ids.iter().for_each(|&id| self.places[id as usize] = ABSENT);
        self.summed = Some((indices(ids.into_iter().map(i64::from).collect())?, gradient.shallow_clone()));
        Ok(Some(gradient))
    }

    pub(super) fn update(&mut self, rule: Rule) -> Result<()> {
        let Some((ids, gradient)) = self.summed.take() else { return Ok(()) };
        let mut weights = self.weights.f_index_select(0, &ids)?;
        let mut state =
            self.state.iter().map(|entry| entry.f_index_select(0, &ids)).collect::<Result<Vec<_>, _>>()?;
        rule.apply_to_tensors(gradient, &mut weights, &mut state)?;
        for (table, rows) in self.state.iter_mut().zip(state).chain([(&mut self.weights, weights)]) {
            let _ = table.f_index_copy_(0, &ids, &rows)?;
        }
        Ok(())
    }

    pub(super) fn state(&self, parameter: usize) -> Result<Held> {
        Ok(Held {
            parameter,
            offset: 0,
            entries: self.state.iter().map(|entry| Ok(bytes_of(entry)?.into())).collect::<Result<_>>()?,
        })
    }
}

/// In the order in which they first come. It notes each one's place.
fn distinct<'a>(places: &mut [u32], ids: impl Iterator<Item = &'a u32>) -> Vec<u32> {
    let mut found = Vec::new();
    for &id in ids {
        if places[id as usize] == ABSENT {
            places[id as usize] = found.len() as u32;
            found.push(id);
        }
    }
    found
}
