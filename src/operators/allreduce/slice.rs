//! A worker's gradient, cut into a slice for each shard.

use serde::{Deserialize, Serialize};
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::dataflow::{Stream, StreamVec};

use super::parcel::{FloatRun, Parcel, Parcels};
use super::shard::{Addends, Segment, Shard, segments};
use crate::nn::{Part, Weights};
use crate::operators::Time;
use crate::operators::forward_backward::{Gradient, Summary};

/// Comes with a run for each subtree, and within that for each segment that the subtree used.
/// A table has two.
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
        for (segment, part) in
            shard.iter().filter_map(|segment| Some((segment, sums[segment.parameter].as_ref()?)))
        {
            match (&**part, segment.rows()) {
                (Part::Table(rows), Some(ids)) => runs.extend(FloatRun::of_rows(part, rows.places(ids))),
                _ => runs.push(FloatRun::Values(part.clone(), segment.in_parameter.clone())),
            }
        }
    }
    let summary = gradient.summary.for_worker(to, local);
    Parcel { to, header: Slice { summary, subtrees }, runs }
}

/// Sorts all workers' slices for one shard by its segments.
pub(super) fn addends<'a>(slices: &'a [Parcel<Slice>], shard: &Shard) -> Vec<Addends<'a>> {
    let mut addends: Vec<_> = shard.segments().map(|_| Addends::default()).collect();
    for slice in slices {
        let mut runs = slice.runs.iter();
        let mut next = || runs.next().expect("the header counts the runs");
        for (first, used) in &slice.header.subtrees {
            for ((addends, segment), _) in
                addends.iter_mut().zip(shard.segments()).zip(used).filter(|(_, used)| **used)
            {
                match segment.rows() {
                    Some(_) => addends.rows.push((*first, FloatRun::rows(next(), next()))),
                    None => addends.dense.push((*first, next().floats())),
                }
            }
        }
    }
    for Addends { dense, rows } in &mut addends {
        dense.sort_by_key(|(first, _)| *first);
        rows.sort_by_key(|(first, _)| *first);
    }
    addends
}
