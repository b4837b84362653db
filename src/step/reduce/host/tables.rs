//! A worker's rows of each embedding table. Only the rows that were looked up travel.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::gradient_buffer::{GradientBuffer, PartialSums, Published};
use super::row_lists::{self, RowLists};
use super::shard::slice_state;
use super::squares::SumOfSquares;
use super::tree;
use crate::Result;
use crate::cluster::{MessageWriter, ProcessGroup, Tag};
use crate::device::for_each_in_parallel;
use crate::nn::{Rows, RowsRef, TableState, Weights};
use crate::panics::catch;
use crate::state::StateDestination;
use crate::step::reduce::initial_state::InitialState;
use crate::step::reduce::reducer::{SliceState, UpdateRule};
use crate::step::reduce::stages::StageCall;

pub(super) struct Tables {
    weights: Weights,
    worker: usize,
    /// Each table's optimizer state, by the table's index among the parameters.
    state: BTreeMap<usize, Arc<TableState>>,
    /// This step's gradients from other processes.
    pub(super) received: Vec<RowLists>,
    /// This step's gradients of the tables that have passed through stages.
    pub(super) staged: BTreeMap<usize, Rows>,
}

/// The new weights of the rows that a step has changed, by table.
pub(super) type Changed = Vec<(usize, Rows)>;

impl Tables {
    /// All workers must call it.
    pub(super) fn new(weights: &Weights, worker: usize, initial: &InitialState) -> Result<Self> {
        let tables = weights
            .parameters()
            .iter()
            .enumerate()
            .filter_map(|(at, about)| Some((at, about.table.as_ref()?)));
        let state: BTreeMap<_, Arc<TableState>> = tables
            .map(|(at, table)| Ok((at, Arc::new(initial.state(at, table.range(worker))?.into()))))
            .collect::<Result<_>>()?;
        if let Some(sharded) = weights.sharded_tables() {
            state.iter().for_each(|(&table, state)| sharded.serve_state(table, worker, state));
            initial.scatter(sharded)?;
        }
        Ok(Self { weights: weights.clone(), worker, state, received: Vec::new(), staged: BTreeMap::new() })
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
        let wire = published.wire;
        move |writer| {
            let mut subtrees = Vec::new();
            for (table, ids, parts) in &tables {
                let addends: Vec<_> = local_rows(parts, ids).collect();
                let whole = addends.chunk_by(|left, right| roots[left.0] == roots[right.0]);
                subtrees.extend(whole.map(|addends| (*table, addends.to_vec(), Rows::default())));
            }
            let sums = subtrees
                .iter_mut()
                .map(|(table, addends, sum)| (*table, addends[0].0, tree::sum_rows(addends, wire, sum)));
            row_lists::send(writer, tag, sums, wire)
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
            let published = gradients.published();
            let sum =
                |addends: &Vec<_>| tree::sum_rows(addends, published.wire, &mut Rows::default()).to_rows();
            let own = self.addends(&published).get(&table).map(sum);
            drop(published);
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

    pub(super) fn squares(&self, published: &Published) -> SumOfSquares {
        let mut squares = SumOfSquares::default();
        for addends in self.addends(published).values() {
            squares.add(
                tree::sum_rows(addends, published.wire, &mut Rows::default()).iter().map(|(_, row)| row),
            );
        }
        squares
    }

    pub(super) fn update(&self, published: &Published, rules: &[Option<UpdateRule>]) -> Result<Changed> {
        let addends = self.addends(published);
        let changed = Mutex::new(Vec::new());
        let tasks = self
            .state
            .iter()
            .filter_map(|(&table, state)| Some((table, rules[table]?, addends.get(&table)?, state)));
        for_each_in_parallel(tasks.collect(), |(table, rule, addends, state)| {
            let first = ids_of(&self.weights, table, self.worker).start;
            let mut sum = Rows::default();
            let gradient = tree::sum_rows(addends, published.wire, &mut sum);
            let mut state = state.write().unwrap();
            let rows = self.weights.flat_of(table).write(self.worker, |weights| {
                catch(|| rule.apply_to_rows(gradient, first, weights, &mut state))
            });
            changed.lock().unwrap().push(rows.map(|rows| (table, rows)));
        });
        changed.into_inner().unwrap().into_iter().collect()
    }

    /// Copies in the rows that `owner`, a worker of another process, has changed.
    pub(super) fn copy_in(&self, owner: usize, lists: &RowLists) {
        lists.iter().for_each(|(table, _, rows)| self.write(table, owner, rows));
    }

    fn write(&self, table: usize, owner: usize, rows: RowsRef) {
        let first = ids_of(&self.weights, table, owner).start;
        self.weights.flat_of(table).write(owner, |floats| {
            rows.iter()
                .for_each(|(id, row)| floats[(id - first) * row.len()..][..row.len()].copy_from_slice(row));
        });
    }

    pub(super) fn state(&self, destination: StateDestination) -> impl Iterator<Item = SliceState> {
        let is_fetched =
            destination == StateDestination::Checkpoint && self.weights.sharded_tables().is_some();
        self.state.iter().map(move |(&table, state)| {
            let state = state.read().unwrap();
            let offset = self.weights.flat_of(table).range(self.worker).start;
            let empty = vec![Vec::new(); state.len()];
            slice_state(table, offset, if is_fetched { &empty } else { &state })
        })
    }

    /// Returns the addends of each table that has any, sorted by first micro-batch.
    fn addends<'a>(&'a self, published: &'a Published) -> BTreeMap<usize, Vec<(usize, RowsRef<'a>)>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for table in self.parameters().filter(|&table| !published.parts[table].is_empty()) {
            all.insert(
                table,
                local_rows(&published.parts[table], &ids_of(&self.weights, table, self.worker)).collect(),
            );
        }
        for (table, first, rows) in self.received.iter().flat_map(RowLists::iter) {
            all.entry(table).or_default().push((first, rows));
        }
        all.extend(self.staged.iter().map(|(&table, rows)| (table, vec![(0, rows.borrowed())])));
        all.values_mut().for_each(|addends| addends.sort_by_key(|(first, _)| *first));
        all
    }
}

fn local_rows<'a>(parts: &'a PartialSums, ids: &Range<usize>) -> impl Iterator<Item = (usize, RowsRef<'a>)> {
    parts.iter().map(|(first, part)| (*first, part.rows(ids.clone())))
}

fn ids_of(weights: &Weights, table: usize, owner: usize) -> Range<usize> {
    let floats = weights.flat_of(table).range(owner);
    let width = weights.parameters()[table].shape[1] as usize;
    floats.start / width..floats.end / width
}
