//! Cuts the epoch's rows into batches, and batches into micro-batches.
//!
//! Order follows the runs' places, never arrival. Leftover rows carry over to the next timestamp,
//! and only the epoch's last batch is short. Emits each micro-batch that has rows at (epoch, step),
//! on the worker that trains it. Holds less than a batch besides the timestamp last taken up.

use std::collections::VecDeque;
use std::ops::Range;

use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::Operator;

use super::census::{Census, census};
use super::flow::Link;
use super::regroup::{Regroup, regroup};
use super::stash::{Stash, earliest};
use super::{Flow, Ledger, SampleStream};
use crate::data::Place;
use crate::plan::Cut;
use crate::{Result, Samples};

/// Batching, on a stream from `shuffle_buffer` or [`Flow::partition`].
pub trait Batch<'scope> {
    /// Cuts batches of the plan's [`batch`](super::Plan::batch) rows, over all workers.
    fn batch(self, flow: &Flow<'scope>) -> Self;
}

impl<'scope> Batch<'scope> for SampleStream<'scope> {
    fn batch(self, flow: &Flow<'scope>) -> Self {
        flow.link(Link::Batch, &[Link::Partition, Link::ShuffleBuffer]);
        let cutter = Cutter { cut: flow.plan.cut(flow.scope.peers()), positions: 0..0, own: VecDeque::new() };
        let slices = regroup(census(self), Pipeline, flow, "Batch", cutter);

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
    slices.sort_by_key(|slice| slice.place);
    let micro_batches = slices.chunk_by(|left, right| left.place.part == right.place.part);
    micro_batches.map(|slices| Samples::concat(&slices.iter().collect::<Vec<_>>())).collect()
}

struct Cutter {
    cut: Cut,
    /// The positions taken up and not yet sent, over all workers.
    positions: Range<u64>,
    /// Those of them that are here, each run with its first position.
    own: VecDeque<(u64, Samples)>,
}

impl Regroup for Cutter {
    type In = Census;
    type Out = (usize, Samples);
    const AHEAD: usize = 4;

    fn take(&mut self, censuses: Vec<Census>) {
        for census in censuses {
            let start = self.positions.end;
            self.own.extend(census.own.into_iter().map(|run| (start + run.start, run.samples)));
            self.positions.end += census.rows;
        }
    }

    fn ready(&self, closing: bool) -> bool {
        self.positions.end - self.positions.start >= if closing { 1 } else { self.cut.batch_rows }
    }

    fn emit(&mut self) -> Vec<Self::Out> {
        let start = self.positions.start;
        let rows = self.cut.batch_rows.min(self.positions.end - start);
        self.positions.start += rows;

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
            slice.place = Place { part: micro_batch, offset: row };
            slices.push((self.cut.worker_of(micro_batch), slice));
        }
        slices
    }

    fn reset(&mut self, ledger: &Ledger) {
        self.own.drain(..).for_each(|(_, samples)| ledger.untrained(&samples));
        self.positions = 0..0;
    }
}
