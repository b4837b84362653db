//! Permutes each window's rows, and sends each row to the worker that will train it.
//!
//! Takes blocks at (epoch, window) and emits pieces of the permuted window at (epoch, round). A
//! piece is a future micro-batch unless a later stage changes the row count, and then `batch`
//! moves rows again. Pieces are copied out on credit, so a stage that decodes or enlarges rows
//! sees a few batches at a time. Holds the window in use and the next.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use timely::dataflow::channels::pact::Exchange;

use super::census::{Census, census};
use super::checkpoint::Cursor;
use super::credit::{Gates, Mark};
use super::flow::Link;
use super::offload::{Helper, offload};
use super::regroup::{Regroup, regroup};
use super::{Flow, Ledger, SampleStream};
use crate::data::{Permuted, ScatteredChunk, SortKey};
use crate::order::{BatchLayout, SampleOrder};
use crate::{Error, Result, Samples};

/// The shuffle, on a stream from [`Flow::partition`].
pub trait ShuffleBuffer<'scope>: super::sealed::Sealed {
    /// Shuffles within windows of the plan's [`shuffle_buffer`](super::Plan::shuffle_buffer) rows.
    fn shuffle_buffer(self, flow: &Flow<'scope>) -> Self;
}

impl<'scope> ShuffleBuffer<'scope> for SampleStream<'scope> {
    fn shuffle_buffer(self, flow: &Flow<'scope>) -> Self {
        flow.link(Link::ShuffleBuffer, &[Link::Partition]);
        let (index, cut) = (flow.scope.index(), flow.plan.cut(flow.scope.peers()));
        let first_local = flow.process.topology.process * flow.process.topology.workers;
        let local = first_local..first_local + flow.process.topology.workers;
        let Cursor { epoch, shuffled_before, .. } = flow.plan.cursor();
        let mut scatter =
            Scatter { order: flow.plan.order(), cut, index, local, next: (epoch, shuffled_before) };
        let helper = |name| Helper::spawn(&flow.process, name);

        let parts = offload(census(self), "Scatter", helper("scatter"), move |window| scatter.run(window));
        flow.gates.changers_before_shuffle.set(Some(flow.gates.changers()));
        let buffer = Buffer {
            gates: flow.gates.clone(),
            cut,
            index,
            round_rows: flow.plan.round_rows(),
            window: Window::default(),
        };
        let to_trainer = Exchange::new(|(worker, _): &(usize, Part)| *worker as u64);
        let rounds = regroup(parts, to_trainer, flow, "ShuffleBuffer", (epoch, 0), buffer);
        let mut current = None;
        offload(rounds, "Gather", helper("gather"), move |round: Round| round.gather(&mut current))
    }
}

#[derive(Serialize, Deserialize)]
enum Part {
    /// The window's positions in the epoch, which each worker sends to itself.
    Positions(Range<u64>),
    /// For some rows of `samples`: (row, rank among the receiver's rows of the window).
    Rows { samples: Samples, ranks: Vec<(u32, u32)> },
}

struct Scatter {
    order: SampleOrder,
    cut: BatchLayout,
    index: usize,
    /// The workers of this process.
    local: Range<usize>,
    /// The epoch of the last window, and the position after it.
    next: (u64, u64),
}

impl Scatter {
    fn run(&mut self, window: Census) -> Result<Vec<(usize, Part)>> {
        let (epoch, number) = window.time;
        let rows = u32::try_from(window.rows).map_err(|_| {
            Error::settings(format!("stages grew a window to {} rows; lower --shuffle-buffer", window.rows))
        })?;
        let start = if self.next.0 == epoch { self.next.1 } else { 0 };
        self.next = (epoch, start + window.rows);

        let (cut, positions) = (self.cut, self.order.positions(epoch, number, rows));
        let shares: Vec<_> = (0..cut.workers as usize).map(|worker| cut.worker_rows(worker)).collect();
        let first_ranks: Vec<_> = shares.iter().map(|share| cut.index_in(share, start)).collect();
        let mut parts = vec![(self.index, Part::Positions(start..self.next.1))];
        for run in window.own {
            let mut ranks = vec![Vec::new(); shares.len()];
            for (row, &offset) in positions[run.start as usize..][..run.samples.len()].iter().enumerate() {
                let position = start + u64::from(offset);
                let worker = cut.worker_of(cut.micro_batch_of(cut.batch_rows, position % cut.batch_rows));
                let rank = cut.index_in(&shares[worker], position) - first_ranks[worker];
                ranks[worker].push((row as u32, rank as u32));
            }
            for (worker, ranks) in ranks.into_iter().enumerate().filter(|(_, ranks)| !ranks.is_empty()) {
                parts.push((worker, self.part(worker, &run.samples, ranks)?));
            }
        }
        Ok(parts)
    }

    /// Workers of one process share the whole block. Others get a copy of their own rows.
    fn part(&self, worker: usize, samples: &Samples, mut ranks: Vec<(u32, u32)>) -> Result<Part> {
        if self.local.contains(&worker) {
            return Ok(Part::Rows { samples: samples.clone(), ranks });
        }
        let picks =
            ranks.iter_mut().zip(0..).map(|((row, _), new)| (0, std::mem::replace(row, new) as usize));
        Ok(Part::Rows { samples: Samples::gather(&[samples], &picks.collect::<Vec<_>>())?, ranks })
    }
}

struct Buffer {
    gates: Rc<Gates>,
    cut: BatchLayout,
    index: usize,
    round_rows: u64,
    window: Window,
}

#[derive(Default)]
struct Window {
    mark: Mark,
    all: Range<u64>,
    /// The positions not yet sent, over all workers.
    positions: Range<u64>,
    /// Until the first round takes them.
    runs: Vec<ScatteredChunk>,
    /// The same without their columns.
    ids: Vec<Samples>,
    /// This worker's rows in shuffled order, as (run, row), and how many of them are sent.
    rows: Arc<[(u32, u32)]>,
    sent: usize,
}

struct Round {
    /// In this worker's first round of a window.
    runs: Vec<ScatteredChunk>,
    rows: Arc<[(u32, u32)]>,
    /// Each with its first position.
    pieces: Vec<(u64, Range<usize>)>,
}

impl Regroup for Buffer {
    type In = (usize, Part);
    type Out = Round;

    fn ahead(&self) -> usize {
        3
    }

    fn take(&mut self, parts: Vec<Self::In>, mark: Mark) {
        let len = |(_, part): &Self::In| if let Part::Rows { ranks, .. } = part { ranks.len() } else { 0 };
        let (mut window, mut rows) = (Window::default(), vec![(0, 0); parts.iter().map(len).sum()]);
        let mut runs = Vec::new();
        for (_, part) in parts {
            match part {
                Part::Positions(positions) => window.positions = positions,
                Part::Rows { samples, ranks } => {
                    for &(row, rank) in &ranks {
                        rows[rank as usize] = (runs.len() as u32, row);
                    }
                    runs.push((samples, ranks));
                }
            }
        }
        let mark = Mark { cursor: Cursor { shuffled_before: window.positions.start, ..mark.cursor }, ..mark };
        let (all, share) = (window.positions, self.cut.worker_rows(self.index));
        let start = self.gates.trained_rounds.take().clamp(all.start, all.end);
        let sent = (self.cut.index_in(&share, start) - self.cut.index_in(&share, all.start)) as usize;
        let ids = runs.iter().map(|(run, _)| run.without_columns()).collect();
        self.window = Window { mark, positions: start..all.end, all, runs, ids, rows: rows.into(), sent };
    }

    fn ready(&self, _closing: bool) -> bool {
        !self.window.positions.is_empty()
    }

    fn emit(&mut self) -> (Vec<Round>, Mark) {
        let (cut, Window { mark, all, positions, runs, rows, sent, .. }) = (self.cut, &mut self.window);
        let round_end = (positions.start + 1).next_multiple_of(self.round_rows).min(positions.end);
        let mark =
            Mark { source: (mark.source_at(all, positions.start), mark.source_at(all, round_end)), ..*mark };
        let mut round = Round { runs: Vec::new(), rows: rows.clone(), pieces: Vec::new() };
        while positions.start < round_end {
            let row = positions.start % cut.batch_rows;
            let micro_batch = cut.micro_batch_of(cut.batch_rows, row);
            let len =
                (cut.micro_batch(cut.batch_rows, micro_batch).end - row).min(round_end - positions.start);
            if cut.worker_of(micro_batch) == self.index {
                round.pieces.push((positions.start, *sent..*sent + len as usize));
                round.runs.append(runs);
                *sent += len as usize;
            }
            positions.start += len;
        }
        if positions.is_empty() {
            self.window = Window::default();
        }
        (if round.pieces.is_empty() { Vec::new() } else { vec![round] }, mark)
    }

    fn reset(&mut self, ledger: &Ledger) {
        self.gates.trained_rounds.take();
        let Window { ids: runs, rows, sent, .. } = std::mem::take(&mut self.window);
        if let Some(first) = runs.first() {
            let left = rows[sent..].iter().map(|&(run, row)| runs[run as usize].identity(row as usize));
            ledger.untrained_rows(first.epoch(), left);
        }
    }
}

impl Round {
    fn gather(self, current: &mut Option<Permuted>) -> Result<Vec<Samples>> {
        if !self.runs.is_empty() {
            *current = Some(Permuted::new(self.runs, self.rows.clone())?);
        }
        let is_last = self.pieces.last().is_some_and(|(_, range)| range.end == self.rows.len());
        let window = current.as_ref().expect("a window's first round brings its runs");
        let piece = |(position, range)| {
            let mut samples = window.piece(range)?;
            samples.sort_key = SortKey::new(position);
            Ok(samples)
        };
        let pieces = self.pieces.into_iter().map(piece).collect();
        current.take_if(|_| is_last);
        pieces
    }
}
