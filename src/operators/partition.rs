//! The source: deals each window's blocks to the workers, and reads this worker's.
//!
//! Emits a block at the time (epoch, window). Reads one window ahead of the one in use, or a few
//! if they are too small to keep every reader busy. The next epoch is read ahead like any window,
//! unless its files may change.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use timely::dataflow::StreamVec;
use timely::dataflow::operators::Concatenate;
use timely::dataflow::operators::generic::operator::source;
use timely::dataflow::operators::vec::{Map, Partition};

use super::checkpoint::Cursor;
use super::credit::Mark;
use super::flow::Link;
use super::offload::{Helper, offload};
use super::{Flow, SampleStream, Time};
use crate::Samples;
use crate::data::{Reader, SortKey};
use crate::order::{SampleOrder, reader_of};

const MOST_WINDOWS_AHEAD: usize = 64;
/// On each worker, so that some decode while others wait for the network.
const REMOTE_READERS: u64 = 4;

pub(super) fn partition<'scope>(flow: &Flow<'scope>) -> SampleStream<'scope> {
    flow.link(Link::Partition, &[Link::Nothing]);
    if flow.plan.manifest.may_drop_rows() {
        flow.gates.expect_changes();
    }
    let blocks = deal_blocks(flow);
    let manifest = &flow.plan.manifest;
    let readers = manifest.source.readers.unwrap_or(if manifest.is_remote() { REMOTE_READERS } else { 1 });
    if readers == 1 {
        return read(blocks, flow);
    }
    let mut turn = 0;
    let dealt = blocks.map(move |block| {
        turn = (turn + 1) % readers;
        (turn, block)
    });
    flow.scope
        .concatenate(dealt.partition(readers, |dealt| dealt).into_iter().map(|blocks| read(blocks, flow)))
}

fn read<'scope>(blocks: StreamVec<'scope, Time, (u64, u32)>, flow: &Flow<'scope>) -> SampleStream<'scope> {
    let (ledger, key, stopped) = (flow.ledger.clone(), flow.plan.key(), flow.gates.stop_flag());
    let (manifest, training) = (flow.plan.manifest.clone(), flow.trains());
    let mut reader = Reader::new(manifest.clone());
    offload(blocks, "Read", Helper::spawn(&flow.process, "reader"), move |(epoch, block)| {
        if stopped.load(Relaxed) {
            ledger.unread(epoch, block);
            return Ok(Vec::new());
        }
        ledger.reading(epoch, block);
        let (rows, first_id) = (reader.read(block)?, manifest.ids(block).start);
        let mut samples =
            Samples::new(rows.records.clone(), first_id, SortKey::new(block.into()), epoch, key);
        samples.training = training;
        ledger.sift(samples, &rows.flaws)
    })
}

/// This worker's (epoch, block) pairs, on credit.
fn deal_blocks<'scope>(flow: &Flow<'scope>) -> StreamVec<'scope, Time, (u64, u32)> {
    let (workers, ledger, gates) = (flow.scope.peers(), flow.ledger.clone(), flow.gates.clone());
    let (epochs, batch_rows) = (flow.plan.end_epoch(), flow.plan.settings.batch_size);
    let dealer = Dealer {
        order: flow.plan.order(),
        block_rows: flow.plan.manifest.block_rows(),
        index: flow.scope.index(),
        workers,
    };
    let pause = flow.plan.manifest.source.follows.then(|| flow.pause.clone()).filter(|_| flow.plan.driven);
    source(flow.scope, "Partition", |capability, info| {
        pause.iter().for_each(|pause| pause.wake(flow.scope.activator_for(info.address.clone())));
        let mut outstanding = gates.open::<(usize, u64)>(flow.scope.activator_for(info.address));
        let Cursor { epoch, window, .. } = flow.plan.cursor();
        let mut windows = dealer.windows(epoch).split_off(window as usize);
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
                if pause.as_ref().is_some_and(|pause| !pause.allows(epoch)) {
                    break;
                }
                let ahead = outstanding.sizes();
                let (blocks, rows) = ahead.clone().fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1));
                if ahead.len() >= MOST_WINDOWS_AHEAD || (blocks >= 2 * workers && rows >= 2 * batch_rows) {
                    break;
                }
                drop(ahead);

                let window = windows.pop_front().expect("an epoch's last window moves on to the next");
                let mut own: Vec<_> = window.own.iter().map(|&block| (epoch, block)).collect();
                output.session(&*time).give_container(&mut own);
                let source = (window.rows_before as f64, (window.rows_before + window.rows) as f64);
                let mark = Mark { source, cursor: Cursor { epoch, window: index, ..Cursor::default() } };
                outstanding.push((epoch, index), (window.blocks, window.rows), mark);
                if !windows.is_empty() {
                    time.downgrade(&(epoch, index + 1));
                } else if epoch + 1 < epochs {
                    windows = dealer.windows(epoch + 1);
                    time.downgrade(&(epoch + 1, 0));
                } else {
                    next = None;
                }
            }
        }
    })
}

struct Dealer {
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

impl Dealer {
    fn windows(&self, epoch: u64) -> VecDeque<Window> {
        let (mut before, mut rows_so_far) = (0, 0);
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
