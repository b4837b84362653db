//! Reduce-scatter, update, all-gather.
//!
//! 1. Each worker sends every worker that worker's shard of its gradient.
//! 2. To clip or to skip, the workers then tell each other their shards' sums of squares.
//! 3. With all of that in hand, and so with every backward pass over, a worker sums and updates its
//!    shard in its process's one copy of the weights.
//! 4. It sends the shard to its counterpart in each other process, which copies it in.
//! 5. It tells the workers of its process. When all have, the step is over.
//!
//! Each embedding table has shards of its own, and of those only the rows that were looked up travel.
//!
//! Each stage counts its messages rather than wait for the frontier, which would cost a round.

mod parcel;
mod rule;
mod score;
mod shard;
mod slice;
mod squares;
mod tree;
mod update;

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{ConnectLoop, Inspect};
use timely::dataflow::{Stream, StreamVec};

use self::parcel::{FloatRun, Parcel, Parcels, collect};
pub(crate) use self::score::Scores;
use self::shard::Shard;
use self::slice::{Slice, addends, scatter};
use self::squares::Squares;
pub(crate) use self::tree::Subtrees;
pub use self::update::Step;
use self::update::Updater;
use super::offload::{Helper, offload};
use super::{Flow, Gradients, Time};
use crate::Result;
use crate::nn::{Part, Weights};
use crate::optim::Recipe;

/// The update, on the gradients from `forward_backward`.
pub trait Allreduce<'scope> {
    /// Sums the gradients and steps an optimizer or a [`Recipe`]. Every worker's stream reports every step.
    fn allreduce(self, flow: &Flow<'scope>, recipe: impl Into<Recipe>) -> StreamVec<'scope, Time, Step>;
}

impl<'scope> Allreduce<'scope> for Gradients<'scope> {
    fn allreduce(self, flow: &Flow<'scope>, recipe: impl Into<Recipe>) -> StreamVec<'scope, Time, Step> {
        let (index, peers, local) = (flow.scope.index(), flow.scope.peers(), flow.process.layout.workers);
        let recipe = recipe.into();
        let needs_norm = recipe.clip_norm.is_some() || recipe.skip_non_finite;
        let updater = Arc::new(Mutex::new(flow.or_abort(updater(flow, &self.weights, recipe))));

        let slices = scatter(self.stream, &self.weights, local);
        let complete = collect(slices, "ReduceScatter", peers, |slices| vec![(slices, None)]);
        let ready = if needs_norm { with_norm(complete, &updater, &self.compute) } else { complete };

        let (weights, own) = (self.weights.clone(), updater.clone());
        let shards = offload(ready, "Update", self.compute, move |(slices, norm)| {
            let (step, changed) = own.lock().unwrap().update(&slices, norm)?;
            let others = (index % local..peers).step_by(local).filter(|&to| to != index);
            let (tables, rows): (Vec<_>, Vec<_>) =
                changed.into_iter().map(|(table, rows)| (table, Arc::new(Part::Table(rows)))).unzip();
            let runs = || {
                let rows = rows.iter().flat_map(|rows| FloatRun::of_rows(rows, 0..rows.ids().len()));
                [FloatRun::Shard(weights.clone(), index)].into_iter().chain(rows).collect()
            };
            let copies =
                others.map(|to| Parcel { to, header: Updated::Shard(index, tables.clone()), runs: runs() });
            Ok(Parcels(copies.chain([Parcel::note(index, Updated::Own(Box::new(step)))]).collect()))
        });

        let landed = all_gather(shards, flow, self.weights.clone());
        let updated = collect(landed, "Updated", local, |notices| vec![*own_step(notices)]);
        let _ = flow.pause.optimizer_state.set(Box::new(move || updater.lock().unwrap().shard.save()));
        let (ledger, tracker) = (flow.ledger.clone(), flow.tracker.clone());
        let steps = updated.inspect(move |step| {
            tracker.add(step);
            ledger.settle(step.epoch, step.control.batch, step.skipped);
        });
        steps.clone().map(|step| step.control).connect_loop(self.updated);
        steps
    }
}

fn updater(flow: &Flow, weights: &Weights, recipe: Recipe) -> Result<Updater> {
    recipe.check()?;
    flow.agree("optimizer", || vec![("the optimizer".to_owned(), recipe.describe())]);
    let mut shard = Shard::new(weights, flow.scope.index(), &recipe)?;
    if let Some(checkpoint) = &flow.plan.resume {
        shard.restore(checkpoint)?;
    } else if let Some(carried) = &flow.plan.carried {
        shard.adopt(&carried.1.parts);
    }
    let (learning_rate, manifest) = (flow.plan.settings.lr, flow.plan.manifest.clone());
    Ok(Updater { shard, recipe, learning_rate, weights: weights.clone(), manifest })
}

/// All workers' slices for this shard, and perhaps the norm of the whole gradient.
type Gathered = (Vec<Parcel<Slice>>, Option<f64>);

fn with_norm<'scope>(
    complete: StreamVec<'scope, Time, Gathered>,
    updater: &Arc<Mutex<Updater>>,
    compute: &Helper,
) -> StreamVec<'scope, Time, Gathered> {
    // The next step's slices cannot come before this one's update.
    let waiting = Arc::new(Mutex::new(Vec::new()));
    let (peers, updater, kept) = (complete.scope().peers(), updater.clone(), waiting.clone());
    let parts = offload(complete, "Squares", compute.clone(), move |(slices, _)| {
        let shard = &updater.lock().unwrap().shard;
        let squares = shard.squares(&addends(&slices, shard));
        *kept.lock().unwrap() = slices;
        Ok(Parcels((0..peers).map(|to| Parcel::note(to, squares.clone())).collect()))
    });
    collect(parts, "Norm", peers, move |parts| {
        let mut total = Squares::default();
        parts.iter().for_each(|part| total.merge(&part.header));
        vec![(std::mem::take(&mut *waiting.lock().unwrap()), Some(total.norm()))]
    })
}

#[derive(Serialize, Deserialize)]
enum Updated {
    /// From this worker to itself.
    Own(Box<Step>),
    /// Another process's shard, which is the first run. The changed rows of these tables follow.
    Shard(usize, Vec<usize>),
    /// A sibling has written all shards that it is to write.
    Landed,
}

fn all_gather<'scope>(
    shards: Stream<'scope, Time, Parcels<Updated>>,
    flow: &Flow<'scope>,
    weights: Weights,
) -> Stream<'scope, Time, Parcels<Updated>> {
    let (index, local) = (flow.scope.index(), flow.process.layout.workers);
    collect(shards, "AllGather", flow.process.layout.processes, move |shards| {
        for parcel in &shards {
            if let Updated::Shard(shard, tables) = &parcel.header {
                land(&weights, *shard, tables, &parcel.runs);
            }
        }
        let siblings = (0..local).map(|at| index - index % local + at).filter(|&to| to != index);
        let notices = siblings.map(|to| Parcel::note(to, Updated::Landed));
        Parcels(notices.chain([Parcel::note(index, Updated::Own(own_step(shards)))]).collect())
    })
}

fn land(weights: &Weights, shard: usize, tables: &[usize], runs: &[FloatRun]) {
    weights.flat().write(shard, |floats| floats.copy_from_slice(runs[0].floats()));
    for (&table, [ids, values]) in tables.iter().zip(runs[1..].as_chunks().0) {
        let flat = weights.flat_of(table);
        flat.write(shard, |floats| {
            for (id, row) in FloatRun::rows(ids, values).iter() {
                floats[id * row.len() - flat.range(shard).start..][..row.len()].copy_from_slice(row);
            }
        });
    }
}

fn own_step(parcels: Vec<Parcel<Updated>>) -> Box<Step> {
    let own = parcels.into_iter().find_map(|parcel| match parcel.header {
        Updated::Own(step) => Some(step),
        _ => None,
    });
    own.expect("each worker sends itself the step")
}
