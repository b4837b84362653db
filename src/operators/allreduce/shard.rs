//! One worker's slice of the parameters: its optimizer state, and the sum and update in one pass.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;

use super::rule::{Rule, STRIP};
use super::squares::Squares;
use super::tree;
use crate::Result;
use crate::cluster::catch;
use crate::device::for_each_in_parallel;
use crate::nn::{Rows, RowsRef, Weights};
use crate::operators::checkpoint::{Checkpoint, StatePart};
use crate::optim::{Optimizer, Recipe};

/// The floats that one thread takes at a time.
const TASK: usize = 1 << 16;

/// The part of one parameter that lies in a shard.
pub(super) struct Segment {
    pub(super) parameter: usize,
    pub(super) in_parameter: Range<usize>,
    in_shard: usize,
    /// That of the rows, if it is a table.
    width: Option<usize>,
}

impl Segment {
    /// Their ids, if it is a table.
    pub(super) fn rows(&self) -> Option<Range<usize>> {
        self.width.map(|width| self.in_parameter.start / width..self.in_parameter.end / width)
    }
}

pub(super) fn segments(weights: &Weights, shard: usize) -> Vec<Segment> {
    let segments = weights.parameters().iter().enumerate().filter_map(|(parameter, about)| {
        let (shard, width) =
            (weights.flat_of(parameter).range(shard), about.table.as_ref().map(|_| about.shape[1] as usize));
        let (start, end) = (about.range.start.max(shard.start), about.range.end.min(shard.end));
        let in_parameter = (start < end).then(|| start - about.range.start..end - about.range.start)?;
        Some(Segment { parameter, in_parameter, in_shard: start - shard.start, width })
    });
    segments.collect()
}

/// The subtrees that have a gradient for one segment, sorted by first rank.
#[derive(Default)]
pub(super) struct Addends<'a> {
    pub(super) dense: Vec<(usize, &'a [f32])>,
    /// Instead, if it is a table.
    pub(super) rows: Vec<(usize, RowsRef<'a>)>,
}

/// The new weights of the rows that a step has changed, by the table's place among the parameters.
pub(super) type Changed = Vec<(usize, Rows)>;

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
    rule: Rule<'a>,
    addends: &'a [(usize, &'a [f32])],
    /// Where in the segment it starts.
    offset: usize,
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

    pub(super) fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.owned.iter().map(|owned| &owned.segment)
    }

    /// Of the summed gradient.
    pub(super) fn squares(&self, addends: &[Addends]) -> Squares {
        let used =
            addends.iter().filter_map(|addends| Some((&addends.dense, addends.dense.first()?.1.len())));
        let tasks = used.flat_map(|(addends, len)| {
            (0..len).step_by(TASK).map(move |at| (addends, at..len.min(at + TASK)))
        });
        let total = Mutex::new(Squares::default());
        for_each_in_parallel(tasks.collect(), |(addends, range)| {
            let (mut scratch, mut squares) = (scratch(addends, range.len()), Squares::default());
            for start in range.clone().step_by(STRIP) {
                squares.add([tree::sum(addends, start..range.end.min(start + STRIP), &mut scratch)]);
            }
            total.lock().unwrap().merge(&squares);
        });
        let mut total = total.into_inner().unwrap();
        for Addends { rows, .. } in addends.iter().filter(|addends| !addends.rows.is_empty()) {
            total.add(tree::sum_rows(rows, &mut Rows::default()).iter().map(|(_, row)| row));
        }
        total
    }

    /// Takes one step at each group's rate, with the gradient times `scale`. A segment with no
    /// addends keeps its weights and its state.
    ///
    /// A gradient that is not finite is an error, and never reaches a weight. Other weights may
    /// have changed by then: looking first would cost a pass over the whole gradient.
    pub(super) fn update(&mut self, addends: &[Addends], rates: &[f64], scale: f32) -> Result<Changed> {
        self.update_dense(addends, rates, scale)?;
        let mut tables = Vec::new();
        for (Owned { segment, name, group, optimizer, count, state }, addends) in
            self.owned.iter_mut().zip(addends)
        {
            let Some(optimizer) = optimizer.as_deref().filter(|_| !addends.rows.is_empty()) else { continue };
            *count += 1;
            let rule = Rule { name, optimizer, count: *count, learning_rate: rates[*group], scale };
            tables.push((&*segment, rule, state, &addends.rows));
        }
        let changed = Mutex::new(Vec::new());
        for_each_in_parallel(tables, |(segment, rule, state, addends)| {
            let first = segment.rows().expect("only tables have rows").start;
            let state = state.iter_mut().map(|(_, values)| &mut values[..]).collect();
            let rows = self.weights.flat_of(segment.parameter).write(self.index, |weights| {
                catch(|| {
                    rule.apply_to_rows(tree::sum_rows(addends, &mut Rows::default()), first, weights, state)
                })
            });
            changed.lock().unwrap().push(rows.map(|rows| (segment.parameter, rows)));
        });
        changed.into_inner().unwrap().into_iter().collect()
    }

    fn update_dense(&mut self, addends: &[Addends], rates: &[f64], scale: f32) -> Result<()> {
        let failure = OnceLock::new();
        self.weights.flat().write(self.index, |mut weights| {
            let (mut tasks, mut passed) = (Vec::new(), 0);
            for (Owned { segment, name, group, optimizer, count, state }, Addends { dense: addends, .. }) in
                self.owned.iter_mut().zip(addends)
            {
                let Some(optimizer) = optimizer.as_deref().filter(|_| !addends.is_empty()) else { continue };
                *count += 1;
                let rule = Rule { name, optimizer, count: *count, learning_rate: rates[*group], scale };
                let mut state: Vec<_> = state.iter_mut().map(|(_, values)| &mut values[..]).collect();
                for offset in (0..segment.in_parameter.len()).step_by(TASK) {
                    let (start, len) =
                        (segment.in_shard + offset, TASK.min(segment.in_parameter.len() - offset));
                    let state = state.iter_mut().map(|rest| carve(rest, 0, len)).collect();
                    let weights = carve(&mut weights, start - passed, len);
                    tasks.push(Task { rule, addends, offset, weights, state });
                    passed = start + len;
                }
            }
            for_each_in_parallel(tasks, |task| {
                if let Err(error) = catch(|| task.run()) {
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

fn scratch(addends: &[(usize, &[f32])], len: usize) -> Vec<f32> {
    let highest = addends.last().map_or(0, |(rank, _)| *rank);
    vec![0.0; tree::scratch_per_element(highest) * STRIP.min(len)]
}

impl Task<'_> {
    fn run(mut self) -> Result<()> {
        let mut scratch = scratch(self.addends, self.weights.len());
        for (weights, start) in self.weights.chunks_mut(STRIP).zip((self.offset..).step_by(STRIP)) {
            let gradient = tree::sum(self.addends, start..start + weights.len(), &mut scratch);
            let state = self.state.iter_mut().map(|rest| carve(rest, 0, weights.len())).collect();
            self.rule.apply(gradient, weights, state)?;
        }
        Ok(())
    }
}
