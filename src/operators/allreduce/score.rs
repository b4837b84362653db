//! What takes the place of the update when the model is evaluated or predicts.

use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{ConnectLoop, Operator};

use super::parcel::{Parcel, Parcels, collect};
use super::update::{Step, check_widths, report};
use crate::Result;
use crate::nn::{HeadShare, Observation};
use crate::operators::forward_backward::{Gradient, Summary};
use crate::operators::{Flow, Gradients, Time};

/// One batch's results, in the order of its micro-batches.
pub(crate) struct Scores {
    pub(crate) heads: Vec<HeadShare>,
    /// Only on the first worker of a process, and predictions only on worker 0.
    pub(crate) observations: Vec<Observation>,
}

impl<'scope> Gradients<'scope> {
    pub(crate) fn score(
        self,
        flow: &Flow<'scope>,
        mut sink: impl FnMut(Scores) -> Result<()> + 'static,
    ) -> StreamVec<'scope, Time, Step> {
        let (peers, local) = (flow.scope.peers(), flow.process.layout.workers);
        let told = self.stream.unary(Pipeline, "Tell", |_, _| {
            move |input, output| {
                input.for_each(|message, gradients| {
                    for Gradient { summary, .. } in gradients.drain(..) {
                        let parcels = (0..peers).map(|to| Parcel::note(to, summary.for_worker(to, local)));
                        output.session(&message).give_container(&mut Parcels(parcels.collect()));
                    }
                });
            }
        });

        let (process, ledger, tracker) = (flow.process.clone(), flow.ledger.clone(), flow.tracker.clone());
        let steps = collect(told, "Score", peers, move |parcels: Vec<Parcel<Summary>>| {
            let summaries: Vec<_> = parcels.iter().map(|parcel| &parcel.header).collect();
            let step = process.or_abort(check_widths(&summaries).map(|()| report(&summaries, None)));
            ledger.settle(step.epoch, step.control.batch, false);
            tracker.add(&step);

            let (mut heads, mut observations) = (Vec::new(), Vec::new());
            for Parcel { header, .. } in parcels {
                heads.extend(header.heads);
                observations.extend(header.observations);
            }
            let heads = by_rank(heads).into_iter().flatten().collect();
            process.or_abort(sink(Scores { heads, observations: by_rank(observations) }));
            vec![step]
        });
        steps.clone().map(|step| step.control).connect_loop(self.updated);
        steps
    }
}

fn by_rank<T>(mut ranked: Vec<(usize, T)>) -> Vec<T> {
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, one)| one).collect()
}
