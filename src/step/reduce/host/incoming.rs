//! The weights that other processes have updated, which arrive while the next forward pass runs.
//!
//! Writing them is safe, since no peer sends any before all our backward passes are over, and a pass waits for
//! each parameter before it reads that.

use std::io;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};

use super::bf16;
use super::gradient_buffer::{GradientBuffer, Segment};
use crate::cluster::{Activity, Listener, MessageKind, MessageReader, ProcessGroup};
use crate::device::with_read_hook;
use crate::nn::Weights;
use crate::{Result, WireFormat};

/// The metadata of new weights: their shard, and the ranges of the flat buffer that have changed.
pub(super) type Changes = (usize, Vec<Range<usize>>);

const UNREAD: usize = usize::MAX;

pub(in crate::step) struct IncomingWeights {
    weights: Weights,
    layout: Arc<GradientBuffer>,
    wire: WireFormat,
    /// For each shard, the messages that are expected less those that have come. A message may arrive before it is
    /// expected, so this can be -1.
    missing: Vec<AtomicIsize>,
    all_missing: AtomicIsize,
    /// For each parameter, how many reads came before its first.
    first_reads: Vec<AtomicUsize>,
    reads: AtomicUsize,
    /// Whether a whole pass has been seen.
    knows_order: AtomicBool,
}

impl IncomingWeights {
    pub(super) fn start(
        group: &ProcessGroup,
        weights: &Weights,
        layout: Arc<GradientBuffer>,
        wire: WireFormat,
    ) -> Arc<Self> {
        let incoming = Arc::new(Self {
            weights: weights.clone(),
            missing: layout.owners.iter().map(|_| AtomicIsize::new(0)).collect(),
            layout,
            wire,
            all_missing: AtomicIsize::new(0),
            first_reads: weights.parameters().iter().map(|_| AtomicUsize::new(UNREAD)).collect(),
            reads: AtomicUsize::new(0),
            knows_order: AtomicBool::new(false),
        });
        group.listen(MessageKind::Weights, &incoming);
        incoming
    }

    /// Notes that another process has updated a shard.
    pub(super) fn expect(&self, shard: usize) {
        self.count(shard, 1);
    }

    fn count(&self, shard: usize, change: isize) {
        self.missing[shard].fetch_add(change, SeqCst);
        self.all_missing.fetch_add(change, SeqCst);
    }

    /// Returns a number that is lower for a shard which the model reads sooner.
    pub(super) fn first_read(&self, shard: usize) -> usize {
        let reads = self.layout.segments[shard]
            .iter()
            .map(|segment| self.first_reads[segment.parameter].load(Relaxed));
        reads.min().unwrap_or(UNREAD)
    }

    /// Runs a micro-batch's passes, which wait for each parameter as they get to it. `activity` is the model's.
    pub(in crate::step) fn run_passes<T>(
        self: &Arc<Self>,
        group: &Arc<ProcessGroup>,
        activity: &Arc<Activity>,
        passes: impl FnOnce() -> T,
    ) -> T {
        if self.is_settled() {
            return passes();
        }
        let incoming = self.clone();
        let group = group.clone();
        let activity = activity.clone();
        let hook = Arc::new(move |float| incoming.before_read(float, &group, &activity));
        let result = with_read_hook(self.weights.flat().addresses(), hook, passes);
        self.knows_order.store(true, Relaxed);
        result
    }

    fn is_settled(&self) -> bool {
        self.knows_order.load(Relaxed) && self.all_missing.load(SeqCst) <= 0
    }

    fn before_read(&self, float: usize, group: &ProcessGroup, activity: &Activity) -> ControlFlow<()> {
        let parameter = self.weights.dense_parameters().partition_point(|one| one.range.end <= float);
        let _ = self.first_reads[parameter].compare_exchange(
            UNREAD,
            self.reads.fetch_add(1, Relaxed),
            Relaxed,
            Relaxed,
        );
        activity.end();
        let waited = self.wait_for(self.layout.shards[parameter].iter().copied(), group);
        activity.begin();
        // After a failure the pass goes on with old weights, and the wait that follows it gives the error.
        if waited.is_err() || self.is_settled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// A worker must do this before it tells the others that its passes are over, and before training pauses or ends.
    pub(in crate::step) fn wait_for_all(&self, group: &ProcessGroup) -> Result<()> {
        self.wait_for(0..self.missing.len(), group)
    }

    fn wait_for(&self, shards: impl Iterator<Item = usize>, group: &ProcessGroup) -> Result<()> {
        let has_arrived = |shard: usize| self.missing[shard].load(SeqCst) <= 0;
        shards.filter(|&shard| !has_arrived(shard)).try_for_each(|shard| {
            let process = group.process_of(self.layout.owners[shard]);
            group.time_wait(|| group.wait_until(process, || has_arrived(shard)))
        })
    }
}

impl Listener for IncomingWeights {
    fn receive(self: Arc<Self>, _: usize, message: &mut MessageReader) -> io::Result<()> {
        let (shard, ranges): Changes = message.metadata()?;
        let parameters = self.weights.parameters();
        if !are_segments(&self.layout.segments, |at| parameters[at].range.start, shard, &ranges) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "new weights lie outside their shard"));
        }
        let flat = self.weights.flat();
        let len: usize = ranges.iter().map(Range::len).sum();
        let parts = ranges.into_iter().flat_map(|range| flat.parts(range));
        if self.wire == WireFormat::Bf16 {
            let floats = message.read_rest()?;
            if floats.len() != len.div_ceil(2) {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "new weights have the wrong length"));
            }
            let mut changes = bf16::unpacked(&floats);
            for (index, part) in parts {
                let next = changes.split_off(..part.len()).expect("the length has been checked");
                flat.write(index, |weights| bf16::add_changes(&mut weights[part], next));
            }
        } else {
            for (index, part) in parts {
                flat.write(index, |weights| message.read(&mut weights[part]))?;
            }
        }
        self.count(shard, -1);
        Ok(())
    }
}

/// Returns whether the shard exists, and `ranges` are some of its segments in their order. `start` gives a parameter's
/// offset in the flat buffer.
fn are_segments(
    shards: &[Vec<Segment>],
    start: impl Fn(usize) -> usize,
    shard: usize,
    ranges: &[Range<usize>],
) -> bool {
    shards.get(shard).is_some_and(|segments| {
        let mut own = segments.iter().map(|segment| segment.in_flat(start(segment.parameter)));
        ranges.iter().all(|range| own.any(|own| own == *range))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_are_taken_only_for_the_segments_of_their_shard() {
        let segment = |parameter, in_parameter| Segment { parameter, in_parameter, in_shard: 0..0 };
        let shards = [vec![segment(0, 0..10), segment(1, 0..4)], vec![segment(1, 4..9)]];
        let accepts = |shard, ranges: &[[usize; 2]]| {
            let ranges: Vec<_> = ranges.iter().map(|&[start, end]| start..end).collect();
            are_segments(&shards, |parameter| 16 * parameter, shard, &ranges)
        };
        assert!(accepts(0, &[[0, 10], [16, 20]]) && accepts(0, &[[16, 20]]) && accepts(1, &[[20, 25]]));
        assert!(!accepts(2, &[]), "there is no such shard");
        assert!(!accepts(0, &[[20, 25]]), "it is another shard's");
        assert!(!accepts(1, &[[20, 26]]), "it is too long");
        assert!(!accepts(0, &[[0, 10], [0, 10]]), "a change would be added twice");
    }
}
