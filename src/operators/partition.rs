//! The source: assigns each window's blocks to the workers, and reads this worker's.
//!
//! It emits a block at the time (epoch, window). Reads one window ahead of the one in use, or a few
//! if they are too small to keep every reader busy. The next epoch is read ahead like any window,
//! unless its files may change.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use timely::dataflow::StreamVec;
use timely::dataflow::operators::Concatenate;
use timely::dataflow::operators::generic::operator::source;
use timely::dataflow::operators::vec::{Map, Partition};

use super::credit::SourcePosition;
use super::flow::{Flow, Wired};
use super::offload::offload;
use super::stream::{SampleStream, Time};
use crate::Samples;
use crate::data::{Fraction, Reader, SortKey, repeated_id};
use crate::order::reader_of;
use crate::plan::EpochPlan;
use crate::state::Cursor;

const MOST_WINDOWS_AHEAD: usize = 64;
/// A window with more blocks than this has tiny ones, so several make one job for a reader.
const JOBS_IN_WINDOW: usize = 1024;
const MOST_BLOCKS_IN_JOB: usize = 256;

/// An epoch and a window, and some draws to read for it.
type Job = (Time, Vec<Reading>);

#[derive(Clone)]
struct Reading {
    /// Its index among the window's draws.
    index: usize,
    block: u32,
    repeat: u32,
    rows: Range<usize>,
    drawn: Option<Fraction>,
}

impl<'scope> Flow<'scope> {
    /// Reads each epoch's blocks in that epoch's order, as fast as they are trained.
    pub fn partition(&self) -> SampleStream<'scope> {
        self.check_order(Wired::Partition, &[Wired::Nothing]);
        let manifest = &self.spec.plan.manifest;
        if manifest.may_drop_rows() {
            self.gates.note_row_changer();
        }
        let blocks = own_blocks(self);
        let readers = self.spec.plan.readers();
        if readers == 1 {
            return read(blocks, self);
        }
        let mut reader = 0;
        let assigned = blocks.map(move |block| {
            reader = (reader + 1) % readers;
            (reader, block)
        });
        self.scope.concatenate(
            assigned.partition(readers, |pair| pair).into_iter().map(|blocks| read(blocks, self)),
        )
    }
}

fn read<'scope>(jobs: StreamVec<'scope, Time, Job>, flow: &Flow<'scope>) -> SampleStream<'scope> {
    let ledger = flow.ledger.clone();
    let key = flow.spec.plan.key();
    let stopped = flow.gates.stop_flag();
    let manifest = flow.spec.plan.manifest.clone();
    let training = flow.trains();
    let mut reader = Reader::new(manifest.clone());
    let mut read_one = move |(epoch, window), Reading { index, block, repeat, rows, drawn }| {
        if stopped.load(Relaxed) {
            ledger.unread(epoch, block, rows.len());
            return Ok(Vec::new());
        }
        let first_id = manifest.ids(block).start + rows.start as u64;
        ledger.reading(epoch, window, block, (first_id..).take(rows.len()).map(|id| repeated_id(id, repeat)));
        let decoded = reader.read(block)?;
        let is_whole = rows.len() == decoded.records.num_rows();
        let records =
            if is_whole { decoded.records.clone() } else { decoded.records.slice(rows.start, rows.len()) };
        let mut samples =
            Samples::new(records, first_id, SortKey::new(index as u64), epoch, key).repeated(repeat);
        samples.training = training;
        samples.lineage.window = window;
        samples.lineage.drawn = drawn;
        ledger.drop_rejected(samples, &decoded.rejected.within(rows))
    };
    offload(jobs, "Read", "reader", move |(time, readings): Job| {
        let mut chunks = Vec::with_capacity(readings.len());
        for reading in readings {
            chunks.extend(read_one(time, reading)?);
        }
        Ok(chunks)
    })
}

/// Emits this worker's blocks, as credit allows.
fn own_blocks<'scope>(flow: &Flow<'scope>) -> StreamVec<'scope, Time, Job> {
    let plan = flow.spec.plan.clone();
    let rank = flow.scope.index();
    let workers = flow.scope.peers();
    let ledger = flow.ledger.clone();
    let gates = flow.gates.clone();
    let epochs = flow.spec.end_epoch();
    let batch_rows = plan.settings.batch_size;
    // The driver may change the files before an epoch, so that epoch must not be read ahead.
    let control = plan.manifest.source.follows.then(|| flow.control.clone());
    source(flow.scope, "Partition", |capability, info| {
        if let Some(control) = &control {
            control.activate_on_command(flow.scope.activator_for(info.address.clone()));
        }
        let mut outstanding = gates.open::<(usize, u64)>(flow.scope.activator_for(info.address));
        let Cursor { epoch, window, .. } = flow.spec.first_state().cursor;
        let mut windows = Windows::new(plan.epoch(epoch), rank, workers);
        windows.by_ref().take(window as usize).for_each(drop);
        let mut next = (epoch < epochs && windows.has_next()).then(|| capability.delayed(&(epoch, window)));
        move |output| {
            while let Some(time) = &mut next {
                let (epoch, index) = **time;
                if gates.stopped_after().is_some() {
                    for reading in windows.by_ref().flat_map(|window| window.own) {
                        ledger.unread(epoch, reading.block, reading.rows.len());
                    }
                    next = None;
                    break;
                }
                if control.as_ref().is_some_and(|control| !control.allows(epoch)) {
                    break;
                }
                let ahead = outstanding.sizes();
                let (blocks, rows) = ahead.clone().fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1));
                if ahead.len() >= MOST_WINDOWS_AHEAD || (blocks >= 2 * workers && rows >= 2 * batch_rows) {
                    break;
                }
                drop(ahead);

                let window = windows.next().expect("an epoch's last window moves on to the next");
                let jobs =
                    window.own.chunks((window.own.len() / JOBS_IN_WINDOW).clamp(1, MOST_BLOCKS_IN_JOB));
                let mut own: Vec<_> = jobs.map(|readings| ((epoch, index), readings.to_vec())).collect();
                output.session(&*time).give_container(&mut own);
                let position = SourcePosition {
                    rows_before: (windows.rows_before - window.rows) as f64,
                    rows_after: windows.rows_before as f64,
                    epoch_rows: windows.epoch_rows,
                    cursor: Cursor { epoch, window: index, ..Cursor::default() },
                };
                outstanding.push((epoch, index), (window.blocks, window.rows), position);
                if windows.has_next() {
                    time.downgrade(&(epoch, index + 1));
                } else if epoch + 1 < epochs {
                    windows = Windows::new(plan.epoch(epoch + 1), rank, workers);
                    time.downgrade(&(epoch + 1, 0));
                } else {
                    next = None;
                }
            }
        }
    })
}

/// Goes through an epoch's windows as one worker sees them. Rows are counted as the shuffle buffer counts them.
struct Windows {
    plan: EpochPlan,
    rank: usize,
    workers: usize,
    epoch_rows: u64,
    next: u64,
    blocks_before: usize,
    rows_before: u64,
}

struct Window {
    blocks: usize,
    rows: u64,
    /// The draws that this worker reads.
    own: Vec<Reading>,
}

impl Windows {
    fn new(plan: EpochPlan, rank: usize, workers: usize) -> Self {
        let epoch_rows = plan.draws_from(0).map(|draw| plan.size(&draw)).sum();
        Self { plan, rank, workers, epoch_rows, next: 0, blocks_before: 0, rows_before: 0 }
    }

    fn has_next(&self) -> bool {
        self.next < self.plan.windows()
    }
}

impl Iterator for Windows {
    type Item = Window;

    fn next(&mut self) -> Option<Window> {
        let draws = self.has_next().then(|| self.plan.window(self.next))?;
        let is_own = |index| reader_of(self.blocks_before, index, draws.len(), self.workers) == self.rank;
        let own = draws.iter().enumerate().filter(|(index, _)| is_own(*index)).map(|(index, draw)| {
            let (rows, drawn) = self.plan.reading(draw);
            Reading { index, block: draw.block, repeat: draw.repeat, rows, drawn }
        });
        let rows = draws.iter().map(|draw| self.plan.size(draw)).sum();
        let window = Window { blocks: draws.len(), rows, own: own.collect() };
        self.next += 1;
        self.blocks_before += window.blocks;
        self.rows_before += rows;
        Some(window)
    }
}
