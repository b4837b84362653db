//! What takes the place of the update when the model is evaluated or predicts.

use timely::dataflow::StreamVec;

use super::Gradients;
use crate::Result;
use crate::nn::{HeadShare, Observation};
use crate::operators::{Flow, Step, Time};

/// One batch's results, in the order of its micro-batches.
pub(crate) struct Scores<'a> {
    pub(crate) heads: Vec<&'a HeadShare>,
    /// Only on the first worker of a process, and predictions only on worker 0.
    pub(crate) observations: Vec<&'a Observation>,
}

impl<'scope> Gradients<'scope> {
    pub(crate) fn score(
        self,
        flow: &Flow<'scope>,
        mut sink: impl FnMut(Scores) -> Result<()> + 'static,
    ) -> StreamVec<'scope, Time, Step> {
        let is_first = flow.scope.index().is_multiple_of(flow.process.layout.workers);
        self.steps(flow, None, move |stepped| {
            let heads = by_rank(stepped.summaries().flat_map(|summary| &summary.heads)).flatten().collect();
            let observations =
                stepped.summaries().flat_map(|summary| &summary.observations).filter(|_| is_first);
            sink(Scores { heads, observations: by_rank(observations).collect() })
        })
    }
}

fn by_rank<'a, T: 'a>(ranked: impl Iterator<Item = &'a (usize, T)>) -> impl Iterator<Item = &'a T> {
    let mut ranked: Vec<_> = ranked.collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, one)| one)
}
