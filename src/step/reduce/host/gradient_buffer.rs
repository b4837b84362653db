//! Where the workers of a process publish their gradients, and from where those leave for other processes.

use std::cmp::Reverse;
use std::io;
use std::ops::Range;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use super::tree::{PartialSum, TileSums};
use crate::cluster::{MessageWriter, Tag, Topology};
use crate::nn::Weights;
use crate::optim::Assignment;

/// The part of one parameter that lies in a shard.
pub(super) struct Segment {
    pub(super) parameter: usize,
    pub(super) in_parameter: Range<usize>,
    pub(super) in_shard: Range<usize>,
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
    shards: Vec<Vec<usize>>,
    workers: usize,
    published: RwLock<Published>,
}

pub(super) struct Published {
    /// Each parameter's gradients.
    pub(super) parts: Vec<PartialSums>,
    /// For each parameter, how many workers have published it.
    workers: Vec<usize>,
    /// For each shard, how many of its parameters all workers have published.
    complete: Vec<usize>,
}

impl GradientBuffer {
    pub(super) fn new(weights: &Weights, assignment: &Assignment, topology: Topology) -> Self {
        let workers = topology.workers;
        let world_size = workers * topology.processes;
        let flat = weights.flat();
        let parameters = weights.parameters();
        let is_whole = |at: usize| parameters[at].table.is_none() && assignment.is_whole(at);
        let mut segments = Vec::new();
        let mut shards = vec![Vec::new(); parameters.len()];
        for (shard, edges) in (0..flat.shards()).map(|shard| (shard, flat.range(shard))) {
            let dense =
                parameters.iter().enumerate().filter(|(at, about)| about.table.is_none() && !is_whole(*at));
            let within = dense.filter_map(|(parameter, about)| {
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
        let Published { parts, workers, complete } = &mut *self.published.write().unwrap();
        parts[parameter].extend(own.map(|(first, part)| (first, Arc::new(part))));
        workers[parameter] += 1;
        if workers[parameter] < self.workers {
            return Vec::new();
        }
        parts[parameter].sort_by_key(|(first, _)| *first);
        self.shards[parameter].iter().for_each(|&shard| complete[shard] += 1);
        self.shards[parameter]
            .iter()
            .rev()
            .copied()
            .filter(|&shard| complete[shard] == self.segments[shard].len())
            .collect()
    }

    pub(super) fn published(&self) -> RwLockReadGuard<'_, Published> {
        self.published.read().unwrap()
    }

    pub(super) fn clear(&self) {
        let Published { parts, workers, complete } = &mut *self.published.write().unwrap();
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
        parts.iter().any(|parts| !parts.is_empty()).then_some(move |writer: &mut MessageWriter| {
            let mut sums = std::mem::take(&mut writer.scratch);
            let mut metadata = Metadata::new();
            // A slice is either a tensor's own memory, or a range of the sums.
            let mut sources = Vec::new();
            sums.clear();
            for (at, (segment, parts)) in buffer.segments[shard].iter().zip(&parts).enumerate() {
                let addends: Vec<_> = segment.addends(parts).collect();
                let len = segment.in_shard.len();
                for addends in addends.chunk_by(|left, right| roots[left.0] == roots[right.0]) {
                    metadata.push((at, addends[0].0));
                    if let [(_, only)] = addends {
                        sources.push(Ok(*only));
                        continue;
                    }
                    sources.push(Err(sums.len()..sums.len() + len));
                    let mut tiles = TileSums::of(addends);
                    while let Some(tile) = tiles.next_tile() {
                        sums.extend_from_slice(tile);
                    }
                }
            }
            let slices: Vec<_> =
                sources.into_iter().map(|source| source.unwrap_or_else(|summed| &sums[summed])).collect();
            let sent = writer.send(tag, &metadata, &slices);
            writer.scratch = sums;
            sent
        })
    }
}

impl Segment {
    pub(super) fn addends<'a>(&self, parts: &'a PartialSums) -> impl Iterator<Item = (usize, &'a [f32])> {
        parts.iter().map(|(first, part)| (*first, &part.floats()[self.in_parameter.clone()]))
    }
}
