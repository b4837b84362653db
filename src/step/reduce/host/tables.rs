//! A worker's rows of each embedding table. Only the rows that were looked up travel.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::gradient_buffer::{GradientBuffer, PartialSums, Published};
use super::shard::slice_state;
use super::squares::SumOfSquares;
use super::tree;
use crate::Result;
use crate::cluster::{Message, MessageWriter, ProcessGroup, Tag};
use crate::device::for_each_in_parallel;
use crate::nn::{Rows, RowsRef, Weights};
use crate::panics::catch;
use crate::step::reduce::initial_state::InitialState;
use crate::step::reduce::reducer::{SliceState, UpdateRule};
use crate::step::reduce::stages::StageCall;

/// A table message's metadata: the table, the first micro-batch and the length of each list of rows in it.
type Metadata = Vec<(usize, usize, usize)>;

pub(super) struct Tables {
    weights: Weights,
    worker: usize,
    /// Each table's optimizer state, by the table's index among the parameters.
    state: BTreeMap<usize, Vec<Vec<f32>>>,
    /// This step's gradients from other processes.
    pub(super) messages: Vec<Message>,
    /// This step's gradients of the tables that have passed through stages.
    pub(super) staged: BTreeMap<usize, Rows>,
}

/// The new weights of the rows that a step has changed, by table.
pub(super) type Changed = Vec<(usize, Rows)>;

impl Tables {
    pub(super) fn new(weights: &Weights, worker: usize, initial: &InitialState) -> Result<Self> {
        let tables = weights
            .parameters()
            .iter()
            .enumerate()
            .filter_map(|(at, about)| Some((at, about.table.as_ref()?)));
        let state = tables
            .map(|(at, table)| Ok((at, initial.state(at, table.range(worker))?)))
            .collect::<Result<_>>()?;
        Ok(Self { weights: weights.clone(), worker, state, messages: Vec::new(), staged: BTreeMap::new() })
    }

    pub(super) fn parameters(&self) -> impl Iterator<Item = usize> + Clone {
        self.state.keys().copied()
    }

    /// Returns the job that sends this process's gradients for the rows of `owner`, with its whole subtrees summed.
    pub(super) fn send_job(
        &self,
        published: &Published,
        owner: usize,
        tag: Tag,
        roots: Arc<[usize]>,
    ) -> impl FnOnce(&mut MessageWriter) -> io::Result<()> + use<> {
        let tables: Vec<_> = self
            .parameters()
            .map(|table| (table, ids_of(&self.weights, table, owner), published.parts[table].clone()))
            .collect();
        move |writer| {
            let mut subtrees = Vec::new();
            for (table, ids, parts) in &tables {
                let addends: Vec<_> = local_rows(parts, ids).collect();
                let whole = addends.chunk_by(|left, right| roots[left.0] == roots[right.0]);
                subtrees.extend(whole.map(|addends| (*table, addends.to_vec(), Rows::default())));
            }
            send(
                writer,
                tag,
                subtrees
                    .iter_mut()
                    .map(|(table, addends, sum)| (*table, addends[0].0, tree::sum_rows(addends, sum))),
            )
        }
    }

    /// Passes each table's gradient through its stages. All workers must call it.
    pub(super) fn run_stages(
        &mut self,
        gradients: &GradientBuffer,
        calls: &[Option<StageCall>],
        group: &ProcessGroup,
    ) -> Result<()> {
        for (table, call) in self.state.keys().filter_map(|&table| Some((table, calls[table]?))) {
            // The lock must not be held while other workers are waited for.
            let own =
                addends(&self.weights, self.worker, &gradients.published(), &self.messages, &self.staged)?
                    .get(&table)
                    .map(|addends| tree::sum_rows(addends, &mut Rows::default()).to_rows());
            let staged = self.run_on_all_rows(table, own.unwrap_or_default(), call, group)?;
            self.staged.insert(table, staged);
        }
        Ok(())
    }

    /// Passes the rows that a step has changed through the stages after the update. All workers must call it.
    pub(super) fn constrain(
        &self,
        changed: &mut Changed,
        rules: &[Option<UpdateRule>],
        group: &ProcessGroup,
    ) -> Result<()> {
        for (table, call) in self.parameters().filter_map(|table| Some((table, rules[table]?.after_update?)))
        {
            let own = changed.extract_if(.., |(other, _)| *other == table).next().unwrap_or_default().1;
            let rows = self.run_on_all_rows(table, own, call, group)?;
            self.write(table, self.worker, rows.borrowed());
            changed.push((table, rows));
        }
        Ok(())
    }

    /// Every worker runs the stages on all workers' rows, so that they see the same whoever owns those, and keeps its own.
    fn run_on_all_rows(
        &self,
        table: usize,
        own: Rows,
        call: StageCall,
        group: &ProcessGroup,
    ) -> Result<Rows> {
        let mut all = Rows::default();
        for part in group.all_gather(own)?.iter() {
            all.ids.extend(&part.ids);
            all.values.extend(&part.values);
        }
        call.run_on_rows(&mut all)?;
        Ok(all.within(ids_of(&self.weights, table, self.worker)).to_rows())
    }

    pub(super) fn squares(&self, published: &Published) -> Result<SumOfSquares> {
        let mut squares = SumOfSquares::default();
        for addends in addends(&self.weights, self.worker, published, &self.messages, &self.staged)?.values()
        {
            squares.add(tree::sum_rows(addends, &mut Rows::default()).iter().map(|(_, row)| row));
        }
        Ok(squares)
    }

    pub(super) fn update(&mut self, published: &Published, rules: &[Option<UpdateRule>]) -> Result<Changed> {
        let addends = addends(&self.weights, self.worker, published, &self.messages, &self.staged)?;
        let changed = Mutex::new(Vec::new());
        let tasks = self
            .state
            .iter_mut()
            .filter_map(|(&table, state)| Some((table, rules[table]?, addends.get(&table)?, state)));
        for_each_in_parallel(tasks.collect(), |(table, rule, addends, state)| {
            let first = ids_of(&self.weights, table, self.worker).start;
            let rows = self.weights.flat_of(table).write(self.worker, |weights| {
                catch(|| {
                    rule.apply_to_rows(tree::sum_rows(addends, &mut Rows::default()), first, weights, state)
                })
            });
            changed.lock().unwrap().push(rows.map(|rows| (table, rows)));
        });
        changed.into_inner().unwrap().into_iter().collect()
    }

    /// Copies in the rows that `owner`, a worker of another process, has changed.
    pub(super) fn copy_in(&self, owner: usize, message: &Message) -> Result<()> {
        read(&self.weights, message)?.for_each(|(table, _, rows)| self.write(table, owner, rows));
        Ok(())
    }

    fn write(&self, table: usize, owner: usize, rows: RowsRef) {
        let first = ids_of(&self.weights, table, owner).start;
        self.weights.flat_of(table).write(owner, |floats| {
            rows.iter()
                .for_each(|(id, row)| floats[(id - first) * row.len()..][..row.len()].copy_from_slice(row));
        });
    }

    pub(super) fn state(&self) -> impl Iterator<Item = SliceState> {
        self.state.iter().map(|(&table, state)| {
            slice_state(table, self.weights.flat_of(table).range(self.worker).start, state)
        })
    }
}

pub(super) fn send<'a>(
    writer: &mut MessageWriter,
    tag: Tag,
    lists: impl Iterator<Item = (usize, usize, RowsRef<'a>)>,
) -> io::Result<()> {
    let mut metadata = Metadata::new();
    let mut slices = Vec::new();
    for (table, first, rows) in lists {
        metadata.push((table, first, rows.ids.len()));
        slices.extend([bytemuck::cast_slice(rows.ids), rows.values]);
    }
    writer.send(tag, &metadata, &slices)
}

fn read<'a>(
    weights: &Weights,
    message: &'a Message,
) -> Result<impl Iterator<Item = (usize, usize, RowsRef<'a>)>> {
    let mut floats = message.floats();
    Ok(message.metadata::<Metadata>()?.into_iter().map(move |(table, first, count)| {
        let [ids, values] = [1, width(weights, table)]
            .map(|width| floats.split_off(..count * width).expect("the metadata counts the floats"));
        (table, first, RowsRef { ids: bytemuck::cast_slice(ids), values })
    }))
}

/// Returns the addends of each table that has any, sorted by first micro-batch.
fn addends<'a>(
    weights: &Weights,
    worker: usize,
    published: &'a Published,
    messages: &'a [Message],
    staged: &'a BTreeMap<usize, Rows>,
) -> Result<BTreeMap<usize, Vec<(usize, RowsRef<'a>)>>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for (table, parts) in published
        .parts
        .iter()
        .enumerate()
        .filter(|(at, parts)| weights.parameters()[*at].table.is_some() && !parts.is_empty())
    {
        all.insert(table, local_rows(parts, &ids_of(weights, table, worker)).collect());
    }
    for message in messages {
        read(weights, message)?
            .for_each(|(table, first, rows)| all.entry(table).or_default().push((first, rows)));
    }
    all.extend(staged.iter().map(|(&table, rows)| (table, vec![(0, rows.borrowed())])));
    all.values_mut().for_each(|addends| addends.sort_by_key(|(first, _)| *first));
    Ok(all)
}

fn local_rows<'a>(parts: &'a PartialSums, ids: &Range<usize>) -> impl Iterator<Item = (usize, RowsRef<'a>)> {
    parts.iter().map(|(first, part)| (*first, part.rows(ids.clone())))
}

fn width(weights: &Weights, table: usize) -> usize {
    weights.parameters()[table].shape[1] as usize
}

fn ids_of(weights: &Weights, table: usize, owner: usize) -> Range<usize> {
    let floats = weights.flat_of(table).range(owner);
    let width = width(weights, table);
    floats.start / width..floats.end / width
}
