//! One worker's slice of the parameters: its optimizer state, and the sum and update in one pass.

use std::ops::Range;
use std::sync::OnceLock;

use super::tree;
use crate::cluster::catch;
use crate::device::{for_each_in_parallel, vectorised};
use crate::nn::Weights;
use crate::optim::{Optimizer, Update};
use crate::{Error, Result};

/// The floats that one thread takes at a time.
const TASK: usize = 1 << 16;
/// The floats that are summed and then updated, while the sum is still in the nearest cache.
const STRIP: usize = 1 << 11;

/// The part of one parameter that lies in a shard.
pub(super) struct Segment {
    pub(super) parameter: usize,
    pub(super) in_parameter: Range<usize>,
    in_shard: usize,
}

pub(super) fn segments(weights: &Weights, shard: usize) -> Vec<Segment> {
    let shard = weights.flat().range(shard);
    let segments = weights.parameters().iter().enumerate().filter_map(|(parameter, about)| {
        let (start, end) = (about.range.start.max(shard.start), about.range.end.min(shard.end));
        let in_parameter = (start < end).then(|| start - about.range.start..end - about.range.start)?;
        Some(Segment { parameter, in_parameter, in_shard: start - shard.start })
    });
    segments.collect()
}

/// The subtrees that have a gradient for one segment, sorted by first rank.
pub(super) type Addends<'a> = Vec<(usize, &'a [f32])>;

pub(super) struct Shard<O> {
    weights: Weights,
    index: usize,
    optimizer: O,
    pub(super) segments: Vec<Segment>,
    /// The updates that each segment has had.
    counts: Vec<u64>,
    /// For each entry of the optimizer's state, a number for each float of the shard.
    state: Vec<Vec<f32>>,
}

struct Task<'a> {
    name: &'a str,
    addends: &'a Addends<'a>,
    /// Where in the segment it starts.
    offset: usize,
    count: u64,
    weights: &'a mut [f32],
    state: Vec<&'a mut [f32]>,
}

impl<O: Optimizer> Shard<O> {
    pub(super) fn new(weights: &Weights, index: usize, optimizer: O) -> Self {
        let (segments, len) = (segments(weights, index), weights.flat().range(index).len());
        let state = optimizer.state().into_iter().map(|(_, initial)| vec![initial; len]).collect();
        Self { weights: weights.clone(), index, optimizer, counts: vec![0; segments.len()], segments, state }
    }

    /// Takes one step. A segment with no addends keeps its weights and its state.
    ///
    /// A gradient that is not finite is an error, and never reaches a weight. Other weights may
    /// have changed by then: looking first would cost a pass over the whole gradient.
    pub(super) fn update(&mut self, addends: &[Addends], learning_rate: f64) -> Result<()> {
        let failure = OnceLock::new();
        self.weights.flat().write(self.index, |mut weights| {
            let mut state: Vec<_> = self.state.iter_mut().map(Vec::as_mut_slice).collect();
            let (mut tasks, mut passed) = (Vec::new(), 0);
            for ((segment, count), addends) in self.segments.iter().zip(&mut self.counts).zip(addends) {
                if addends.is_empty() {
                    continue;
                }
                *count += 1;
                let name = &self.weights.parameters()[segment.parameter].name;
                for offset in (0..segment.in_parameter.len()).step_by(TASK) {
                    let (start, len) =
                        (segment.in_shard + offset, TASK.min(segment.in_parameter.len() - offset));
                    let state = state.iter_mut().map(|rest| carve(rest, start - passed, len)).collect();
                    let weights = carve(&mut weights, start - passed, len);
                    tasks.push(Task { name, addends, offset, count: *count, weights, state });
                    passed = start + len;
                }
            }
            for_each_in_parallel(tasks, |task| {
                if let Err(error) = catch(|| task.run(&self.optimizer, learning_rate)) {
                    let _ = failure.set(error);
                }
            });
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

/// Skips `gap` floats of `rest`, and takes the next `len` off it.
fn carve<'a>(rest: &mut &'a mut [f32], gap: usize, len: usize) -> &'a mut [f32] {
    &mut rest.split_off_mut(..gap + len).expect("segments lie in the shard")[gap..]
}

impl Task<'_> {
    fn run(mut self, optimizer: &impl Optimizer, learning_rate: f64) -> Result<()> {
        let highest = self.addends.last().map_or(0, |(rank, _)| *rank);
        let mut scratch = vec![0.0; tree::scratch_per_element(highest) * STRIP.min(self.weights.len())];
        for (weights, start) in self.weights.chunks_mut(STRIP).zip((self.offset..).step_by(STRIP)) {
            let gradient = tree::sum(self.addends, start..start + weights.len(), &mut scratch);
            if !all_finite(gradient) {
                return Err(Error::non_finite(format!("the gradient of {:?}", self.name)));
            }
            let state = self.state.iter_mut().map(|rest| carve(rest, 0, weights.len())).collect();
            optimizer.update(Update { weights, gradient, state, count: self.count, learning_rate });
        }
        Ok(())
    }
}

fn all_finite(values: &[f32]) -> bool {
    const EXPONENT: u32 = 0x7F80_0000;
    let highest = vectorised(
        #[inline(always)]
        || values.iter().fold(0, |highest, value| (value.to_bits() & EXPONENT).max(highest)),
    );
    highest != EXPONENT
}
