//! Reduce-scatter, update, all-gather.
//!
//! 1. Each worker sends every worker that worker's shard of its gradient.
//! 2. With all of them in hand, and so with every backward pass over, it sums and updates its shard
//!    in its process's one copy of the weights.
//! 3. It sends the shard to its counterpart in each other process, which copies it in.
//! 4. It tells the workers of its process. When all have, the step is over.
//!
//! Each stage counts its messages rather than wait for the frontier, which would cost a round.

mod parcel;
mod shard;
mod tree;

use serde::{Deserialize, Serialize};
use timely::Container;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{ConnectLoop, Operator};
use timely::dataflow::{Stream, StreamVec};

use self::parcel::{FloatRun, Parcel, Parcels, Post};
use self::shard::{Addends, Segment, Shard, segments};
pub(crate) use self::tree::Subtrees;
use super::forward_backward::{Gradient, Summary};
use super::offload::offload;
use super::plan::check_learning_rate;
use super::stash::Stash;
use super::{Flow, Gradients, Time};
use crate::Result;
use crate::nn::Weights;
use crate::optim::Optimizer;

/// One update of the model. It is the same on every worker, but for `sample_ids`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// Counted from 0 over the whole run.
    pub step: u64,
    /// Counted from 0.
    pub epoch: u64,
    /// The rows of this epoch's earlier steps.
    pub position: u64,
    /// The rows of the batch, over all workers.
    pub rows: u64,
    /// The weighted sum of the heads, before the update.
    pub loss: f64,
    /// Each head that had any terms, with its value before weighting.
    pub heads: Vec<(String, f64)>,
    /// The rate of this update.
    pub learning_rate: f64,
    /// The batch in order, on worker 0 of a plan that [logs samples](super::Plan::log_samples).
    pub sample_ids: Vec<u64>,
}

/// The update, on the gradients from `forward_backward`.
pub trait Allreduce<'scope> {
    /// Sums the gradients and steps `optimizer`. Every worker's stream reports every step.
    fn allreduce(self, flow: &Flow<'scope>, optimizer: impl Optimizer) -> StreamVec<'scope, Time, Step>;
}

impl<'scope> Allreduce<'scope> for Gradients<'scope> {
    fn allreduce(self, flow: &Flow<'scope>, optimizer: impl Optimizer) -> StreamVec<'scope, Time, Step> {
        let learning_rate = flow.plan.settings.lr.unwrap_or(optimizer.learning_rate());
        flow.or_abort(optimizer.check().and(check_learning_rate(learning_rate)));
        flow.agree("optimizer", || vec![("the optimizer".to_owned(), format!("{optimizer:?}"))]);
        let (index, peers, local) = (flow.scope.index(), flow.scope.peers(), flow.process.layout.workers);

        let slices = scatter(self.stream, &self.weights, local);
        let complete = collect(slices, "ReduceScatter", peers, |slices| vec![slices]);

        let (weights, mut shard) = (self.weights.clone(), Shard::new(&self.weights, index, optimizer));
        let shards = offload(complete, "Update", self.compute, move |slices| {
            let number = slices[0].header.summary.step;
            let step = update(&weights, &mut shard, slices, learning_rate)
                .map_err(|error| error.within(format!("the optimizer, step {number}, worker {index}")))?;
            let others = (index % local..peers).step_by(local).filter(|&to| to != index);
            let run = || vec![FloatRun::Shard(weights.clone(), index)];
            let copies = others.map(|to| Parcel { to, header: Updated::Shard(index), runs: run() });
            Ok(Parcels(copies.chain([Updated::Own(step).to(index)]).collect()))
        });

        let weights = self.weights;
        let landed = collect(shards, "AllGather", flow.process.layout.processes, move |shards| {
            for parcel in &shards {
                if let Updated::Shard(shard) = parcel.header {
                    weights.flat().write(shard, |floats| floats.copy_from_slice(parcel.runs[0].floats()));
                }
            }
            let siblings = (0..local).map(|at| index - index % local + at).filter(|&to| to != index);
            let notices = siblings.map(|to| Updated::Landed.to(to));
            Parcels(notices.chain([Updated::Own(own_step(shards)).to(index)]).collect())
        });

        let steps = collect(landed, "Updated", local, |notices| vec![own_step(notices)]);
        steps.clone().map(drop).connect_loop(self.updated);
        steps
    }
}

/// Comes with a run for each subtree, and within that for each segment that the subtree used.
#[derive(Serialize, Deserialize)]
struct Slice {
    summary: Summary,
    /// Each subtree's first rank, and whether it used each segment of the receiver's shard.
    subtrees: Vec<(usize, Vec<bool>)>,
}

#[derive(Serialize, Deserialize)]
enum Updated {
    /// From this worker to itself.
    Own(Step),
    /// Another process's shard, which comes as the one run.
    Shard(usize),
    /// A sibling has written all shards that it is to write.
    Landed,
}

impl Updated {
    fn to(self, to: usize) -> Parcel<Self> {
        Parcel { to, header: self, runs: Vec::new() }
    }
}

fn own_step(parcels: Vec<Parcel<Updated>>) -> Step {
    let own = parcels.into_iter().find_map(|parcel| match parcel.header {
        Updated::Own(step) => Some(step),
        _ => None,
    });
    own.expect("each worker sends itself the step")
}

fn scatter<'scope>(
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
    let whole = &gradient.summary;
    let summary = Summary {
        heads: whole.heads.clone(),
        sample_ids: if to == 0 { whole.sample_ids.clone() } else { Vec::new() },
        // Each process has one copy of the buffers.
        buffers: if to.is_multiple_of(local) { whole.buffers.clone() } else { Vec::new() },
        ..*whole
    };
    Parcel { to, header: Slice { summary, subtrees }, runs }
}

/// Exchanges parcels, and hands each timestamp's to `logic` once there are `expected` of them.
fn collect<'scope, H, C: Container>(
    parcels: Stream<'scope, Time, Parcels<H>>,
    name: &str,
    expected: usize,
    mut logic: impl FnMut(Vec<Parcel<H>>) -> C + 'static,
) -> Stream<'scope, Time, C>
where
    H: Serialize + serde::de::DeserializeOwned + Send + 'static,
{
    parcels.unary::<CapacityContainerBuilder<C>, _, _, _>(Post::pact(), name, |_, _| {
        let mut stash = Stash::<Vec<Parcel<H>>>::new();
        move |input, output| {
            input.for_each(|message, parcels| stash.at(&message).append(&mut parcels.0));
            while let Some((time, parcels)) = stash.pop_if(|_, parcels| parcels.len() == expected) {
                output.session(&time).give_container(&mut logic(parcels));
            }
        }
    })
}

fn update(
    weights: &Weights,
    shard: &mut Shard<impl Optimizer>,
    slices: Vec<Parcel<Slice>>,
    learning_rate: f64,
) -> Result<Step> {
    let mut addends = vec![Addends::new(); shard.segments.len()];
    for slice in &slices {
        let mut runs = slice.runs.iter();
        for (first, used) in &slice.header.subtrees {
            let segments = addends.iter_mut().zip(used).filter(|(_, used)| **used);
            segments.zip(&mut runs).for_each(|((addends, _), run)| addends.push((*first, run.floats())));
        }
    }
    addends.iter_mut().for_each(|addends| addends.sort_by_key(|(first, _)| *first));
    shard.update(&addends, learning_rate)?;

    let Summary { step, epoch, position, rows, .. } = slices[0].header.summary;
    let (mut shares, mut ids) = (Vec::new(), Vec::new());
    for Summary { heads, sample_ids, buffers, .. } in slices.into_iter().map(|slice| slice.header.summary) {
        shares.extend(heads);
        ids.extend(sample_ids);
        buffers.into_iter().for_each(|(index, value)| weights.set_buffer(index, value));
    }
    shares.sort_by_key(|(rank, _)| *rank);
    ids.sort_by_key(|(rank, _)| *rank);
    let (mut loss, mut heads) = (0.0, Vec::<(String, f64)>::new());
    for share in shares.into_iter().flat_map(|(_, shares)| shares) {
        loss += share.weight * share.value;
        match heads.iter_mut().find(|(name, _)| *name == share.name) {
            Some((_, value)) => *value += share.value,
            None => heads.push((share.name, share.value)),
        }
    }
    let sample_ids = ids.into_iter().flat_map(|(_, ids)| ids).collect();
    Ok(Step { step, epoch, position, rows, loss, heads, learning_rate, sample_ids })
}
