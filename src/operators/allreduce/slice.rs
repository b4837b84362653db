//! A worker's gradient, cut into a slice for each shard.

use serde::{Deserialize, Serialize};
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::dataflow::{Stream, StreamVec};

use super::parcel::{FloatRun, Parcel, Parcels};
use super::shard::{Addends, Segment, segments};
use crate::nn::Weights;
use crate::operators::Time;
use crate::operators::forward_backward::{Gradient, Summary};

/// Comes with a run for each subtree, and within that for each segment that the subtree used.
#[derive(Serialize, Deserialize)]
pub(super) struct Slice {
    pub(super) summary: Summary,
    /// Each subtree's first rank, and whether it used each segment of the receiver's shard.
    subtrees: Vec<(usize, Vec<bool>)>,
}

pub(super) fn scatter<'scope>(
    gradients: StreamVec<'scope, Time, Gradient>,
    weights: &Weights,
    local: usize,
) -> Stream<'scope, Time, Parcels<Slice>> {
    let shards: Vec<_> = (0..weights.flat().shards()).map(|shard| segments(weights, shard)).collect();
    gradients.unary(Pipeline, "Slice", |_, _| {
        move |input, output| {
            input.for_each(|message, gradients| {
                for gradient in gradients.drain(..) {
                    let slices =
                        shards.iter().enumerate().map(|(to, shard)| slice(&gradient, to, shard, local));
                    output.session(&message).give_container(&mut Parcels(slices.collect()));
                }
            });
        }
    })
}

fn slice(gradient: &Gradient, to: usize, shard: &[Segment], local: usize) -> Parcel<Slice> {
    let (mut subtrees, mut runs) = (Vec::new(), Vec::new());
    for (&first, (_, sums)) in &gradient.subtrees.0 {
        subtrees.push((first, shard.iter().map(|segment| sums[segment.parameter].is_some()).collect()));
        let run = |segment: &Segment| {
            Some(FloatRun::Gradient(sums[segment.parameter].clone()?, segment.in_parameter.clone()))
        };
        runs.extend(shard.iter().filter_map(run));
    }
    let summary = gradient.summary.for_worker(to, local);
    Parcel { to, header: Slice { summary, subtrees }, runs }
}

/// Sorts all workers' slices for one shard by its segments.
pub(super) fn addends(slices: &[Parcel<Slice>], segments: usize) -> Vec<Addends<'_>> {
    let mut addends = vec![Addends::new(); segments];
    for slice in slices {
        let mut runs = slice.runs.iter();
        for (first, used) in &slice.header.subtrees {
            let segments = addends.iter_mut().zip(used).filter(|(_, used)| **used);
            segments.zip(&mut runs).for_each(|((addends, _), run)| addends.push((*first, run.floats())));
        }
    }
    addends.iter_mut().for_each(|addends| addends.sort_by_key(|(first, _)| *first));
    addends
}
