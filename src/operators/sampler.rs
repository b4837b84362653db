//! Finds the weights that a sampler draws by.
//!
//! All workers learn only each block's sum, which is all that an epoch's plan needs. The worker that reads a block
//! then deals its draws to its rows.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::dataflow::operators::vec::Broadcast;

use super::epoch_plans::Weighting;
use super::flow::Flow;
use super::row_values::RowValues;
use super::stash::{Stash, earliest};
use crate::data::{ClassCounts, Manifest, Reader, RejectedRows, SampleBy, Sampler, SortKey, is_held_out};
use crate::plan::Plan;
use crate::{Error, Result, Samples};

/// Gives the flow's plans their weights, now or as feedback comes. All workers must call it.
pub(super) fn weigh_blocks(flow: &Flow, sampler: &Sampler) -> Result<()> {
    let split = Split::of(&flow.spec.plan);
    let manifest = &flow.spec.plan.manifest;
    let eligible = for_all_blocks(flow, |block| Ok(split.count(manifest, block)))?;
    let rows = eligible.iter().sum();
    let draws = sampler.num_samples.unwrap_or(rows);
    flow.warn(sampler.announce(draws, rows));
    let weighting = match &sampler.by {
        SampleBy::Column(column) => by_column(flow, column.clone(), split, draws)?,
        SampleBy::Class(column) => by_class(flow, column.clone(), split, draws)?,
        SampleBy::Feedback(name) => {
            by_feedback(flow, name, split, draws, eligible);
            return Ok(());
        }
    };
    let _ = flow.plans.fixed.set(Arc::new(checked(weighting)?));
    Ok(())
}

/// Tells which source rows a validation split holds out. They get no weight, so that an epoch's size stays exact.
#[derive(Clone)]
struct Split(Option<Arc<dyn Fn(u64) -> bool + Send + Sync>>);

impl Split {
    fn of(plan: &Plan) -> Self {
        Self(plan.settings.validation_split.map(|fraction| Arc::new(is_held_out(plan.key(), fraction)) as _))
    }

    fn trains(&self, id: u64) -> bool {
        self.0.as_ref().is_none_or(|is_held_out| !is_held_out(id))
    }

    fn count(&self, manifest: &Manifest, block: u32) -> u64 {
        let ids = manifest.ids(block);
        if self.0.is_none() { ids.end - ids.start } else { ids.filter(|&id| self.trains(id)).count() as u64 }
    }

    fn mask(&self, samples: &Samples, weights: impl Iterator<Item = f64>) -> Vec<f64> {
        samples
            .ids()
            .iter()
            .zip(weights)
            .map(|(&id, weight)| if self.trains(id) { weight } else { 0.0 })
            .collect()
    }
}

/// Returns what `measure` gives for every block. Each worker measures its share.
fn for_all_blocks<T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static>(
    flow: &Flow,
    measure: impl FnMut(u32) -> Result<T>,
) -> Result<Vec<T>> {
    let own = own_blocks(flow).map(measure).collect::<Result<Vec<_>>>()?;
    Ok(flow.worker.group.all_gather(own)?.concat())
}

/// Neighbouring blocks can be decoded in one pass.
fn own_blocks(flow: &Flow) -> std::ops::Range<u32> {
    let edge =
        |rank: usize| (flow.spec.plan.manifest.block_count() as usize * rank / flow.scope.peers()) as u32;
    edge(flow.scope.index())..edge(flow.scope.index() + 1)
}

/// Returns a function that reads one column of a block, or all if another may reject rows. It refuses a bad row unless
/// those are skipped.
fn column_reader<'a>(plan: &'a Plan, column: &'a str) -> impl FnMut(u32) -> Result<(Samples, RejectedRows)> {
    let mut reader = Reader::new(plan.manifest.clone());
    move |block| {
        let rows = if plan.manifest.may_drop_rows() {
            reader.read(block)?
        } else {
            Arc::new(reader.read_column(block, column)?)
        };
        let first_id = plan.manifest.ids(block).start;
        match rows.rejected.bad.first_key_value().filter(|_| plan.manifest.source.most_bad_rows() == 0) {
            Some((&row, problem)) => Err(plan.manifest.refuse_bad_row(first_id + row as u64, problem)),
            None => Ok((
                Samples::new(rows.records.clone(), first_id, SortKey::new(0), 0, plan.key()),
                rows.rejected.clone(),
            )),
        }
    }
}

fn by_column(flow: &Flow, column: String, split: Split, draws: u64) -> Result<Weighting> {
    let name = column.clone();
    let rows = move |_, samples: &Samples, rejected: &RejectedRows| {
        Ok(split.mask(samples, samples.weights(&name, rejected)?.into_iter()))
    };
    let mut read = column_reader(&flow.spec.plan, &column);
    let blocks = for_all_blocks(flow, |block| {
        let (samples, rejected) = read(block)?;
        Ok(rows(block, &samples, &rejected)?.into_iter().sum())
    })?;
    Ok(Weighting { draws, blocks, rows: Box::new(rows), readers: None })
}

fn by_class(flow: &Flow, column: String, split: Split, draws: u64) -> Result<Weighting> {
    let mut own = Vec::new();
    let mut own_total = ClassCounts::new();
    for read in own_blocks(flow).map(column_reader(&flow.spec.plan, &column)) {
        let (samples, rejected) = read?;
        let mut counts = ClassCounts::new();
        for (row, class) in samples.class_keys(&column, &rejected)?.into_iter().enumerate() {
            if let Some(class) = class.filter(|_| split.trains(samples.ids()[row])) {
                *counts.entry(class).or_default() += 1;
                *own_total.entry(class).or_default() += 1;
            }
        }
        own.push(Vec::from_iter(counts));
    }
    let mut total = ClassCounts::new();
    for (class, count) in flow.worker.group.all_gather(own_total)?.iter().flatten() {
        *total.entry(*class).or_default() += count;
    }

    let first = own_blocks(flow).start;
    let blocks = for_all_blocks(flow, |block| {
        Ok(own[(block - first) as usize]
            .iter()
            .map(|(class, count)| *count as f64 / total[class] as f64)
            .sum())
    })?;
    let rows = move |_, samples: &Samples, rejected: &RejectedRows| {
        let weight = |class: Option<u64>| {
            class.and_then(|class| total.get(&class)).map_or(0.0, |&count| 1.0 / count as f64)
        };
        Ok(split.mask(samples, samples.class_keys(&column, rejected)?.into_iter().map(weight)))
    };
    Ok(Weighting { draws, blocks, rows: Box::new(rows), readers: None })
}

/// What has been reported for the rows of one block.
#[derive(Clone, Serialize, Deserialize)]
struct BlockSum {
    block: u32,
    rows: u64,
    sum: f64,
}

/// `eligible` has each block's rows outside the validation split.
fn by_feedback(flow: &Flow, name: &str, split: Split, draws: u64, eligible: Vec<u64>) {
    let values = RowValues::new(flow, &format!("sampler of {name}"));
    let readers: Arc<[usize]> = (0..eligible.len() as u32).map(|block| values.owner(block)).collect();
    let manifest = flow.spec.plan.manifest.clone();
    let rank = flow.scope.index();
    let own: Vec<_> = (0..eligible.len() as u32).filter(|&block| readers[block as usize] == rank).collect();
    let summed = values.clone();
    let reported = name.to_owned();
    let sums = values.update(flow, name, move || {
        own.iter().map(|&block| sum_block(&summed, block, &reported, &manifest)).collect()
    });

    let plans = flow.plans.clone();
    let supervisor = flow.worker.supervisor.clone();
    let control = flow.control.clone();
    sums.broadcast().unary_frontier::<CapacityContainerBuilder<Vec<()>>, _, _, _>(
        Pipeline,
        "Plan",
        |_, _| {
            let mut stash = Stash::<Vec<BlockSum>>::new();
            move |(input, frontier), _| {
                input.for_each(|message, sums| stash.at(&message).append(sums));
                while let Some((time, mut sums)) = stash.pop_before(earliest(frontier)) {
                    // After a stop, some workers may have sent no sums.
                    if control.is_stopped() {
                        continue;
                    }
                    sums.sort_by_key(|sum| sum.block);
                    let (blocks, mean) = with_mean_for_the_rest(&sums, &eligible);
                    let values = values.clone();
                    let split = split.clone();
                    let rows = move |block, samples: &Samples, _: &RejectedRows| {
                        let reported = values.of_block(block);
                        let weights =
                            reported.iter().map(|&value| if value.is_nan() { mean } else { value.into() });
                        Ok(split.mask(samples, weights))
                    };
                    let weighting =
                        Weighting { draws, blocks, rows: Box::new(rows), readers: Some(readers.clone()) };
                    let weighting = checked(weighting)
                        .map_err(|error| error.within(format!("the sampler, epoch {}", time.0)));
                    plans.set(time.0, supervisor.or_abort(weighting));
                }
            }
        },
    );
}

fn sum_block(values: &RowValues, block: u32, name: &str, manifest: &Manifest) -> Result<BlockSum> {
    let mut total = BlockSum { block, rows: 0, sum: 0.0 };
    for (id, &value) in
        manifest.ids(block).zip(values.of_block(block).iter()).filter(|(_, value)| !value.is_nan())
    {
        if value < 0.0 || value.is_infinite() {
            return Err(Error::user(format!(
                "the model has reported {value} as {name:?} for {}, and the sampler takes that as a weight; report finite numbers from 0 up",
                manifest.name_rows(id..id + 1)
            )));
        }
        total.rows += 1;
        total.sum += f64::from(value);
    }
    Ok(total)
}

/// Returns each block's weight, and the mean weight, which the rows with no report get.
fn with_mean_for_the_rest(sums: &[BlockSum], eligible: &[u64]) -> (Vec<f64>, f64) {
    let rows: u64 = sums.iter().map(|block| block.rows).sum();
    let sum: f64 = sums.iter().map(|block| block.sum).sum();
    let mean = if sum == 0.0 { 1.0 } else { sum / rows as f64 };
    let weight =
        |(block, eligible): (&BlockSum, &u64)| block.sum + eligible.saturating_sub(block.rows) as f64 * mean;
    (sums.iter().zip(eligible).map(weight).collect(), mean)
}

fn checked(weighting: Weighting) -> Result<Weighting> {
    match weighting.blocks.iter().sum::<f64>() {
        total if total > 0.0 && total.is_finite() => Ok(weighting),
        total => {
            Err(Error::data(format!("the weights add up to {total}; give some row a finite weight above 0")))
        }
    }
}
