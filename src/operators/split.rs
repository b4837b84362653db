//! The validation split, which follows `partition`.

use super::flow::Flow;
use super::offload::offload;
use super::stream::SampleStream;
use crate::Samples;
use crate::plan::Purpose;

/// Keeps the split's rows outside training, and the others in it. It does not count as a stage.
pub(super) fn validation_split<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    fraction: f64,
) -> SampleStream<'scope> {
    let ledger = flow.ledger();
    let evaluates = !matches!(flow.spec.purpose, Purpose::Train | Purpose::Fit);
    offload(stream, "Split", "split", move |samples: Samples| {
        let keep = samples.in_split(fraction).map(|held_out| Some(held_out == evaluates));
        let (kept, dropped) = samples.split(&keep.collect())?;
        ledger.dropped(&dropped);
        Ok(Vec::from_iter(Some(kept).filter(|kept| !kept.is_empty())))
    })
}
