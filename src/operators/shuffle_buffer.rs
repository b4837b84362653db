//! Permutes each window's rows, and sends each row to the worker that will train it.
//!
//! It takes blocks at (epoch, window) and emits chunks of the permuted window at (epoch, section). A
//! chunk is a future micro-batch unless a later stage changes the row count, and then `batch`
//! moves rows again. Chunks are copied out on credit, so a stage that decodes or enlarges rows
//! sees a few batches at a time. It holds the window in use and the next.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use timely::dataflow::channels::pact::Exchange;

use super::credit::{Gates, SourcePosition};
use super::flow::{Flow, Wired};
use super::offload::offload;
use super::regroup::{Regroup, regroup};
use super::row_counts::{RowCounts, count_and_coalesce};
use super::stream::{SampleStream, Sealed};
use crate::audit::Ledger;
use crate::data::{Permuted, ScatteredChunk, SortKey};
use crate::order::{BatchLayout, SampleOrder};
use crate::state::Cursor;
use crate::{Error, Result, Samples};

/// The shuffle, on a stream from [`Flow::partition`].
pub trait ShuffleBuffer<'scope>: Sealed {
    /// Shuffles within windows of the plan's [`shuffle_buffer`](super::Plan::shuffle_buffer) rows. Outside training it does nothing.
    fn shuffle_buffer(self, flow: &Flow<'scope>) -> Self;
}

impl<'scope> ShuffleBuffer<'scope> for SampleStream<'scope> {
    fn shuffle_buffer(self, flow: &Flow<'scope>) -> Self {
        if !flow.is_training() {
            return self;
        }
        flow.check_order(Wired::ShuffleBuffer, &[Wired::Partition, Wired::Pack]);
        let index = flow.scope.index();
        let layout = flow.spec.plan.batch_layout(flow.scope.peers());
        let first_local = index - flow.worker.group.local_rank();
        let local = first_local..first_local + flow.worker.group.topology.workers;
        let Cursor { epoch, shuffled_before, .. } = flow.spec.first_state().cursor;
        let mut scatter =
            Scatter { order: flow.spec.plan.order(), layout, index, local, next: (epoch, shuffled_before) };

        let parts =
            offload(count_and_coalesce(self), "Scatter", "scatter", move |window| scatter.scatter(window));
        flow.gates.row_changers_before_shuffle.set(Some(flow.gates.row_changers()));
        let buffer = Buffer {
            gates: flow.gates.clone(),
            layout,
            index,
            section_rows: flow.spec.plan.section_rows(),
            sections: 0,
            window: Window::default(),
        };
        let to_trainer = Exchange::new(|(worker, _): &(usize, Part)| *worker as u64);
        let sections = regroup(parts, to_trainer, flow, "ShuffleBuffer", (epoch, 0), buffer);
        let mut current = None;
        offload(sections, "Gather", "gather", move |section: Section| section.gather(&mut current))
    }
}

#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "nearly all parts are rows")]
enum Part {
    /// The window's positions in the epoch, which each worker sends to itself.
    Positions(Range<u64>),
    /// Some rows of `samples`, each with its index among the receiver's rows of the window.
    Rows { samples: Samples, targets: Vec<(u32, u32)> },
}

struct Scatter {
    order: SampleOrder,
    layout: BatchLayout,
    index: usize,
    /// The workers of this process.
    local: Range<usize>,
    /// The epoch of the last window, and the position after it.
    next: (u64, u64),
}

impl Scatter {
    fn scatter(&mut self, window: RowCounts) -> Result<Vec<(usize, Part)>> {
        let (epoch, number) = window.time;
        let rows = u32::try_from(window.rows).map_err(|_| {
            Error::settings(format!("stages grew a window to {} rows; lower --shuffle-buffer", window.rows))
        })?;
        let start = if self.next.0 == epoch { self.next.1 } else { 0 };
        self.next = (epoch, start + window.rows);

        let layout = self.layout;
        let positions = self.order.positions(epoch, number, rows);
        let worker_rows: Vec<_> =
            (0..layout.workers as usize).map(|worker| layout.worker_rows(worker)).collect();
        let first_indices: Vec<_> =
            worker_rows.iter().map(|own_rows| layout.index_in(own_rows, start)).collect();
        let mut parts = vec![(self.index, Part::Positions(start..self.next.1))];
        for chunk in window.own {
            let mut targets = vec![Vec::new(); worker_rows.len()];
            let offsets =
                chunk.ranges.iter().flat_map(|rows| &positions[rows.start as usize..rows.end as usize]);
            for (row, &offset) in offsets.enumerate() {
                let position = start + u64::from(offset);
                let worker =
                    layout.worker_of(layout.micro_batch_of(layout.batch_rows, position % layout.batch_rows));
                let target = layout.index_in(&worker_rows[worker], position) - first_indices[worker];
                targets[worker].push((row as u32, target as u32));
            }
            for (worker, targets) in
                targets.into_iter().enumerate().filter(|(_, targets)| !targets.is_empty())
            {
                parts.push((worker, self.part(worker, &chunk.samples, targets)?));
            }
        }
        Ok(parts)
    }

    /// Workers of one process share the whole block. Others get a copy of their own rows.
    fn part(&self, worker: usize, samples: &Samples, mut targets: Vec<(u32, u32)>) -> Result<Part> {
        if self.local.contains(&worker) {
            return Ok(Part::Rows { samples: samples.clone(), targets });
        }
        let picks =
            targets.iter_mut().zip(0..).map(|((row, _), new)| (0, std::mem::replace(row, new) as usize));
        Ok(Part::Rows { samples: Samples::gather(&[samples], &picks.collect::<Vec<_>>())?, targets })
    }
}

struct Buffer {
    gates: Rc<Gates>,
    layout: BatchLayout,
    index: usize,
    section_rows: u64,
    /// The sections of this epoch that have been sent.
    sections: u64,
    window: Window,
}

#[derive(Default)]
struct Window {
    source: SourcePosition,
    all: Range<u64>,
    /// The positions not yet sent, over all workers.
    positions: Range<u64>,
    /// This worker's chunks, until the first section takes them.
    chunks: Vec<ScatteredChunk>,
    /// What the audit needs of the same chunks.
    ids: Vec<Samples>,
    /// This worker's rows in shuffled order, as (chunk, row), and how many of them are sent.
    rows: Arc<[(u32, u32)]>,
    sent: usize,
}

struct Section {
    /// Only this worker's first section of a window brings the chunks.
    chunks: Vec<ScatteredChunk>,
    rows: Arc<[(u32, u32)]>,
    /// Each chunk's first position, and its range of `rows`.
    outputs: Vec<(u64, Range<usize>)>,
}

impl Regroup for Buffer {
    type In = (usize, Part);
    type Out = Section;

    fn ahead(&self) -> usize {
        3
    }

    fn take(&mut self, parts: Vec<Self::In>, source: SourcePosition) {
        let len =
            |(_, part): &Self::In| if let Part::Rows { targets, .. } = part { targets.len() } else { 0 };
        let mut all = 0..0;
        let mut rows = vec![(0, 0); parts.iter().map(len).sum()];
        let mut chunks = Vec::new();
        for (_, part) in parts {
            match part {
                Part::Positions(positions) => all = positions,
                Part::Rows { samples, targets } => {
                    for &(row, target) in &targets {
                        rows[target as usize] = (chunks.len() as u32, row);
                    }
                    chunks.push((samples, targets));
                }
            }
        }
        let cursor = Cursor { shuffled_before: all.start, ..source.cursor };
        let source = SourcePosition { cursor, first_section: self.sections, ..source };
        let own_rows = self.layout.worker_rows(self.index);
        let start = self.gates.skip_to.take().clamp(all.start, all.end);
        let sent =
            (self.layout.index_in(&own_rows, start) - self.layout.index_in(&own_rows, all.start)) as usize;
        let ids = chunks.iter().map(|(chunk, _)| chunk.for_audit()).collect();
        self.window = Window { source, positions: start..all.end, all, chunks, ids, rows: rows.into(), sent };
    }

    fn ready(&self, _closing: bool) -> bool {
        !self.window.positions.is_empty()
    }

    fn emit(&mut self) -> (Vec<Section>, SourcePosition) {
        self.sections += 1;
        let layout = self.layout;
        let Window { source, all, positions, chunks, rows, sent, .. } = &mut self.window;
        let section_end = (positions.start + 1).next_multiple_of(self.section_rows).min(positions.end);
        let source = SourcePosition {
            rows_before: source.rows_at(all, positions.start),
            rows_after: source.rows_at(all, section_end),
            ..*source
        };
        let mut section = Section { chunks: Vec::new(), rows: rows.clone(), outputs: Vec::new() };
        while positions.start < section_end {
            let row = positions.start % layout.batch_rows;
            let micro_batch = layout.micro_batch_of(layout.batch_rows, row);
            let len = (layout.micro_batch(layout.batch_rows, micro_batch).end - row)
                .min(section_end - positions.start);
            if layout.worker_of(micro_batch) == self.index {
                section.outputs.push((positions.start, *sent..*sent + len as usize));
                section.chunks.append(chunks);
                *sent += len as usize;
            }
            positions.start += len;
        }
        if positions.is_empty() {
            self.window = Window::default();
        }
        (if section.outputs.is_empty() { Vec::new() } else { vec![section] }, source)
    }

    fn reset(&mut self, ledger: &Ledger) {
        self.sections = 0;
        self.gates.skip_to.take();
        let Window { ids: chunks, rows, sent, .. } = std::mem::take(&mut self.window);
        let mut left = vec![Vec::new(); chunks.len()];
        rows[sent..].iter().for_each(|&(chunk, row)| left[chunk as usize].push((0, row as usize)));
        for (chunk, picks) in chunks.iter().zip(left) {
            ledger.untrained(&Samples::gather(&[chunk], &picks).expect("one chunk's rows fit together"));
        }
    }
}

impl Section {
    fn gather(self, current: &mut Option<Permuted>) -> Result<Vec<Samples>> {
        if !self.chunks.is_empty() {
            *current = Some(Permuted::new(self.chunks, self.rows.clone())?);
        }
        let is_last = self.outputs.last().is_some_and(|(_, range)| range.end == self.rows.len());
        let window = current.as_ref().expect("a window's first section brings its chunks");
        let output = |(position, range)| {
            let mut samples = window.slice(range)?;
            samples.sort_key = SortKey::new(position);
            Ok(samples)
        };
        let outputs = self.outputs.into_iter().map(output).collect();
        current.take_if(|_| is_last);
        outputs
    }
}
