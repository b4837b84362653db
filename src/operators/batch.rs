//! Cuts the epoch's rows into batches, and batches into micro-batches.
//!
//! Order follows the chunks' sort keys, never arrival. Leftover rows carry over to the next timestamp,
//! and only the epoch's last batch is short. It emits each micro-batch that has rows at (epoch, step),
//! on the worker that trains it. It holds at most a batch besides the timestamp last taken up.

use std::collections::VecDeque;
use std::ops::Range;

use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::Operator;

use super::credit::SourcePosition;
use super::flow::{Flow, Wired};
use super::regroup::{Regroup, regroup};
use super::row_counts::{RowCounts, count_rows};
use super::stash::{Stash, earliest};
use super::stream::{SampleStream, Sealed};
use crate::audit::Ledger;
use crate::data::SortKey;
use crate::order::BatchLayout;
use crate::state::Cursor;
use crate::{Result, Samples};

/// Batching, on a stream from `shuffle_buffer` or [`Flow::partition`].
pub trait Batch<'scope>: Sealed {
    /// Cuts batches of the plan's [`batch_size`](super::Plan::batch_size) rows, over all workers.
    fn batch(self, flow: &Flow<'scope>) -> Self;
}

impl<'scope> Batch<'scope> for SampleStream<'scope> {
    fn batch(self, flow: &Flow<'scope>) -> Self {
        flow.check_order(Wired::Batch, &[Wired::Partition, Wired::ShuffleBuffer]);
        let plan = &flow.spec.plan;
        let from = flow.spec.first_state().cursor;
        // Where no stage between them changes the count, the shuffle's positions are ours.
        if flow.gates.row_changers_before_shuffle.get() == Some(flow.gates.row_changers()) {
            flow.gates.skip_to.set(from.batched / plan.section_rows() * plan.section_rows());
        }
        let batcher = Batcher {
            layout: plan.batch_layout(flow.scope.peers()),
            prefetch: plan.settings.prefetch as usize,
            sent: from.batched,
            taken: from.batched_before.max(flow.gates.skip_to.get()),
            own: VecDeque::new(),
            sources: VecDeque::new(),
            window: Some((from.window, from.batched_before)),
        };
        let first = (from.epoch, from.batched.div_ceil(plan.settings.batch_size));
        let chunks = regroup(count_rows(self, false), Pipeline, flow, "Batch", first, batcher);

        let supervisor = flow.worker.supervisor.clone();
        let to_trainer = Exchange::new(|(worker, _): &(usize, Samples)| *worker as u64);
        chunks.unary_frontier(to_trainer, "Assemble", |_, _| {
            let mut stash = Stash::<Vec<Samples>>::new();
            move |(input, frontier), output| {
                input.for_each(|message, chunks| {
                    stash.at(&message).extend(chunks.drain(..).map(|(_, one)| one))
                });
                while let Some((time, chunks)) = stash.pop_before(earliest(frontier)) {
                    output.session(&time).give_container(&mut supervisor.or_abort(assemble(chunks)));
                }
            }
        })
    }
}

fn assemble(mut chunks: Vec<Samples>) -> Result<Vec<Samples>> {
    chunks.sort_by_key(|chunk| chunk.sort_key);
    let micro_batches = chunks.chunk_by(|left, right| left.sort_key.part == right.sort_key.part);
    micro_batches.map(|chunks| Samples::concat(&chunks.iter().collect::<Vec<_>>())).collect()
}

struct Batcher {
    layout: BatchLayout,
    prefetch: usize,
    /// The epoch's rows that have been sent, over all workers.
    sent: u64,
    /// The epoch's rows that have been taken up. A resume starts with more sent than taken up, and
    /// throws the difference away.
    taken: u64,
    /// This worker's rows that are taken up and not yet sent. Each chunk has its first position.
    own: VecDeque<(u64, Samples)>,
    /// The positions of each input timestamp that has unsent rows.
    sources: VecDeque<(Range<u64>, SourcePosition)>,
    /// The last window seen, and its first position.
    window: Option<(u64, u64)>,
}

impl Batcher {
    /// Returns the source rows that are used up at an unsent position, and the cursor of its window.
    fn locate(&mut self, position: u64) -> (f64, Cursor) {
        while self.sources.len() > 1 && self.sources[0].0.end <= position {
            self.sources.pop_front();
        }
        let (positions, source) = &self.sources[0];
        (source.rows_at(positions, position), source.cursor)
    }
}

impl Regroup for Batcher {
    type In = RowCounts;
    type Out = (usize, Samples);

    /// The batch that is being trained counts too.
    fn ahead(&self) -> usize {
        self.prefetch + 1
    }

    fn take(&mut self, inputs: Vec<RowCounts>, mut source: SourcePosition) {
        let batched_before = match self.window {
            Some((window, first)) if window == source.cursor.window => first,
            _ => self.taken,
        };
        self.window = Some((source.cursor.window, batched_before));
        source.cursor.batched_before = batched_before;
        for counts in inputs {
            for chunk in counts.own {
                let position = self.taken + chunk.ranges[0].start;
                let len = chunk.samples.len();
                let trained = self.sent.saturating_sub(position) as usize;
                if trained < len {
                    self.own
                        .push_back((position + trained as u64, chunk.samples.slice(trained, len - trained)));
                }
            }
            self.sources.push_back((self.taken..self.taken + counts.rows, source));
            self.taken += counts.rows;
        }
    }

    /// A full batch waits for one more row, so that it is known whether it ends the epoch.
    fn ready(&self, closing: bool) -> bool {
        self.taken > self.sent + if closing { 0 } else { self.layout.batch_rows }
    }

    fn emit(&mut self) -> (Vec<Self::Out>, SourcePosition) {
        let start = self.sent;
        let rows = self.layout.batch_rows.min(self.taken - self.sent);
        self.sent += rows;
        let (rows_before, _) = self.locate(start);
        let (rows_after, cursor) = self.locate(self.sent);
        let cursor = Cursor { batched: self.sent, ends_epoch: self.sent == self.taken, ..cursor };

        let mut chunks = Vec::new();
        while self.own.front().is_some_and(|(position, _)| *position < start + rows) {
            let (position, mut chunk) = self.own.pop_front().expect("there is a front");
            let row = position - start;
            let micro_batch = self.layout.micro_batch_of(rows, row);
            let fitting = (self.layout.micro_batch(rows, micro_batch).end - row) as usize;
            if fitting < chunk.len() {
                self.own.push_front((position + fitting as u64, chunk.slice(fitting, chunk.len() - fitting)));
                chunk = chunk.slice(0, fitting);
            }
            chunk.sort_key = SortKey { part: micro_batch, offset: row };
            chunk.batch = Some(start / self.layout.batch_rows);
            chunks.push((self.layout.worker_of(micro_batch), chunk));
        }
        (chunks, SourcePosition { rows_before, rows_after, cursor })
    }

    fn reset(&mut self, ledger: &Ledger) {
        self.own.drain(..).for_each(|(_, samples)| ledger.untrained(&samples));
        self.sources.clear();
        self.sent = 0;
        self.taken = 0;
        self.window = None;
    }
}
