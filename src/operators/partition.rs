//! The source: assigns each window's blocks to the workers, and reads this worker's.
//!
//! It emits a block at the time (epoch, window). Reads one window ahead of the one in use, or a few
//! if they are too small to keep every reader busy. The next epoch is read ahead like any window,
//! unless its files may change.

use std::collections::VecDeque;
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
use crate::data::{Reader, SortKey};
use crate::order::{SampleOrder, reader_of};
use crate::state::Cursor;

const MOST_WINDOWS_AHEAD: usize = 64;
/// A window with more blocks than this has tiny ones, so several make one job for a reader.
const JOBS_IN_WINDOW: usize = 1024;
const MOST_BLOCKS_IN_JOB: usize = 256;

/// An epoch, and some blocks to read for it.
type Blocks = (u64, Vec<u32>);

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

fn read<'scope>(blocks: StreamVec<'scope, Time, Blocks>, flow: &Flow<'scope>) -> SampleStream<'scope> {
    let ledger = flow.ledger.clone();
    let key = flow.spec.plan.key();
    let stopped = flow.gates.stop_flag();
    let manifest = flow.spec.plan.manifest.clone();
    let training = flow.trains();
    let mut reader = Reader::new(manifest.clone());
    let mut read_one = move |epoch, block| {
        if stopped.load(Relaxed) {
            ledger.unread(epoch, block);
            return Ok(Vec::new());
        }
        ledger.reading(epoch, block);
        let rows = reader.read(block)?;
        let first_id = manifest.ids(block).start;
        let mut samples =
            Samples::new(rows.records.clone(), first_id, SortKey::new(block.into()), epoch, key);
        samples.training = training;
        ledger.drop_rejected(samples, &rows.rejected)
    };
    offload(blocks, "Read", "reader", move |(epoch, blocks): Blocks| {
        let mut chunks = Vec::with_capacity(blocks.len());
        for block in blocks {
            chunks.extend(read_one(epoch, block)?);
        }
        Ok(chunks)
    })
}

/// Emits this worker's blocks, as credit allows.
fn own_blocks<'scope>(flow: &Flow<'scope>) -> StreamVec<'scope, Time, Blocks> {
    let plan = &flow.spec.plan;
    let workers = flow.scope.peers();
    let ledger = flow.ledger.clone();
    let gates = flow.gates.clone();
    let epochs = flow.spec.end_epoch();
    let batch_rows = plan.settings.batch_size;
    let assignment = BlockAssignment {
        order: plan.order(),
        block_rows: plan.manifest.block_rows(),
        index: flow.scope.index(),
        workers,
    };
    // The driver may change the files before an epoch, so that epoch must not be read ahead.
    let control = plan.manifest.source.follows.then(|| flow.control.clone());
    source(flow.scope, "Partition", |capability, info| {
        if let Some(control) = &control {
            control.activate_on_command(flow.scope.activator_for(info.address.clone()));
        }
        let mut outstanding = gates.open::<(usize, u64)>(flow.scope.activator_for(info.address));
        let Cursor { epoch, window, .. } = flow.spec.first_state().cursor;
        let mut windows = assignment.windows(epoch).split_off(window as usize);
        let mut next = (epoch < epochs && !windows.is_empty()).then(|| capability.delayed(&(epoch, window)));
        move |output| {
            while let Some(time) = &mut next {
                let (epoch, index) = **time;
                if gates.stopped_after().is_some() {
                    windows
                        .drain(..)
                        .flat_map(|window| window.own)
                        .for_each(|block| ledger.unread(epoch, block));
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

                let window = windows.pop_front().expect("an epoch's last window moves on to the next");
                let jobs =
                    window.own.chunks((window.own.len() / JOBS_IN_WINDOW).clamp(1, MOST_BLOCKS_IN_JOB));
                let mut own: Vec<_> = jobs.map(|blocks| (epoch, blocks.to_vec())).collect();
                output.session(&*time).give_container(&mut own);
                let position = SourcePosition {
                    rows_before: window.rows_before as f64,
                    rows_after: (window.rows_before + window.rows) as f64,
                    cursor: Cursor { epoch, window: index, ..Cursor::default() },
                };
                outstanding.push((epoch, index), (window.blocks, window.rows), position);
                if !windows.is_empty() {
                    time.downgrade(&(epoch, index + 1));
                } else if epoch + 1 < epochs {
                    windows = assignment.windows(epoch + 1);
                    time.downgrade(&(epoch + 1, 0));
                } else {
                    next = None;
                }
            }
        }
    })
}

struct BlockAssignment {
    order: SampleOrder,
    block_rows: Vec<u64>,
    index: usize,
    workers: usize,
}

struct Window {
    blocks: usize,
    rows: u64,
    rows_before: u64,
    /// The blocks that this worker reads.
    own: Vec<u32>,
}

impl BlockAssignment {
    fn windows(&self, epoch: u64) -> VecDeque<Window> {
        let mut before = 0;
        let mut rows_so_far = 0;
        let window = |blocks: Vec<u32>| {
            let ours =
                |(at, _): &(usize, &u32)| reader_of(before, *at, blocks.len(), self.workers) == self.index;
            let own = blocks.iter().enumerate().filter(ours).map(|(_, &block)| block).collect();
            before += blocks.len();
            let rows = blocks.iter().map(|&block| self.block_rows[block as usize]).sum();
            rows_so_far += rows;
            Window { blocks: blocks.len(), rows, rows_before: rows_so_far - rows, own }
        };
        self.order.windows(&self.block_rows, epoch).into_iter().map(window).collect()
    }
}
