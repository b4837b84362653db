//! Where the workers of a process publish their gradients, and from where those leave for other processes.

use std::cmp::Reverse;
use std::io;
use std::ops::Range;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use super::bf16::Packed;
use super::tree::{Addend, Addends, PartialSum, TileSums};
use crate::WireFormat;
use crate::cluster::{MessageWriter, Tag, Topology};
use crate::nn::Weights;
use crate::optim::Assignment;

/// The part of one parameter that lies in a shard.
pub(super) struct Segment {
    pub(super) parameter: usize,
    pub(super) in_parameter: Range<usize>,
    pub(super) in_shard: Range<usize>,
}

impl Segment {
    /// Returns its range in the flat buffer, in which its parameter begins at `start`.
    pub(super) fn in_flat(&self, start: usize) -> Range<usize> {
        start + self.in_parameter.start..start + self.in_parameter.end
    }
}

/// A parameter's subtrees, sorted by first micro-batch.
pub(super) type PartialSums = Vec<(usize, Arc<PartialSum>)>;

/// A gradient message's metadata: the segment and the first micro-batch of each of its slices.
pub(super) type Metadata = Vec<(usize, usize)>;

pub(super) struct GradientBuffer {
    /// The segments of each shard of the flat buffer. A parameter that must be updated whole has none in those, but
    /// is the one segment of a further shard.
    pub(super) segments: Vec<Vec<Segment>>,
    /// The worker that owns each shard.
    pub(super) owners: Vec<usize>,
    /// The shards that each parameter lies in. A table lies in none.
    pub(super) shards: Vec<Vec<usize>>,
    workers: usize,
    published: RwLock<Published>,
}

pub(super) struct Published {
    /// Each parameter's gradients.
    pub(super) parts: Vec<PartialSums>,
    /// The format to which they are rounded as they are summed.
    pub(super) wire: WireFormat,
    /// For each parameter, how many workers have published it.
    workers: Vec<usize>,
    /// For each shard, how many of its parameters all workers have published.
    complete: Vec<usize>,
}

impl GradientBuffer {
    /// Only the first `dense` parameters lie in shards.
    pub(super) fn new(
        weights: &Weights,
        dense: usize,
        assignment: &Assignment,
        topology: Topology,
        wire: WireFormat,
    ) -> Self {
        let workers = topology.workers;
        let world_size = workers * topology.processes;
        let flat = weights.flat();
        let parameters = weights.parameters();
        let is_whole = |at: usize| at < dense && assignment.is_whole(at);
        let mut segments = Vec::new();
        let mut shards = vec![Vec::new(); parameters.len()];
        for (shard, edges) in (0..flat.shards()).map(|shard| (shard, flat.range(shard))) {
            let sliced = parameters[..dense].iter().enumerate().filter(|(at, _)| !is_whole(*at));
            let within = sliced.filter_map(|(parameter, about)| {
                let start = about.range.start.max(edges.start);
                let end = about.range.end.min(edges.end);
                let from = |origin: usize| start - origin..end - origin;
                (start < end).then(|| Segment {
                    parameter,
                    in_parameter: from(about.range.start),
                    in_shard: from(edges.start),
                })
            });
            segments.push(within.inspect(|segment| shards[segment.parameter].push(shard)).collect());
        }
        let mut owners: Vec<_> = (0..flat.shards()).map(|shard| shard % world_size).collect();
        let mut whole: Vec<_> =
            (0..parameters.len()).filter(|&at| is_whole(at) && !parameters[at].range.is_empty()).collect();
        whole.sort_by_key(|&at| Reverse(parameters[at].range.len()));
        let mut loads = vec![0; world_size];
        for parameter in whole {
            let len = parameters[parameter].range.len();
            let owner = (0..world_size).min_by_key(|&worker| loads[worker]).expect("there is a worker");
            loads[owner] += len;
            owners.push(owner);
            shards[parameter].push(segments.len());
            segments.push(vec![Segment { parameter, in_parameter: 0..len, in_shard: 0..len }]);
        }
        let published = Published {
            parts: vec![PartialSums::new(); parameters.len()],
            wire,
            workers: vec![0; parameters.len()],
            complete: vec![0; segments.len()],
        };
        Self { segments, owners, shards, workers, published: RwLock::new(published) }
    }

    /// Each worker publishes each parameter once a step. Returns the shards that this one completes.
    pub(super) fn publish(
        &self,
        parameter: usize,
        own: impl Iterator<Item = (usize, PartialSum)>,
    ) -> Vec<usize> {
        let Published { parts, workers, complete, .. } = &mut *self.published.write().unwrap();
        parts[parameter].extend(own.map(|(first, part)| (first, Arc::new(part))));
        workers[parameter] += 1;
        if workers[parameter] < self.workers {
            return Vec::new();
        }
        parts[parameter].sort_by_key(|(first, _)| *first);
        self.shards[parameter].iter().for_each(|&shard| complete[shard] += 1);
        self.shards[parameter]
            .iter()
            .copied()
            .filter(|&shard| complete[shard] == self.segments[shard].len())
            .collect()
    }

    pub(super) fn published(&self) -> RwLockReadGuard<'_, Published> {
        self.published.read().unwrap()
    }

    pub(super) fn clear(&self) {
        let Published { parts, workers, complete, .. } = &mut *self.published.write().unwrap();
        parts.iter_mut().for_each(Vec::clear);
        workers.fill(0);
        complete.fill(0);
    }

    /// Returns the job that sends a complete shard, unless no worker here has a gradient for it. Subtrees with the
    /// same entry in `roots` go as their sum, and a lone one goes without a copy.
    pub(super) fn send_job(
        self: &Arc<Self>,
        shard: usize,
        tag: Tag,
        roots: Arc<[usize]>,
    ) -> Option<impl FnOnce(&mut MessageWriter) -> io::Result<()> + use<>> {
        let buffer = self.clone();
        let published = self.published();
        let parts: Vec<_> =
            self.segments[shard].iter().map(|segment| published.parts[segment.parameter].clone()).collect();
        let wire = published.wire;
        parts.iter().any(|parts| !parts.is_empty()).then_some(move |writer: &mut MessageWriter| {
            let segments = buffer.segments[shard].iter().zip(&parts);
            let addends: Vec<Vec<_>> =
                segments.map(|(segment, parts)| segment.addends(parts, wire).collect()).collect();
            let mut metadata = Metadata::new();
            let mut subtrees = Vec::new();
            for (at, addends) in addends.iter().enumerate() {
                for addends in addends.chunk_by(|left, right| roots[left.0] == roots[right.0]) {
                    metadata.push((at, addends[0].0));
                    subtrees.push(addends);
                }
            }
            match wire {
                WireFormat::F32 => send_exact(writer, tag, &metadata, &subtrees),
                WireFormat::Bf16 => send_rounded(writer, tag, &metadata, &subtrees),
            }
        })
    }
}

fn send_exact(
    writer: &mut MessageWriter,
    tag: Tag,
    metadata: &Metadata,
    subtrees: &[&Addends],
) -> io::Result<()> {
    let mut sums = std::mem::take(&mut writer.scratch);
    // A slice is either a tensor's own memory, or a range of the sums.
    let mut sources = Vec::new();
    sums.clear();
    for addends in subtrees {
        if let [(_, Addend::Exact(only))] = addends {
            sources.push(Ok(*only));
            continue;
        }
        let start = sums.len();
        TileSums::of(addends).for_each(|tile| sums.extend_from_slice(tile));
        sources.push(Err(start..sums.len()));
    }
    let slices: Vec<_> =
        sources.into_iter().map(|source| source.unwrap_or_else(|summed| &sums[summed])).collect();
    let sent = writer.send(tag, metadata, &slices);
    writer.scratch = sums;
    sent
}

fn send_rounded(
    writer: &mut MessageWriter,
    tag: Tag,
    metadata: &Metadata,
    subtrees: &[&Addends],
) -> io::Result<()> {
    let mut sums = Packed::reusing(std::mem::take(&mut writer.scratch));
    for addends in subtrees {
        match addends {
            [(_, Addend::ToRound(only))] => sums.extend(only),
            _ => TileSums::of(addends).for_each(|tile| sums.extend(tile)),
        }
    }
    let floats = sums.into_floats();
    let sent = writer.send(tag, metadata, &[&floats]);
    writer.scratch = floats;
    sent
}

impl Segment {
    pub(super) fn addends<'a>(
        &self,
        parts: &'a PartialSums,
        wire: WireFormat,
    ) -> impl Iterator<Item = (usize, Addend<'a>)> {
        parts
            .iter()
            .map(move |(first, part)| (*first, Addend::own(&part.floats()[self.in_parameter.clone()], wire)))
    }
}
