//! One worker's slice of the parameters: its optimizer state, and the sum and update in one pass.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;

use super::squares::Squares;
use super::tree;
use crate::cluster::catch;
use crate::device::{all_finite, for_each_in_parallel};
use crate::nn::Weights;
use crate::operators::checkpoint::{Checkpoint, StatePart};
use crate::optim::{Optimizer, Recipe, Update};
use crate::{Error, Result};

/// The floats that one thread takes at a time.
const TASK: usize = 1 << 16;
/// The floats that are summed and then updated, while the sum is still in the nearest cache.
const STRIP: usize = 1 << 11;

/// The part of one parameter that lies in a shard.
pub(super) struct Segment {
    pub(super) parameter: usize,
    pub(super) in_parameter: Range<usize>,
    in_shard: usize,
}

pub(super) fn segments(weights: &Weights, shard: usize) -> Vec<Segment> {
    let shard = weights.flat().range(shard);
    let segments = weights.parameters().iter().enumerate().filter_map(|(parameter, about)| {
        let (start, end) = (about.range.start.max(shard.start), about.range.end.min(shard.end));
        let in_parameter = (start < end).then(|| start - about.range.start..end - about.range.start)?;
        Some(Segment { parameter, in_parameter, in_shard: start - shard.start })
    });
    segments.collect()
}

/// The subtrees that have a gradient for one segment, sorted by first rank.
pub(super) type Addends<'a> = Vec<(usize, &'a [f32])>;

pub(super) struct Shard {
    weights: Weights,
    index: usize,
    owned: Vec<Owned>,
}

struct Owned {
    segment: Segment,
    name: String,
    group: usize,
    /// `None` if it is frozen.
    optimizer: Option<Arc<dyn Optimizer>>,
    /// The updates that it has had.
    count: u64,
    /// Each entry of the optimizer's state, with a number for each weight.
    state: Vec<(&'static str, Vec<f32>)>,
}

struct Task<'a> {
    name: &'a str,
    optimizer: &'a dyn Optimizer,
    addends: &'a Addends<'a>,
    /// Where in the segment it starts.
    offset: usize,
    count: u64,
    learning_rate: f64,
    weights: &'a mut [f32],
    state: Vec<&'a mut [f32]>,
}

impl Shard {
    /// Also freezes the parameters that `recipe` says to.
    pub(super) fn new(weights: &Weights, index: usize, recipe: &Recipe) -> Result<Self> {
        let names: Vec<_> = weights.parameters().iter().map(|parameter| parameter.name.as_str()).collect();
        let groups = recipe.assign(&names)?;
        weights.freeze(groups.iter().map(|&group| recipe.optimizer(group).is_none()).collect());
        let owned = segments(weights, index).into_iter().map(|segment| {
            let (name, group) = (names[segment.parameter].to_owned(), groups[segment.parameter]);
            let optimizer = recipe.optimizer(group).cloned();
            let entries = optimizer.iter().flat_map(|optimizer| optimizer.state());
            let state =
                entries.map(|(entry, initial)| (entry, vec![initial; segment.in_parameter.len()])).collect();
            Owned { segment, name, group, optimizer, count: 0, state }
        });
        Ok(Self { weights: weights.clone(), index, owned: owned.collect() })
    }

    pub(super) fn segments(&self) -> usize {
        self.owned.len()
    }

    /// Of the summed gradient.
    pub(super) fn squares(&self, addends: &[Addends]) -> Squares {
        let used = addends.iter().filter_map(|addends| Some((addends, addends.first()?.1.len())));
        let tasks = used.flat_map(|(addends, len)| {
            (0..len).step_by(TASK).map(move |at| (addends, at..len.min(at + TASK)))
        });
        let total = Mutex::new(Squares::default());
        for_each_in_parallel(tasks.collect(), |(addends, range)| {
            let (mut scratch, mut squares) = (scratch(addends, range.len()), Squares::default());
            for start in range.clone().step_by(STRIP) {
                squares.add(tree::sum(addends, start..range.end.min(start + STRIP), &mut scratch));
            }
            total.lock().unwrap().merge(&squares);
        });
        total.into_inner().unwrap()
    }

    /// Takes one step at each group's rate, with the gradient times `scale`. A segment with no
    /// addends keeps its weights and its state.
    ///
    /// A gradient that is not finite is an error, and never reaches a weight. Other weights may
    /// have changed by then: looking first would cost a pass over the whole gradient.
    pub(super) fn update(&mut self, addends: &[Addends], rates: &[f64], scale: f32) -> Result<()> {
        let failure = OnceLock::new();
        self.weights.flat().write(self.index, |mut weights| {
            let (mut tasks, mut passed) = (Vec::new(), 0);
            for (Owned { segment, name, group, optimizer, count, state }, addends) in
                self.owned.iter_mut().zip(addends)
            {
                let Some(optimizer) = optimizer.as_deref().filter(|_| !addends.is_empty()) else { continue };
                *count += 1;
                let mut state: Vec<_> = state.iter_mut().map(|(_, values)| &mut values[..]).collect();
                for offset in (0..segment.in_parameter.len()).step_by(TASK) {
                    let (start, len) =
                        (segment.in_shard + offset, TASK.min(segment.in_parameter.len() - offset));
                    let state = state.iter_mut().map(|rest| carve(rest, 0, len)).collect();
                    let (weights, learning_rate) = (carve(&mut weights, start - passed, len), rates[*group]);
                    tasks.push(Task {
                        name,
                        optimizer,
                        addends,
                        offset,
                        count: *count,
                        learning_rate,
                        weights,
                        state,
                    });
                    passed = start + len;
                }
            }
            for_each_in_parallel(tasks, |task| {
                if let Err(error) = catch(|| task.run(scale)) {
                    let _ = failure.set(error);
                }
            });
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// A copy of the optimizer state.
    pub(super) fn save(&self) -> Vec<StatePart> {
        let part = |owned: &Owned| {
            let copy = |values: &[f32]| Bytes::copy_from_slice(bytemuck::cast_slice(values));
            StatePart {
                parameter: owned.name.clone(),
                offset: owned.segment.in_parameter.start,
                count: owned.count,
                entries: owned
                    .state
                    .iter()
                    .map(|(entry, values)| ((*entry).to_owned(), copy(values)))
                    .collect(),
            }
        };
        self.owned.iter().map(part).collect()
    }

    /// Takes back what [`save`](Self::save) gave on this worker.
    pub(super) fn adopt(&mut self, parts: &[StatePart]) {
        for (owned, part) in self.owned.iter_mut().zip(parts) {
            owned.count = part.count;
            for ((_, values), (_, bytes)) in owned.state.iter_mut().zip(&part.entries) {
                bytemuck::cast_slice_mut(values).copy_from_slice(bytes);
            }
        }
    }

    pub(super) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let stored = checkpoint.optimizer_state()?;
        for owned in &mut self.owned {
            owned.count = checkpoint.state.updates.get(&owned.name).copied().unwrap_or(0);
            // A parameter that was frozen or unused until now starts with fresh state.
            for (entry, values) in owned.state.iter_mut().filter(|_| owned.count > 0) {
                stored.copy(&owned.name, entry, owned.segment.in_parameter.start, values)?;
            }
        }
        Ok(())
    }
}

/// Skips `gap` floats of `rest`, and takes the next `len` off it.
fn carve<'a>(rest: &mut &'a mut [f32], gap: usize, len: usize) -> &'a mut [f32] {
    &mut rest.split_off_mut(..gap + len).expect("segments lie in the shard")[gap..]
}

fn scratch(addends: &Addends, len: usize) -> Vec<f32> {
    let highest = addends.last().map_or(0, |(rank, _)| *rank);
    vec![0.0; tree::scratch_per_element(highest) * STRIP.min(len)]
}

impl Task<'_> {
    fn run(mut self, scale: f32) -> Result<()> {
        let (mut scratch, mut scaled) = (scratch(self.addends, self.weights.len()), Vec::new());
        for (weights, start) in self.weights.chunks_mut(STRIP).zip((self.offset..).step_by(STRIP)) {
            let mut gradient = tree::sum(self.addends, start..start + weights.len(), &mut scratch);
            if !all_finite(gradient) {
                return Err(Error::non_finite(format!("the gradient of {:?}", self.name)));
            }
            if scale != 1.0 {
                scaled.clear();
                scaled.extend(gradient.iter().map(|value| value * scale));
                gradient = &scaled;
            }
            let state = self.state.iter_mut().map(|rest| carve(rest, 0, weights.len())).collect();
            let Self { count, learning_rate, .. } = self;
            self.optimizer.update(Update { weights, gradient, state, count, learning_rate });
        }
        Ok(())
    }
}
