//! What takes the place of `allreduce` when the model is evaluated or predicts.

use timely::dataflow::StreamVec;

use super::flow::Flow;
use super::forward_backward::Gradients;
use super::stream::Time;
use crate::Result;
use crate::nn::{HeadLoss, Observation};
use crate::state::Step;
use crate::step::Summary;

/// One batch's results, in the order of its micro-batches.
pub(crate) struct Scores<'a> {
    pub(crate) heads: Vec<&'a HeadLoss>,
    /// Only the first worker of a process gets these, and only worker 0 gets the predictions in them.
    pub(crate) observations: Vec<&'a Observation>,
}

impl<'scope> Gradients<'scope> {
    pub(crate) fn score(
        self,
        flow: &Flow<'scope>,
        mut sink: impl FnMut(Scores) -> Result<()> + 'static,
    ) -> StreamVec<'scope, Time, Step> {
        let observes = flow.worker.group.local_rank() == 0;
        self.steps(
            flow,
            Box::new(move |output| {
                let summaries = output.summaries();
                let heads = Summary::in_order(&summaries, |summary| &summary.heads).flatten().collect();
                let observed = if observes { &summaries[..] } else { &[] };
                let observations = Summary::in_order(observed, |summary| &summary.observations).collect();
                sink(Scores { heads, observations })
            }),
        )
    }
}
