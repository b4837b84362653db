//! The source: assigns each window's blocks to the workers, and reads this worker's.
//!
//! It emits a block at the time (epoch, window). Reads one window ahead of the one in use, or a few
//! if they are too small to keep every reader busy. The next epoch is read ahead like any window,
//! unless its files may change or its plan waits for feedback.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use timely::dataflow::StreamVec;
use timely::dataflow::operators::Concatenate;
use timely::dataflow::operators::generic::operator::source;
use timely::dataflow::operators::vec::{Map, Partition};

use super::credit::SourcePosition;
use super::epoch_plans::{EpochPlans, Sampled, Weighting};
use super::flow::{Flow, Wired};
use super::offload::offload;
use super::sampler::weigh_blocks;
use super::split::validation_split;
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
    sampled: Option<Sampled>,
}

impl<'scope> Flow<'scope> {
    /// Reads each epoch's blocks in that epoch's order, as fast as they are trained. It leaves out the other side of any
    /// validation split.
    pub fn partition(&self) -> SampleStream<'scope> {
        self.check_order(Wired::Partition, &[Wired::Nothing]);
        let plan = &self.spec.plan;
        if plan.manifest.may_drop_rows() {
            self.gates.note_row_changer();
        }
        if let Some(sampler) = &plan.settings.sampler {
            let weighed = weigh_blocks(self, sampler);
            self.or_abort(weighed.map_err(|error| plan.manifest.locate(error).within("the sampler")));
        }
        let split = plan.settings.validation_split.into_iter();
        split.fold(self.read_blocks(), |blocks, fraction| validation_split(blocks, self, fraction))
    }

    fn read_blocks(&self) -> SampleStream<'scope> {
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
    let plan = flow.spec.plan.clone();
    let stopped = flow.gates.stop_flag();
    let training = flow.is_training();
    let mut reader = Reader::new(plan.manifest.clone());
    let mut read_one = move |(epoch, window), Reading { index, block, repeat, rows, drawn, sampled }| {
        if stopped.load(Relaxed) {
            ledger.unread(epoch, block, rows.len());
            return Ok(Vec::new());
        }
        let decoded = reader.read(block)?;
        let from = |first_id, records| {
            Samples::new(records, first_id, SortKey::new(index as u64), epoch, plan.key())
        };
        let first_id = plan.manifest.ids(block).start;
        let (mut samples, rejected) = match sampled {
            Some(Sampled { slice, weighting }) => {
                let whole = from(first_id, decoded.records.clone());
                let weights = (weighting.rows)(block, &whole, &decoded.rejected);
                let weights = weights.map_err(|error| plan.manifest.locate(error).within("the sampler"))?;
                let draws = slice.rows(plan.sampling_key(epoch).with(block.into()), &weights);
                ledger.reading(
                    epoch,
                    window,
                    block,
                    draws.iter().map(|&(row, repeat)| repeated_id(first_id + row as u64, repeat)),
                );
                (whole.drawn(&draws)?, decoded.rejected.among(draws.iter().map(|(row, _)| *row)))
            }
            None => {
                let first_id = first_id + rows.start as u64;
                ledger.reading(
                    epoch,
                    window,
                    block,
                    (first_id..).take(rows.len()).map(|id| repeated_id(id, repeat)),
                );
                let is_whole = rows.len() == decoded.records.num_rows();
                let records = if is_whole {
                    decoded.records.clone()
                } else {
                    decoded.records.slice(rows.start, rows.len())
                };
                (from(first_id, records).repeated(repeat), decoded.rejected.within(rows))
            }
        };
        samples.training = training;
        samples.lineage.window = window;
        samples.lineage.drawn = drawn;
        ledger.drop_rejected(samples, &rejected)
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
    let plan = &flow.spec.plan;
    let plans = flow.plans.clone();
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
        let _ = plans.partition.set(flow.scope.activator_for(info.address.clone()));
        let mut outstanding = gates.open::<(usize, u64)>(flow.scope.activator_for(info.address));
        let Cursor { epoch, window, .. } = flow.spec.first_state().cursor;
        let mut next = (epoch < epochs).then(|| capability.delayed(&(epoch, window)));
        let mut current: Option<Windows> = None;
        move |output| {
            while let Some(time) = &mut next {
                let (epoch, index) = **time;
                current = current.take().or_else(|| Windows::new(&plans, **time, rank, workers));
                if gates.stopped_after().is_some() {
                    for reading in current.iter_mut().flatten().flat_map(|window| window.own) {
                        ledger.unread(epoch, reading.block, reading.rows.len());
                    }
                    next = None;
                    break;
                }
                let Some(windows) = &mut current else { break };
                if !windows.has_next() {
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
                    ..SourcePosition::default()
                };
                outstanding.push((epoch, index), (window.blocks, window.rows), position);
                if windows.has_next() {
                    time.downgrade(&(epoch, index + 1));
                } else if epoch + 1 < epochs {
                    current = None;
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
    weighting: Option<Arc<Weighting>>,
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
    /// Starts at a window of an epoch. Returns `None` while that epoch's plan waits for feedback.
    fn new(plans: &EpochPlans, (epoch, window): Time, rank: usize, workers: usize) -> Option<Self> {
        let plan = plans.get(epoch)?;
        let weighting = plans.weighting(epoch);
        let epoch_rows = plan.draws_from(0).map(|draw| plan.size(&draw)).sum();
        let mut windows =
            Self { plan, weighting, rank, workers, epoch_rows, next: 0, blocks_before: 0, rows_before: 0 };
        windows.by_ref().take(window as usize).for_each(drop);
        Some(windows)
    }

    fn has_next(&self) -> bool {
        self.next < self.plan.windows()
    }
}

impl Iterator for Windows {
    type Item = Window;

    fn next(&mut self) -> Option<Window> {
        let draws = self.has_next().then(|| self.plan.window(self.next))?;
        let readers = self.weighting.as_ref().and_then(|weighting| weighting.readers.as_ref());
        let reader = |index: usize| match readers {
            Some(readers) => readers[draws[index].block as usize],
            None => reader_of(self.blocks_before, index, draws.len(), self.workers),
        };
        let own =
            draws.iter().enumerate().filter(|(index, _)| reader(*index) == self.rank).map(|(index, draw)| {
                let (rows, drawn) = self.plan.reading(draw);
                let sampled = self.plan.slice(draw).zip(self.weighting.clone());
                let sampled = sampled.map(|(slice, weighting)| Sampled { slice, weighting });
                Reading { index, block: draw.block, repeat: draw.repeat, rows, drawn, sampled }
            });
        let rows = draws.iter().map(|draw| self.plan.size(draw)).sum();
        let window = Window { blocks: draws.len(), rows, own: own.collect() };
        self.next += 1;
        self.blocks_before += window.blocks;
        self.rows_before += rows;
        Some(window)
    }
}
