//! A shard of the flat buffer on the worker that owns it: its optimizer state, and its gradients.

use bytes::Bytes;
use tch::Tensor;

use super::bf16::{self, Packed};
use super::gradient_buffer::{Metadata, Published, Segment};
use super::squares::SumOfSquares;
use super::tree::{self, Addend, TileSums};
use crate::cluster::Message;
use crate::device::Floats;
use crate::step::reduce::initial_state::InitialState;
use crate::step::reduce::reducer::{SliceState, UpdateRule};
use crate::step::reduce::stages::StageCall;
use crate::{Result, WireFormat};

pub(super) struct Shard {
    pub(super) index: usize,
    /// Whether it is one parameter that must be updated whole, rather than a shard of the flat buffer.
    pub(super) is_whole: bool,
    /// For each segment, each entry of its optimizer's state.
    state: Vec<Vec<Vec<f32>>>,
    /// The processes whose gradients for this step have yet to be taken from the inbox.
    pub(super) senders: Vec<usize>,
    pub(super) messages: Vec<(Metadata, Message)>,
    /// The gradient of a whole parameter, once stages have changed it in this step.
    pub(super) staged: Option<Floats>,
}

impl Shard {
    /// Makes the shards with these ascending indices. `segments` has those of every shard. All workers must call it.
    pub(super) fn all(
        indices: Vec<usize>,
        segments: &[Vec<Segment>],
        parameters: usize,
        first_whole: usize,
        initial: &InitialState,
    ) -> Result<Vec<Self>> {
        let mut slices = vec![Vec::new(); parameters];
        for segment in indices.iter().flat_map(|&index| &segments[index]) {
            slices[segment.parameter].push(segment.in_parameter.clone());
        }
        let states = slices
            .iter()
            .enumerate()
            .map(|(parameter, slices)| Ok(initial.states(parameter, slices)?.into_iter()));
        let mut states = states.collect::<Result<Vec<_>>>()?;
        let shard = |index: usize| {
            let state =
                segments[index].iter().filter_map(|segment| states[segment.parameter].next()).collect();
            Self {
                index,
                is_whole: index >= first_whole,
                state,
                senders: Vec::new(),
                messages: Vec::new(),
                staged: None,
            }
        };
        Ok(indices.into_iter().map(shard).collect())
    }

    /// Returns the squares of the summed gradient.
    pub(super) fn squares(&self, segments: &[Segment], published: &Published) -> SumOfSquares {
        let mut squares = SumOfSquares::default();
        if let Some(staged) = &self.staged {
            squares.add([&staged[..]]);
            return squares;
        }
        for addends in addends(&self.messages, segments, published) {
            TileSums::of(&addends).for_each(|tile| squares.add([tile]));
        }
        squares
    }

    /// Updates `weights`, which are the shard's. Returns their changes in bfloat16, if they travel so.
    pub(super) fn update(
        &mut self,
        segments: &[Segment],
        published: &Published,
        rules: &[Option<UpdateRule>],
        weights: &mut [f32],
    ) -> Result<Option<Packed>> {
        let messages = std::mem::take(&mut self.messages);
        let addends = match &self.staged {
            Some(staged) => vec![vec![(0, Addend::Exact(staged))]],
            None => addends(&messages, segments, published),
        };
        let mut changes = (published.wire == WireFormat::Bf16).then(Packed::default);
        for ((segment, state), addends) in segments.iter().zip(&mut self.state).zip(addends) {
            let Some(rule) = rules[segment.parameter] else { continue };
            let update = |weights: &mut [f32], state: &mut [Vec<f32>]| match self.is_whole {
                true => rule
                    .apply_to_parameter(&addends, weights, state)
                    .map(|after| weights.copy_from_slice(&after)),
                false => rule.apply_to_slice(&addends, weights, state),
            };
            let weights = &mut weights[segment.in_shard.clone()];
            match &mut changes {
                Some(changes) => changes.update_master_weights(weights, state, update),
                None => update(weights, state),
            }?;
        }
        Ok(changes)
    }

    /// Passes the gradient of a shard that is one whole parameter through its stages.
    pub(super) fn run_stages(
        &mut self,
        segments: &[Segment],
        published: &Published,
        call: StageCall,
    ) -> Result<()> {
        let gradient = tree::sum_whole(&addends(&self.messages, segments, published)[0]);
        self.staged = call.run(&Tensor::f_from_slice(&gradient)?, None)?.map(Floats::new).transpose()?;
        Ok(())
    }

    pub(super) fn state(&self, segments: &[Segment]) -> impl Iterator<Item = SliceState> {
        segments
            .iter()
            .zip(&self.state)
            .map(|(segment, state)| slice_state(segment.parameter, segment.in_parameter.start, state))
    }
}

pub(super) fn slice_state(parameter: usize, offset: usize, state: &[Vec<f32>]) -> SliceState {
    SliceState {
        parameter,
        offset,
        entries: state.iter().map(|values| Bytes::copy_from_slice(bytemuck::cast_slice(values))).collect(),
    }
}

/// Returns each segment's addends, sorted by first micro-batch.
fn addends<'a>(
    messages: &'a [(Metadata, Message)],
    segments: &[Segment],
    published: &'a Published,
) -> Vec<Vec<(usize, Addend<'a>)>> {
    let mut all: Vec<Vec<_>> = segments
        .iter()
        .map(|segment| segment.addends(&published.parts[segment.parameter], published.wire).collect())
        .collect();
    for (metadata, message) in messages {
        let mut start = 0;
        for &(at, first) in metadata {
            let values = start..start + segments[at].in_shard.len();
            start = values.end;
            let addend = match published.wire {
                WireFormat::F32 => Addend::Exact(&message.floats()[values]),
                WireFormat::Bf16 => Addend::Bf16(&bf16::unpacked(message.floats())[values]),
            };
            all[at].push((first, addend));
        }
    }
    all.iter_mut().for_each(|addends| addends.sort_by_key(|(first, _)| *first));
    all
}
