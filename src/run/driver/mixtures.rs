//! Prepares the mixtures before the first step. One by tokens needs passes that count some of its blocks.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use timely::worker::Worker;

use super::plans::one_pass;
use crate::Result;
use crate::cluster::WorkerContext;
use crate::data::Fitted;
use crate::operators::{build_dataflow, count_tokens};
use crate::plan::{DataflowSpec, Plan, Purpose, Selection, TokenCounts};
use crate::run::api::Pipeline;

/// Returns warnings about the data that the epochs leave out or repeat. All workers must call it.
pub(super) fn prepare(
    worker: &mut Worker,
    pipeline: &Pipeline,
    plan: &mut Plan,
    fitted: &Arc<Fitted>,
) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    if plan.shares().is_some_and(|shares| shares.counts_tokens) && pipeline.pack_stage().is_some() {
        let mut counts = TokenCounts::new(plan);
        while let blocks @ [_, ..] = &counts.next_blocks()[..] {
            counts.counted.extend(count(worker, pipeline, plan, fitted, blocks)?);
        }
        warnings = counts.apply_to(plan);
    }
    Ok([plan.check_mixture()?, warnings].concat())
}

fn count(
    worker: &mut Worker,
    pipeline: &Pipeline,
    plan: &Plan,
    fitted: &Arc<Fitted>,
    blocks: &[u32],
) -> Result<BTreeMap<u32, u64>> {
    let context = WorkerContext::of(worker);
    let pass = Plan { selection: Selection::Only(blocks.into()), ..one_pass(plan, &Purpose::Fit) };
    let own = Arc::new(Mutex::new(BTreeMap::new()));
    let dataflow = worker.next_dataflow_index();
    worker.dataflow::<u64, _, _>(|scope| {
        let spec = DataflowSpec::new(pass, Purpose::Fit, fitted.clone());
        build_dataflow(
            scope,
            spec,
            Box::new(|flow| count_tokens(pipeline.wire(flow, pipeline.pack_stage()), flow, own.clone())),
        );
    });
    context.run_to_end(worker, dataflow)?;
    let own = std::mem::take(&mut *own.lock().unwrap());
    let mut counts: BTreeMap<_, _> = blocks.iter().map(|&block| (block, 0)).collect();
    for (block, tokens) in context.group.all_gather(own)?.iter().flatten() {
        *counts.entry(*block).or_default() += tokens;
    }
    Ok(counts)
}
