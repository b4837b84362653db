//! What takes the place of the update when the model is evaluated or predicts.

use timely::dataflow::StreamVec;

use super::{Gradients, Summary};
use crate::Result;
use crate::nn::{HeadLoss, Observation};
use crate::operators::{Flow, Step, Time};

/// One batch's results, in the order of its micro-batches.
pub(crate) struct Scores<'a> {
    pub(crate) heads: Vec<&'a HeadLoss>,
    /// Only on the first worker of a process, and predictions only on worker 0.
    pub(crate) observations: Vec<&'a Observation>,
}

impl<'scope> Gradients<'scope> {
    pub(crate) fn score(
        self,
        flow: &Flow<'scope>,
        mut sink: impl FnMut(Scores) -> Result<()> + 'static,
    ) -> StreamVec<'scope, Time, Step> {
        let is_first = flow.scope.index().is_multiple_of(flow.process.topology.workers);
        self.steps(flow, None, move |stepped| {
            let summaries = stepped.summaries();
            let heads = Summary::by_rank(&summaries, |summary| &summary.heads).flatten().collect();
            let observers = if is_first { &summaries[..] } else { &[] };
            let observations = Summary::by_rank(observers, |summary| &summary.observations).collect();
            sink(Scores { heads, observations })
        })
    }
}
