//! A piece of the flat buffer on the worker that owns it: its optimizer state, and its gradients.

use bytes::Bytes;

use super::board::{Note, Posted, Segment};
use super::squares::Squares;
use super::tree::StripSums;
use crate::Result;
use crate::cluster::Letter;
use crate::operators::allreduce::Rule;
use crate::operators::allreduce::state::{Held, Initial};

pub(super) struct Piece {
    pub(super) index: usize,
    /// For each segment, each entry of its optimizer's state.
    state: Vec<Vec<Vec<f32>>>,
    /// The processes whose gradients for this step have yet to be taken from the inbox.
    pub(super) senders: Vec<usize>,
    pub(super) letters: Vec<(Note, Letter)>,
}

impl Piece {
    pub(super) fn new(index: usize, segments: &[Segment], initial: &Initial) -> Result<Self> {
        let state =
            segments.iter().map(|segment| initial.state(segment.parameter, segment.in_parameter.clone()));
        Ok(Self { index, state: state.collect::<Result<_>>()?, senders: Vec::new(), letters: Vec::new() })
    }

    /// Of the summed gradient.
    pub(super) fn squares(&self, segments: &[Segment], posted: &Posted) -> Squares {
        let mut squares = Squares::default();
        for addends in addends(&self.letters, segments, posted) {
            let mut sums = StripSums::of(&addends);
            while let Some(strip) = sums.next_strip() {
                squares.add([strip]);
            }
        }
        squares
    }

    pub(super) fn update(
        &mut self,
        segments: &[Segment],
        posted: &Posted,
        rules: &[Option<Rule>],
        weights: &mut [f32],
    ) -> Result<()> {
        let letters = std::mem::take(&mut self.letters);
        for ((segment, state), addends) in
            segments.iter().zip(&mut self.state).zip(addends(&letters, segments, posted))
        {
            if let Some(rule) = rules[segment.parameter] {
                rule.apply_to_run(&addends, &mut weights[segment.in_piece.clone()], state)?;
            }
        }
        Ok(())
    }

    pub(super) fn state(&self, segments: &[Segment]) -> impl Iterator<Item = Held> {
        segments
            .iter()
            .zip(&self.state)
            .map(|(segment, state)| held(segment.parameter, segment.in_parameter.start, state))
    }
}

pub(super) fn held(parameter: usize, offset: usize, state: &[Vec<f32>]) -> Held {
    Held {
        parameter,
        offset,
        entries: state.iter().map(|values| Bytes::copy_from_slice(bytemuck::cast_slice(values))).collect(),
    }
}

/// For each segment, sorted by first rank.
fn addends<'a>(
    letters: &'a [(Note, Letter)],
    segments: &[Segment],
    posted: &'a Posted,
) -> Vec<Vec<(usize, &'a [f32])>> {
    let mut all: Vec<Vec<_>> =
        segments.iter().map(|segment| segment.addends(&posted.parts[segment.parameter]).collect()).collect();
    for (note, letter) in letters {
        let mut floats = letter.floats();
        for &(at, first) in note {
            all[at].push((
                first,
                floats.split_off(..segments[at].in_piece.len()).expect("the note counts the floats"),
            ));
        }
    }
    all.iter_mut().for_each(|addends| addends.sort_by_key(|(first, _)| *first));
    all
}
