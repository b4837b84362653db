//! Where the workers of a process post their gradients, and from where those leave for other processes.

use std::io;
use std::ops::Range;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use super::tree::{Part, StripSums};
use crate::cluster::{Tag, Wire};
use crate::nn::Weights;

/// The part of one parameter that lies in a piece.
pub(super) struct Segment {
    pub(super) parameter: usize,
    pub(super) in_parameter: Range<usize>,
    pub(super) in_piece: Range<usize>,
}

/// A parameter's subtrees, sorted by first rank.
pub(super) type Parts = Vec<(usize, Arc<Part>)>;

/// What a letter about a piece says of each of its runs: the segment, and the subtree's first rank.
pub(super) type Note = Vec<(usize, usize)>;

pub(super) struct Board {
    /// For each piece of the flat buffer.
    pub(super) segments: Vec<Vec<Segment>>,
    /// Those that each parameter lies in. A table lies in none.
    pieces: Vec<Vec<usize>>,
    workers: usize,
    posted: RwLock<Posted>,
}

pub(super) struct Posted {
    /// For each parameter.
    pub(super) parts: Vec<Parts>,
    workers: Vec<usize>,
    /// For each piece, its parameters that all workers have posted.
    whole: Vec<usize>,
}

impl Board {
    pub(super) fn new(weights: &Weights, workers: usize) -> Self {
        let (flat, parameters) = (weights.flat(), weights.parameters());
        let (mut segments, mut pieces) = (Vec::new(), vec![Vec::new(); parameters.len()]);
        for (piece, edges) in (0..flat.pieces()).map(|piece| (piece, flat.range(piece))) {
            let dense = parameters.iter().enumerate().filter(|(_, about)| about.table.is_none());
            let within = dense.filter_map(|(parameter, about)| {
                let (start, end) = (about.range.start.max(edges.start), about.range.end.min(edges.end));
                let from = |origin: usize| start - origin..end - origin;
                (start < end).then(|| Segment {
                    parameter,
                    in_parameter: from(about.range.start),
                    in_piece: from(edges.start),
                })
            });
            segments.push(within.inspect(|segment| pieces[segment.parameter].push(piece)).collect());
        }
        let posted = Posted {
            parts: vec![Parts::new(); parameters.len()],
            workers: vec![0; parameters.len()],
            whole: vec![0; flat.pieces()],
        };
        Self { segments, pieces, workers, posted: RwLock::new(posted) }
    }

    /// Each worker posts each parameter once a step. Returns the pieces that this one completes.
    pub(super) fn post(&self, parameter: usize, own: impl Iterator<Item = (usize, Part)>) -> Vec<usize> {
        let Posted { parts, workers, whole } = &mut *self.posted.write().unwrap();
        parts[parameter].extend(own.map(|(first, part)| (first, Arc::new(part))));
        workers[parameter] += 1;
        if workers[parameter] < self.workers {
            return Vec::new();
        }
        parts[parameter].sort_by_key(|(first, _)| *first);
        self.pieces[parameter].iter().for_each(|&piece| whole[piece] += 1);
        self.pieces[parameter]
            .iter()
            .rev()
            .copied()
            .filter(|&piece| whole[piece] == self.segments[piece].len())
            .collect()
    }

    pub(super) fn posted(&self) -> RwLockReadGuard<'_, Posted> {
        self.posted.read().unwrap()
    }

    pub(super) fn clear(&self) {
        let Posted { parts, workers, whole } = &mut *self.posted.write().unwrap();
        parts.iter_mut().for_each(Vec::clear);
        workers.fill(0);
        whole.fill(0);
    }

    /// What sends a complete piece, unless no worker here has a gradient for it. Subtrees with the
    /// same entry in `roots` go as their sum, and a lone one goes without a copy.
    pub(super) fn letter(
        self: &Arc<Self>,
        piece: usize,
        tag: Tag,
        roots: Arc<[usize]>,
    ) -> Option<impl FnOnce(&mut Wire) -> io::Result<()> + use<>> {
        let (board, posted) = (self.clone(), self.posted());
        let parts: Vec<_> =
            self.segments[piece].iter().map(|segment| posted.parts[segment.parameter].clone()).collect();
        parts.iter().any(|parts| !parts.is_empty()).then_some(move |wire: &mut Wire| {
            let (mut sums, mut note, mut places) =
                (std::mem::take(&mut wire.scratch), Note::new(), Vec::new());
            sums.clear();
            for (at, (segment, parts)) in board.segments[piece].iter().zip(&parts).enumerate() {
                let (addends, len): (Vec<_>, _) = (segment.addends(parts).collect(), segment.in_piece.len());
                for addends in addends.chunk_by(|left, right| roots[left.0] == roots[right.0]) {
                    note.push((at, addends[0].0));
                    if let [(_, only)] = addends {
                        places.push(Ok(*only));
                        continue;
                    }
                    places.push(Err(sums.len()..sums.len() + len));
                    let mut strips = StripSums::of(addends);
                    while let Some(strip) = strips.next_strip() {
                        sums.extend_from_slice(strip);
                    }
                }
            }
            let runs: Vec<_> =
                places.into_iter().map(|place| place.unwrap_or_else(|summed| &sums[summed])).collect();
            let sent = wire.send(tag, &note, &runs);
            wire.scratch = sums;
            sent
        })
    }
}

impl Segment {
    pub(super) fn addends<'a>(&self, parts: &'a Parts) -> impl Iterator<Item = (usize, &'a [f32])> {
        parts.iter().map(|(first, part)| (*first, &part.floats()[self.in_parameter.clone()]))
    }
}
