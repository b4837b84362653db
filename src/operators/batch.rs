//! Cuts the epoch's rows into batches, and batches into micro-batches.
//!
//! Order follows the runs' places, never arrival. Leftover rows carry over to the next timestamp,
//! and only the epoch's last batch is short. Emits each micro-batch that has rows at (epoch, step),
//! on the worker that trains it. Holds at most a batch besides the timestamp last taken up.

use std::collections::VecDeque;
use std::ops::Range;

use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::Operator;

use super::census::{Census, census};
use super::checkpoint::Cursor;
use super::credit::Mark;
use super::flow::Link;
use super::regroup::{Regroup, regroup};
use super::stash::{Stash, earliest};
use super::{Flow, Ledger, SampleStream};
use crate::data::SortKey;
use crate::order::BatchLayout;
use crate::{Result, Samples};

/// Batching, on a stream from `shuffle_buffer` or [`Flow::partition`].
pub trait Batch<'scope>: super::sealed::Sealed {
    /// Cuts batches of the plan's [`batch_size`](super::Plan::batch_size) rows, over all workers.
    fn batch(self, flow: &Flow<'scope>) -> Self;
}

impl<'scope> Batch<'scope> for SampleStream<'scope> {
    fn batch(self, flow: &Flow<'scope>) -> Self {
        flow.link(Link::Batch, &[Link::Partition, Link::ShuffleBuffer]);
        let (cut, from) = (flow.plan.cut(flow.scope.peers()), flow.plan.cursor());
        let (sent, round_rows) = (from.batched, flow.plan.round_rows());
        // Where no stage between them changes the count, the shuffle's positions are ours.
        if flow.gates.changers_before_shuffle.get() == Some(flow.gates.changers()) {
            flow.gates.trained_rounds.set(sent / round_rows * round_rows);
        }
        let (taken, window) = (
            from.batched_before.max(flow.gates.trained_rounds.get()),
            Some((from.window, from.batched_before)),
        );
        let prefetch = flow.plan.settings.prefetch as usize;
        let cutter =
            Cutter { cut, prefetch, sent, taken, own: VecDeque::new(), marks: VecDeque::new(), window };
        let first = (from.epoch, sent.div_ceil(cut.batch_rows));
        let slices = regroup(census(self), Pipeline, flow, "Batch", first, cutter);

        let process = flow.process.clone();
        let to_trainer = Exchange::new(|(worker, _): &(usize, Samples)| *worker as u64);
        slices.unary_frontier(to_trainer, "Assemble", |_, _| {
            let mut stash = Stash::<Vec<Samples>>::new();
            move |(input, frontier), output| {
                input.for_each(|message, slices| {
                    stash.at(&message).extend(slices.drain(..).map(|(_, one)| one))
                });
                while let Some((time, slices)) = stash.pop_if(|time, _| time < earliest(frontier)) {
                    output.session(&time).give_container(&mut process.or_abort(assemble(slices)));
                }
            }
        })
    }
}

fn assemble(mut slices: Vec<Samples>) -> Result<Vec<Samples>> {
    slices.sort_by_key(|slice| slice.sort_key);
    let micro_batches = slices.chunk_by(|left, right| left.sort_key.part == right.sort_key.part);
    micro_batches.map(|slices| Samples::concat(&slices.iter().collect::<Vec<_>>())).collect()
}

struct Cutter {
    cut: BatchLayout,
    prefetch: usize,
    /// The epoch's rows that are sent and that are taken up, over all workers. A resume starts with
    /// more sent than taken up, and throws the difference away.
    sent: u64,
    taken: u64,
    /// The rows between them that are here, each run with its first position.
    own: VecDeque<(u64, Samples)>,
    /// The positions of each timestamp that has rows among them.
    marks: VecDeque<(Range<u64>, Mark)>,
    /// The last window seen, and its first position.
    window: Option<(u64, u64)>,
}

impl Cutter {
    /// The source rows used up at a position not yet sent, and its window.
    fn locate(&mut self, position: u64) -> (f64, Cursor) {
        while self.marks.len() > 1 && self.marks[0].0.end <= position {
            self.marks.pop_front();
        }
        let (positions, mark) = &self.marks[0];
        (mark.source_at(positions, position), mark.cursor)
    }
}

impl Regroup for Cutter {
    type In = Census;
    type Out = (usize, Samples);

    /// With the batch that is being trained.
    fn ahead(&self) -> usize {
        self.prefetch + 1
    }

    fn take(&mut self, censuses: Vec<Census>, mut mark: Mark) {
        let window = self.window.filter(|(window, _)| *window == mark.cursor.window);
        (_, mark.cursor.batched_before) =
            *self.window.insert(window.unwrap_or((mark.cursor.window, self.taken)));
        for census in censuses {
            for run in census.own {
                let (position, len) = (self.taken + run.start, run.samples.len());
                let trained = self.sent.saturating_sub(position) as usize;
                if trained < len {
                    self.own
                        .push_back((position + trained as u64, run.samples.slice(trained, len - trained)));
                }
            }
            self.marks.push_back((self.taken..self.taken + census.rows, mark));
            self.taken += census.rows;
        }
    }

    /// A full batch waits for one more row, so that it is known whether it ends the epoch.
    fn ready(&self, closing: bool) -> bool {
        self.taken > self.sent + if closing { 0 } else { self.cut.batch_rows }
    }

    fn emit(&mut self) -> (Vec<Self::Out>, Mark) {
        let (start, rows) = (self.sent, self.cut.batch_rows.min(self.taken - self.sent));
        self.sent += rows;
        let ((before, _), (after, cursor)) = (self.locate(start), self.locate(self.sent));
        let cursor = Cursor { batched: self.sent, ends_epoch: self.sent == self.taken, ..cursor };

        let mut slices = Vec::new();
        while self.own.front().is_some_and(|(position, _)| *position < start + rows) {
            let (position, mut slice) = self.own.pop_front().expect("there is a front");
            let row = position - start;
            let micro_batch = self.cut.micro_batch_of(rows, row);
            let fitting = (self.cut.micro_batch(rows, micro_batch).end - row) as usize;
            if fitting < slice.len() {
                self.own.push_front((position + fitting as u64, slice.slice(fitting, slice.len() - fitting)));
                slice = slice.slice(0, fitting);
            }
            slice.sort_key = SortKey { part: micro_batch, offset: row };
            slice.batch = Some(start / self.cut.batch_rows);
            slices.push((self.cut.worker_of(micro_batch), slice));
        }
        (slices, Mark { source: (before, after), cursor })
    }

    fn reset(&mut self, ledger: &Ledger) {
        self.own.drain(..).for_each(|(_, samples)| ledger.untrained(&samples));
        self.marks.clear();
        (self.sent, self.taken, self.window) = (0, 0, None);
    }
}
