//! The end of the pass that counts a mixture's tokens. It takes the place of `pack`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use timely::container::CapacityContainerBuilder;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use super::flow::Flow;
use super::numbered::numbered;
use super::offload::offload;
use super::stash::earliest;
use super::stream::{SampleStream, Time};
use crate::data::Documents;
use crate::state::Step;

/// Adds this worker's tokens to `counts`, by block. The stream that this returns has no steps, and its frontier
/// tells the audit when the pass is over.
pub(crate) fn count_tokens<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    counts: Arc<Mutex<BTreeMap<u32, u64>>>,
) -> StreamVec<'scope, Time, Step> {
    let packing = flow.spec.plan.settings.packing.clone().expect("a mixture by tokens is packed");
    let manifest = flow.spec.plan.manifest.clone();
    let blocks = manifest.block_index();
    let ledger = flow.ledger.clone();
    let (name, work) = numbered(flow, "pack", move |samples, _| {
        let none = samples.slice(0, 0);
        let nulls = packing.rows_with_nulls(&samples)?;
        let Some(samples) = ledger.drop_rejected(samples, &nulls)?.pop() else { return Ok(none) };
        ledger.dropped(&samples);
        let measured = packing.measure(&samples, &manifest)?.samples;
        let documents = Documents::new(&measured, &packing)?;
        let mut counts = counts.lock().unwrap();
        documents.sums().for_each(|sum| *counts.entry(blocks.block_of(sum.origin)).or_default() += sum.count);
        Ok(none)
    });
    let credit = flow.gates.upstream();
    offload(stream, &name, "measure", work).unary_frontier::<CapacityContainerBuilder<_>, _, _, _>(
        Pipeline,
        "Credit",
        |_, _| {
            move |(input, frontier), _| {
                input.for_each(|_, chunks| chunks.clear());
                credit.grant(earliest(frontier));
            }
        },
    )
}
