//! A shard of the flat buffer on the worker that owns it: its optimizer state, and its gradients.

use bytes::Bytes;
use tch::Tensor;

use super::gradient_buffer::{Metadata, Published, Segment};
use super::squares::SumOfSquares;
use super::tree::{self, TileSums};
use crate::Result;
use crate::cluster::Message;
use crate::device::Floats;
use crate::step::reduce::initial_state::InitialState;
use crate::step::reduce::reducer::{SliceState, UpdateRule};
use crate::step::reduce::stages::StageCall;

pub(super) struct Shard {
    pub(super) index: usize,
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
            Self { index, state, senders: Vec::new(), messages: Vec::new(), staged: None }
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
            let mut sums = TileSums::of(&addends);
            while let Some(tile) = sums.next_tile() {
                squares.add([tile]);
            }
        }
        squares
    }

    pub(super) fn update(
        &mut self,
        segments: &[Segment],
        published: &Published,
        rules: &[Option<UpdateRule>],
        weights: &mut [f32],
    ) -> Result<()> {
        let messages = std::mem::take(&mut self.messages);
        for ((segment, state), addends) in
            segments.iter().zip(&mut self.state).zip(addends(&messages, segments, published))
        {
            if let Some(rule) = rules[segment.parameter] {
                rule.apply_to_slice(&addends, &mut weights[segment.in_shard.clone()], state)?;
            }
        }
        Ok(())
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

    /// Updates a shard that is one whole parameter, and returns its new weights.
    pub(super) fn update_whole(
        &mut self,
        segments: &[Segment],
        published: &Published,
        rule: UpdateRule,
        weights: &[f32],
    ) -> Result<Floats> {
        let messages = std::mem::take(&mut self.messages);
        let addends = match &self.staged {
            Some(staged) => vec![(0, &staged[..])],
            None => addends(&messages, segments, published).remove(0),
        };
        rule.apply_to_parameter(&addends, weights, &mut self.state[0])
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
) -> Vec<Vec<(usize, &'a [f32])>> {
    let mut all: Vec<Vec<_>> = segments
        .iter()
        .map(|segment| segment.addends(&published.parts[segment.parameter]).collect())
        .collect();
    for (metadata, message) in messages {
        let mut floats = message.floats();
        for &(at, first) in metadata {
            all[at].push((
                first,
                floats.split_off(..segments[at].in_shard.len()).expect("the metadata counts the floats"),
            ));
        }
    }
    all.iter_mut().for_each(|addends| addends.sort_by_key(|(first, _)| *first));
    all
}
