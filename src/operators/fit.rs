//! The end of the fit pass: each worker summarises its chunks, and worker 0 merges them in their order.
//!
//! Credit follows that merge, so only a few summaries ever wait.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use timely::container::CapacityContainerBuilder;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::Operator;

use super::flow::Flow;
use super::offload::offload;
use super::stash::{Stash, earliest};
use super::stream::{SampleStream, Time};
use crate::Samples;
use crate::data::{Fit, FitSummary, SortKey};
use crate::state::Step;

/// A chunk's summary, after its sort key and its first id, which order the chunks of one timestamp.
type Keyed = ((SortKey, u64), FitSummary);

type NoSteps = CapacityContainerBuilder<Vec<Step>>;

/// The stream that this returns has no steps. Its frontier tells the audit when the pass is over.
pub(crate) fn summarise<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    fit: Arc<Fit>,
    total: Rc<RefCell<FitSummary>>,
) -> StreamVec<'scope, Time, Step> {
    let ledger = flow.ledger.clone();
    let manifest = flow.spec.plan.manifest.clone();
    let supervisor = flow.worker.supervisor.clone();
    let credit = flow.gates.upstream();
    let summaries = offload(stream, "Summarise", "fit", move |samples: Samples| {
        ledger.trained(samples.epoch(), &samples);
        let Some(&first_id) = samples.ids().first() else { return Ok(Vec::new()) };
        let summary =
            FitSummary::of(&fit, &samples).map_err(|error| manifest.locate(error).within("the fit pass"))?;
        Ok(vec![((samples.sort_key, first_id), summary)])
    });
    let merged =
        summaries.unary_frontier::<NoSteps, _, _, _>(Exchange::new(|_: &Keyed| 0), "Merge", |_, _| {
            let mut stash = Stash::<Vec<Keyed>>::new();
            move |(input, frontier), _| {
                input.for_each(|message, summaries| stash.at(&message).append(summaries));
                while let Some((_, mut summaries)) = stash.pop_before(earliest(frontier)) {
                    summaries.sort_by_key(|(key, _)| *key);
                    supervisor.or_abort(
                        summaries.into_iter().try_for_each(|(_, summary)| total.borrow_mut().merge(summary)),
                    );
                }
            }
        });
    merged.unary_frontier::<NoSteps, _, _, _>(Pipeline, "Credit", |_, _| {
        move |(_, frontier), _| credit.grant(earliest(frontier))
    })
}
