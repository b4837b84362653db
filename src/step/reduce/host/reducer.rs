//! The steps of the reduce-scatter, the update and the all-gather on one worker.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::gradient_buffer::GradientBuffer;
use super::incoming::{Changes, IncomingWeights};
use super::row_lists::{self, RowLists};
use super::shard::Shard;
use super::squares::SumOfSquares;
use super::tables::Tables;
use super::tree::{self, OpenSum, PartialSum, Subtrees};
use crate::cluster::{MessageKind, ProcessGroup, Tag};
use crate::device::{Floats, try_for_each_in_parallel};
use crate::nn::{Gradient, Weights};
use crate::panics::catch;
use crate::state::StateDestination;
use crate::step::context::StepContext;
use crate::step::reduce::initial_state::InitialState;
use crate::step::reduce::reducer::{Reducer, SliceState, UpdateRule};
use crate::step::reduce::stages::StageCall;
use crate::{Result, WireFormat};

pub(in crate::step::reduce) struct HostReducer {
    group: Arc<ProcessGroup>,
    weights: Weights,
    wire: WireFormat,
    gradients: Arc<GradientBuffer>,
    pub(in crate::step::reduce) incoming: Arc<IncomingWeights>,
    /// This worker's shards, in the order that the model reads them if other processes wait for them. Otherwise the
    /// last comes first, which leaves the first layer in the cache.
    shards: Vec<Shard>,
    tables: Tables,
    /// The number of attempts at a step so far, which tells their messages apart.
    attempt: u64,
    /// The number of this worker's micro-batches in this step.
    micro_batches: usize,
    /// Each parameter's gradients, until all of this worker's micro-batches have given theirs.
    subtrees: Vec<Subtrees>,
    /// The subtree root of each micro-batch. Gradients with the same root are summed before they are sent.
    roots: Arc<[usize]>,
    /// For each parameter, whether this step has changed it.
    updated: Vec<bool>,
}

/// What a shard's update has for the other processes.
struct NewWeights {
    changes: Changes,
    /// Without these, the weights go straight from the flat buffer.
    floats: Option<Vec<f32>>,
}

impl HostReducer {
    /// For a worker on a GPU, it takes only the tables.
    pub(in crate::step::reduce) fn new(context: &StepContext, initial: &InitialState) -> Result<Self> {
        let StepContext { worker, group, weights, wire, placement, .. } = context;
        let dense = if placement.device.is_cuda() { 0 } else { weights.dense_parameters().len() };
        let (gradients, incoming) = worker.group.once_per_process(|| {
            let gradients =
                Arc::new(GradientBuffer::new(weights, dense, initial.assignment, group.topology, *wire));
            Ok((gradients.clone(), IncomingWeights::start(group, weights, gradients, *wire)))
        })?;
        let own =
            (0..gradients.owners.len()).filter(|&shard| gradients.owners[shard] == group.rank).collect();
        let mut shards = Shard::all(own, &gradients.segments, dense, weights.flat().shards(), initial)?;
        if group.topology.processes == 1 {
            shards.reverse();
        }
        Ok(Self {
            group: group.clone(),
            weights: weights.clone(),
            wire: *wire,
            shards,
            gradients,
            incoming,
            tables: Tables::new(weights, group.rank, initial)?,
            attempt: 0,
            micro_batches: 0,
            subtrees: weights.parameters().iter().map(|_| Subtrees::default()).collect(),
            roots: Arc::default(),
            updated: vec![false; weights.parameters().len()],
        })
    }

    fn tag(&self, kind: MessageKind, index: usize) -> Tag {
        self.group.tag(kind, self.attempt, index)
    }

    /// Returns the process of a shard's owner, if that is not this one.
    fn remote_owner(&self, shard: usize) -> Option<usize> {
        Some(self.group.process_of(self.gradients.owners[shard]))
            .filter(|&process| process != self.group.topology.process)
    }

    /// Returns the worker of `process` that has this one's local rank.
    fn counterpart(&self, process: usize) -> usize {
        process * self.group.topology.workers + self.group.local_rank()
    }

    fn publish(&mut self, parameter: usize) -> Result<()> {
        for shard in self.gradients.publish(parameter, self.subtrees[parameter].take()?.into_iter()) {
            if let Some(process) = self.remote_owner(shard)
                && let Some(job) =
                    self.gradients.send_job(shard, self.tag(MessageKind::Gradient, shard), self.roots.clone())
            {
                self.group.send(process, job);
            }
        }
        Ok(())
    }

    fn has_changed(&self, shard: usize) -> bool {
        self.gradients.segments[shard].iter().any(|segment| self.updated[segment.parameter])
    }

    fn tables_have_changed(&self) -> bool {
        self.tables.parameters().any(|table| self.updated[table])
    }

    /// Runs `work` on each own shard as its gradients arrive, with as many at once as there are threads. The results
    /// go to `then` in the order of the shards, so that no later layer's weights get ahead of the first's.
    fn each_shard<T: Send>(
        &self,
        shards: &mut [Shard],
        work: impl Fn(&mut Shard) -> Result<T> + Sync,
        mut then: impl FnMut(T),
    ) -> Result<()> {
        let mut waiting: VecDeque<_> = shards.iter_mut().enumerate().collect();
        let results = Mutex::new(BTreeMap::new());
        let mut taken = 0;
        while !waiting.is_empty() {
            let mut turn: Vec<_> = waiting.drain(self.next_turn(&waiting)).collect();
            turn.iter_mut().try_for_each(|(_, shard)| self.receive_gradients(shard))?;
            try_for_each_in_parallel(turn, |(at, shard)| {
                let result = catch(|| work(shard))?;
                results.lock().unwrap().insert(at, result);
                Ok(())
            })?;
            while let Some(result) = results.lock().unwrap().remove(&taken) {
                taken += 1;
                then(result);
            }
        }
        Ok(())
    }

    /// Chooses the first shards whose gradients are here, or else the one whose gradient is likely to come next.
    /// A whole parameter has a turn to itself, so it has all threads whoever owns it.
    fn next_turn(&self, waiting: &VecDeque<(usize, &mut Shard)>) -> Range<usize> {
        let is_ready = |shard: &Shard| {
            let tag = self.tag(MessageKind::Gradient, shard.index);
            shard.senders.iter().all(|&sender| self.group.has_arrived(sender, tag))
        };
        let first = waiting.iter().position(|(_, shard)| is_ready(shard)).unwrap_or_else(|| {
            let read = |(_, shard): &(usize, &mut Shard)| self.incoming.first_read(shard.index);
            let last_layer = waiting.back().map(read);
            waiting.iter().position(|shard| Some(read(shard)) == last_layer).unwrap_or(0)
        });
        let most =
            if self.group.topology.processes == 1 { usize::MAX } else { tch::get_num_threads() as usize };
        let together =
            waiting.range(first..).take(most).take_while(|(_, shard)| !shard.is_whole && is_ready(shard));
        first..first + together.count().max(1)
    }

    fn receive_gradients(&self, shard: &mut Shard) -> Result<()> {
        for sender in shard.senders.drain(..) {
            let message = self.group.receive(sender, self.tag(MessageKind::Gradient, shard.index))?;
            shard.messages.push((message.metadata()?, message));
        }
        Ok(())
    }

    fn update_shard(&self, shard: &mut Shard, rules: &[Option<UpdateRule>]) -> Result<Option<NewWeights>> {
        let flat = self.weights.flat();
        let index = shard.index;
        let segments = &self.gradients.segments[index];
        let changed = segments.iter().filter(|segment| self.updated[segment.parameter]);
        let ranges: Vec<_> = changed
            .map(|segment| segment.in_flat(self.weights.parameters()[segment.parameter].range.start))
            .collect();
        let Some(first) = ranges.first() else { return Ok(None) };
        let rounded = if shard.is_whole {
            let mut weights = flat.copy_of(first.clone());
            let rounded = shard.update(segments, &self.gradients.published(), rules, &mut weights)?;
            flat.copy_in(first.start, &weights);
            rounded
        } else {
            flat.write(index, |weights| shard.update(segments, &self.gradients.published(), rules, weights))?
        };
        if self.group.topology.processes == 1 {
            return Ok(None);
        }
        // A whole parameter is received into shards that others own. So no sender may hold one's lock while it blocks.
        let has_whole = self.gradients.segments.len() > flat.shards();
        let copy = || ranges.iter().map(|range| flat.copy_of(range.clone())).collect::<Vec<_>>().concat();
        let floats = rounded.map(|changes| changes.into_floats()).or_else(|| has_whole.then(copy));
        Ok(Some(NewWeights { changes: (index, ranges), floats }))
    }

    fn send_weights(&self, new: NewWeights) {
        let tag = self.tag(MessageKind::Weights, new.changes.0);
        let new = Arc::new(new);
        for process in self.group.other_processes() {
            let flat = self.weights.flat().clone();
            let new = new.clone();
            self.group.send(process, move |writer| {
                let NewWeights { changes: changes @ (shard, ranges), floats } = &*new;
                if let Some(floats) = floats {
                    return writer.send(tag, changes, &[floats]);
                }
                let first = flat.range(*shard).start;
                flat.read(*shard, |weights| {
                    let slices: Vec<_> =
                        ranges.iter().map(|range| &weights[range.start - first..range.end - first]).collect();
                    writer.send(tag, changes, &slices)
                })
            });
        }
    }

    fn update_tables(&mut self, rules: &[Option<UpdateRule>]) -> Result<()> {
        let mut changed = self.tables.update(&self.gradients.published(), rules)?;
        self.tables.constrain(&mut changed, rules, &self.group)?;
        let changed = Arc::new(changed);
        let tag = self.tag(MessageKind::TableWeights, self.group.rank);
        for process in self.table_replicas() {
            let changed = changed.clone();
            self.group.send(process, move |writer| {
                let lists = changed.iter().map(|(table, rows)| (*table, 0, rows.borrowed()));
                row_lists::send(writer, tag, lists, WireFormat::F32)
            });
        }
        Ok(())
    }

    /// Returns the other processes that have a copy of this one's rows.
    fn table_replicas(&self) -> impl Iterator<Item = usize> {
        self.group.other_processes().filter(|_| self.weights.sharded_tables().is_none())
    }

    fn with_shards<R>(&mut self, work: impl FnOnce(&Self, &mut [Shard]) -> R) -> R {
        let mut shards = std::mem::take(&mut self.shards);
        let result = work(self, &mut shards);
        self.shards = shards;
        result
    }
}

impl Reducer for HostReducer {
    fn begin(&mut self, ranks: &[usize]) -> Result<()> {
        let here = ranks.iter().map(|&rank| self.group.process_of(rank) == self.group.topology.process);
        self.roots = tree::roots(&here.collect::<Vec<_>>()).into();
        self.micro_batches = ranks.iter().filter(|&&rank| rank == self.group.rank).count();
        if self.micro_batches == 0 {
            (0..self.subtrees.len()).try_for_each(|parameter| self.publish(parameter))?;
        }
        Ok(())
    }

    fn add(&mut self, micro_batch: usize, parameter: usize, gradient: Option<Gradient>) -> Result<()> {
        let part = gradient.map(|gradient| match gradient {
            Gradient::Dense(tensor) => Floats::new(tensor).map(PartialSum::Dense).map(OpenSum::Computed),
            Gradient::Product(product) => Ok(OpenSum::Products(product)),
            Gradient::Rows(rows) => Ok(OpenSum::Computed(PartialSum::Table(tree::for_wire(rows, self.wire)))),
            Gradient::Lookups(_) => unreachable!("the tables are on the host"),
        });
        self.subtrees[parameter].add(micro_batch, part.transpose()?, self.wire)?;
        if self.subtrees[parameter].micro_batches() == self.micro_batches {
            self.publish(parameter)?;
        }
        Ok(())
    }

    fn end_backward(&mut self, used: &[&[bool]]) -> Result<()> {
        let by_process: Vec<_> = used.chunks(self.group.topology.workers).collect();
        let has = |process: usize, parameter: usize| by_process[process].iter().any(|used| used[parameter]);
        if self.group.topology.processes > 1 {
            self.shards.sort_by_cached_key(|shard| self.incoming.first_read(shard.index));
        }
        for shard in &mut self.shards {
            let segments = &self.gradients.segments[shard.index];
            shard.senders.extend(
                self.group
                    .other_processes()
                    .filter(|&process| segments.iter().any(|segment| has(process, segment.parameter))),
            );
        }
        let tables: Vec<_> = self.tables.parameters().collect();
        let has_tables = |process: &usize| tables.iter().any(|&table| has(*process, table));
        if has_tables(&self.group.topology.process) {
            for process in self.group.other_processes() {
                let owner = self.counterpart(process);
                let tag = self.tag(MessageKind::TableGradient, owner);
                self.group.send(
                    process,
                    self.tables.send_job(&self.gradients.published(), owner, tag, self.roots.clone()),
                );
            }
        }
        let tag = self.tag(MessageKind::TableGradient, self.group.rank);
        self.tables.received = self
            .group
            .other_processes()
            .filter(has_tables)
            .map(|process| RowLists::new(self.group.receive(process, tag)?, self.wire))
            .collect::<Result<_>>()?;
        Ok(())
    }

    fn run_stages(&mut self, calls: &[Option<StageCall>]) -> Result<()> {
        self.with_shards(|this, shards| -> Result<()> {
            for shard in shards.iter_mut().filter(|shard| shard.is_whole) {
                if let Some(call) = calls[this.gradients.segments[shard.index][0].parameter] {
                    this.receive_gradients(shard)?;
                    shard.run_stages(
                        &this.gradients.segments[shard.index],
                        &this.gradients.published(),
                        call,
                    )?;
                }
            }
            Ok(())
        })?;
        self.tables.run_stages(&self.gradients, calls, &self.group)
    }

    fn norm(&mut self) -> Result<f64> {
        let mut own = self.tables.squares(&self.gradients.published());
        self.with_shards(|this, shards| {
            let squares = |shard: &mut Shard| {
                Ok(shard.squares(&this.gradients.segments[shard.index], &this.gradients.published()))
            };
            this.each_shard(shards, squares, |squares| own.merge(&squares))
        })?;
        let mut total = SumOfSquares::default();
        self.group.all_gather(own)?.iter().for_each(|part| total.merge(part));
        Ok(total.norm())
    }

    fn update(&mut self, rules: &[Option<UpdateRule>]) -> Result<()> {
        self.updated.iter_mut().zip(rules).for_each(|(updated, rule)| *updated = rule.is_some());
        // The step waits for the tables' rows, so those must not queue behind the dense weights.
        if self.tables_have_changed() {
            self.update_tables(rules)?;
        }
        self.with_shards(|this, shards| {
            let send = |new: Option<_>| new.into_iter().for_each(|new| this.send_weights(new));
            this.each_shard(shards, |shard| this.update_shard(shard, rules), send)
        })
    }

    fn finish(&mut self) -> Result<()> {
        for process in self.table_replicas().filter(|_| self.tables_have_changed()) {
            let owner = self.counterpart(process);
            let message = self.group.receive(process, self.tag(MessageKind::TableWeights, owner))?;
            self.tables.copy_in(owner, &RowLists::new(message, WireFormat::F32)?);
        }
        self.group.local_barrier((), |_, _| {
            self.gradients.clear();
            let remote = (0..self.gradients.owners.len()).filter(|&shard| self.remote_owner(shard).is_some());
            remote.filter(|&shard| self.has_changed(shard)).for_each(|shard| self.incoming.expect(shard));
            Ok(())
        })?;
        for shard in &mut self.shards {
            shard.messages.clear();
            shard.staged = None;
        }
        self.tables.staged.clear();
        self.tables.received.clear();
        self.updated.fill(false);
        self.attempt += 1;
        Ok(())
    }

    fn state(&self, destination: StateDestination) -> Result<Vec<SliceState>> {
        let dense = self.shards.iter().flat_map(|shard| shard.state(&self.gradients.segments[shard.index]));
        Ok(dense.chain(self.tables.state(destination)).collect())
    }
}
