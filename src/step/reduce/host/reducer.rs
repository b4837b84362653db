//! The steps of the reduce-scatter, the update and the all-gather on one worker.

use std::sync::{Arc, Mutex};

use super::gradient_buffer::GradientBuffer;
use super::shard::Shard;
use super::squares::SumOfSquares;
use super::tables::{self, Tables};
use super::tree::{self, OpenSum, PartialSum, Subtrees};
use crate::Result;
use crate::cluster::{MessageKind, ProcessGroup, Tag};
use crate::device::{Floats, try_for_each_in_parallel};
use crate::nn::{Gradient, Weights};
use crate::panics::catch;
use crate::state::StateDestination;
use crate::step::context::StepContext;
use crate::step::reduce::initial_state::InitialState;
use crate::step::reduce::reducer::{Reducer, SliceState, UpdateRule};
use crate::step::reduce::stages::StageCall;

pub(in crate::step::reduce) struct HostReducer {
    group: Arc<ProcessGroup>,
    weights: Weights,
    gradients: Arc<GradientBuffer>,
    /// This worker's shards. The last comes first, since the backward pass sends them in that order.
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
    /// The new weights of the parameters that this worker has updated whole, by parameter.
    new_weights: Vec<(usize, Arc<Floats>)>,
}

impl HostReducer {
    pub(in crate::step::reduce) fn new(context: &StepContext, initial: &InitialState) -> Result<Self> {
        let StepContext { worker, group, weights, .. } = context;
        let gradients = worker.group.once_per_process(|| {
            Ok(Arc::new(GradientBuffer::new(weights, initial.assignment, group.topology)))
        })?;
        group.receive_weights_in_place(weights.flat());
        let own =
            (0..gradients.owners.len()).filter(|&shard| gradients.owners[shard] == group.rank).collect();
        let dense = weights.parameters().iter().filter(|parameter| parameter.table.is_none()).count();
        let mut shards = Shard::all(own, &gradients.segments, dense, initial)?;
        shards.reverse();
        Ok(Self {
            group: group.clone(),
            weights: weights.clone(),
            shards,
            gradients,
            tables: Tables::new(weights, group.rank, initial)?,
            attempt: 0,
            micro_batches: 0,
            subtrees: weights.parameters().iter().map(|_| Subtrees::default()).collect(),
            roots: Arc::default(),
            updated: vec![false; weights.parameters().len()],
            new_weights: Vec::new(),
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

    /// Runs `work` on each own shard as its gradients arrive, with as many at once as there are threads.
    fn each_shard(&self, shards: &mut [Shard], work: impl Fn(&mut Shard) -> Result<()> + Sync) -> Result<()> {
        let at_once =
            if self.group.topology.processes == 1 { usize::MAX } else { tch::get_num_threads() as usize };
        for shards in shards.chunks_mut(at_once) {
            shards.iter_mut().try_for_each(|shard| self.receive_gradients(shard))?;
            try_for_each_in_parallel(shards.iter_mut().collect(), |shard| catch(|| work(shard)))?;
        }
        Ok(())
    }

    fn receive_gradients(&self, shard: &mut Shard) -> Result<()> {
        for sender in shard.senders.drain(..) {
            let message = self.group.receive(sender, self.tag(MessageKind::Gradient, shard.index))?;
            shard.messages.push((message.metadata()?, message));
        }
        Ok(())
    }

    /// Returns the parameter that is all of a shard, if it is one that must be updated whole.
    fn whole_parameter(&self, shard: usize) -> Option<usize> {
        (shard >= self.weights.flat().shards()).then(|| self.gradients.segments[shard][0].parameter)
    }

    /// Updates whole parameters and sends them off. They take turns, so each has all threads whoever owns it.
    fn update_whole(
        &self,
        shards: &mut [Shard],
        rules: &[Option<UpdateRule>],
    ) -> Result<Vec<(usize, Arc<Floats>)>> {
        let mut changed = Vec::new();
        for shard in shards {
            self.receive_gradients(shard)?;
            let segments = &self.gradients.segments[shard.index];
            let parameter = segments[0].parameter;
            let Some(rule) = rules[parameter] else { continue };
            let before = self.weights.flat().copy_of(self.weights.parameters()[parameter].range.clone());
            let after = Arc::new(shard.update_whole(segments, &self.gradients.published(), rule, &before)?);
            let tag = self.tag(MessageKind::Parameter, shard.index);
            for process in self.group.other_processes() {
                let after = after.clone();
                self.group.send(process, move |writer| writer.send(tag, &(), &[&after]));
            }
            changed.push((parameter, after));
        }
        Ok(changed)
    }

    /// Waits for the weights that other processes have changed, and writes whole parameters into the flat buffer.
    ///
    /// Those come last, since a shard that arrives in place brings its sender's old values of them.
    fn receive_weights(&self, own: Vec<Vec<(usize, Arc<Floats>)>>) -> Result<()> {
        let write = |parameter: usize, values: &[f32]| {
            self.weights.flat().copy_in(self.weights.parameters()[parameter].range.start, values)
        };
        // The first shards are the last to be sent, so this sleeps about once for each process.
        for shard in (0..self.gradients.segments.len()).filter(|&shard| self.has_changed(shard)) {
            let Some(process) = self.remote_owner(shard) else { continue };
            match self.whole_parameter(shard) {
                Some(parameter) => write(
                    parameter,
                    self.group.receive(process, self.tag(MessageKind::Parameter, shard))?.floats(),
                ),
                None => drop(self.group.receive(process, self.tag(MessageKind::Weights, shard))?),
            }
        }
        own.iter().flatten().for_each(|(parameter, values)| write(*parameter, values));
        Ok(())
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
            Gradient::Rows(rows) => Ok(OpenSum::Computed(PartialSum::Table(rows))),
            Gradient::Lookups(_) => unreachable!("the tables are on the host"),
        });
        self.subtrees[parameter].add(micro_batch, part.transpose()?)?;
        if self.subtrees[parameter].micro_batches() == self.micro_batches {
            self.publish(parameter)?;
        }
        Ok(())
    }

    fn end_backward(&mut self, used: &[&[bool]]) -> Result<()> {
        let by_process: Vec<_> = used.chunks(self.group.topology.workers).collect();
        let has = |process: usize, parameter: usize| by_process[process].iter().any(|used| used[parameter]);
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
        self.tables.messages = self
            .group
            .other_processes()
            .filter(has_tables)
            .map(|process| self.group.receive(process, tag))
            .collect::<Result<_>>()?;
        Ok(())
    }

    fn run_stages(&mut self, calls: &[Option<StageCall>]) -> Result<()> {
        self.with_shards(|this, shards| -> Result<()> {
            for shard in shards {
                if let Some(call) = this.whole_parameter(shard.index).and_then(|parameter| calls[parameter]) {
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
        let own = Mutex::new(self.tables.squares(&self.gradients.published())?);
        self.with_shards(|this, shards| {
            this.each_shard(shards, |shard| {
                let squares =
                    shard.squares(&this.gradients.segments[shard.index], &this.gradients.published());
                own.lock().unwrap().merge(&squares);
                Ok(())
            })
        })?;
        let mut total = SumOfSquares::default();
        self.group.all_gather(own.into_inner().unwrap())?.iter().for_each(|part| total.merge(part));
        Ok(total.norm())
    }

    fn update(&mut self, rules: &[Option<UpdateRule>]) -> Result<()> {
        self.updated.iter_mut().zip(rules).for_each(|(updated, rule)| *updated = rule.is_some());
        self.new_weights = self.with_shards(|this, shards| {
            let (whole, shards) = shards
                .split_at_mut(shards.partition_point(|shard| this.whole_parameter(shard.index).is_some()));
            this.each_shard(shards, |shard| {
                let flat = this.weights.flat();
                let index = shard.index;
                let tag = this.tag(MessageKind::Weights, index);
                flat.write(index, |weights| {
                    shard.update(&this.gradients.segments[index], &this.gradients.published(), rules, weights)
                })?;
                if !this.has_changed(index) {
                    return Ok(());
                }
                for process in this.group.other_processes() {
                    let flat = flat.clone();
                    this.group.send(process, move |writer| {
                        flat.read(index, |weights| writer.send(tag, &(), &[weights]))
                    });
                }
                Ok(())
            })?;
            this.update_whole(whole, rules)
        })?;
        if self.tables_have_changed() {
            let mut changed = self.tables.update(&self.gradients.published(), rules)?;
            self.tables.constrain(&mut changed, rules, &self.group)?;
            let changed = Arc::new(changed);
            for process in self.group.other_processes() {
                let changed = changed.clone();
                let tag = self.tag(MessageKind::TableWeights, self.group.rank);
                self.group.send(process, move |writer| {
                    tables::send(
                        writer,
                        tag,
                        changed.iter().map(|(table, rows)| (*table, 0, rows.borrowed())),
                    )
                });
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        if self.tables_have_changed() {
            for process in self.group.other_processes() {
                let owner = self.counterpart(process);
                self.tables.copy_in(
                    owner,
                    &self.group.receive(process, self.tag(MessageKind::TableWeights, owner))?,
                )?;
            }
        }
        let new_weights = std::mem::take(&mut self.new_weights);
        self.group.local_barrier(new_weights, |own, _| {
            self.gradients.clear();
            self.receive_weights(own)
        })?;
        for shard in &mut self.shards {
            shard.messages.clear();
            shard.staged = None;
        }
        self.tables.staged.clear();
        self.tables.messages.clear();
        self.updated.fill(false);
        self.attempt += 1;
        Ok(())
    }

    fn state(&self, _: StateDestination) -> Result<Vec<SliceState>> {
        let dense = self.shards.iter().flat_map(|shard| shard.state(&self.gradients.segments[shard.index]));
        Ok(dense.chain(self.tables.state()).collect())
    }
}
