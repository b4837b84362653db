//! What the model has reported, as a stream and as a column.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float32Array, new_null_array};
use arrow::datatypes::DataType;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::generic::operator::empty;
use timely::dataflow::operators::{Feedback, Operator};

use super::by_key::{Answered, Request, ask_owners};
use super::feedback_loop::{FeedbackLoop, ReportLog};
use super::flow::Flow;
use super::offload::offload;
use super::row_values::RowValues;
use super::stash::{Stash, earliest};
use super::stream::{SampleStream, Time};
use crate::nn::micro_batch::Reported;
use crate::{Error, Result, Samples};

impl<'scope> Flow<'scope> {
    /// Returns what the model [reports](crate::nn::MicroBatch::report) under `name`. The reports of epoch `e` come at the
    /// time `(e + 1, 0)`, in any order and on any worker. Outside training there are none.
    ///
    /// Call it on every worker where the operator is wired that takes the stream. That operator holds an epoch's rows
    /// back until the stream's frontier has passed the epoch's first time. A resume sends the reports again only if
    /// it replays that time, so keep what you take from them in a [`state`](Self::state).
    pub fn feedback(&self, name: &str) -> StreamVec<'scope, Time, Reported> {
        if self.has_model() {
            self.or_abort::<()>(Err(Error::settings("call Flow::feedback before forward_backward")));
        }
        if !self.is_training() {
            return empty(self.scope);
        }
        let earlier = self.loops.borrow().iter().filter(|known| known.log.name == name).count();
        let state = format!("reports {earlier} of {name}");
        let log = Arc::new(ReportLog::new(name, self.or_abort(self.restore(&state))));
        self.register(&state, log.clone());
        let (handle, reports) = self.scope.feedback((1, 0));
        self.loops.borrow_mut().push(FeedbackLoop { log, handle });
        reports
    }
}

/// See [`Pipeline::feedback_column`](crate::Pipeline::feedback_column).
pub(super) fn feedback_column<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    name: &str,
) -> SampleStream<'scope> {
    let column = name.to_owned();
    if !flow.is_training() {
        return offload(stream, "Feedback", "feedback", move |samples: Samples| {
            let nulls = new_null_array(&DataType::Float32, samples.len());
            Ok(vec![with_new_column(&samples, &column, nulls)?])
        });
    }
    let values = RowValues::new(flow, &format!("column of {name}"));
    let updated = values.update(flow, name, || Ok(Vec::<()>::new()));
    let asked = values.clone();
    let answered = ask_owners(
        wait_for(stream, updated),
        flow,
        "feedback",
        move |samples| Ok(samples.origins().iter().map(|&row| (asked.key_of_row(row), row)).collect()),
        |requests| {
            offload(requests, "Feedback", "feedback", move |request: Request<u64>| {
                Ok(vec![request.reply(|rows| values.of_rows(rows.into_iter().map(|(_, row)| row)))])
            })
        },
    );
    offload(answered, "Feedback", "feedback", move |answered: Answered<Vec<f32>>| {
        let (samples, values) = answered.into_rows();
        let values: Float32Array =
            values.into_iter().map(|value| (!value.is_nan()).then_some(value)).collect();
        Ok(vec![with_new_column(&samples, &column, Arc::new(values))?])
    })
}

fn with_new_column(samples: &Samples, name: &str, values: ArrayRef) -> Result<Samples> {
    if samples.records().column_by_name(name).is_some() {
        return Err(Error::settings(format!(
            "feedback_column would replace the samples' column {name:?}; report under another name"
        )));
    }
    samples.replace_records(samples.records_with(name, values)?)
}

/// Holds each epoch's chunks back until the frontier of `updated` has passed that epoch's first time.
fn wait_for<'scope>(
    stream: SampleStream<'scope>,
    updated: StreamVec<'scope, Time, ()>,
) -> SampleStream<'scope> {
    stream.binary_frontier(updated, Pipeline, Pipeline, "WaitForFeedback", |_, _| {
        let mut stash = Stash::<Vec<Samples>>::new();
        move |(chunks, _), (updates, frontier), output| {
            updates.for_each(|_, nothing| nothing.clear());
            chunks.for_each(|message, chunks| stash.at(&message).append(chunks));
            while let Some((time, mut chunks)) = stash.pop_before((earliest(frontier).0, 0)) {
                output.session(&time).give_container(&mut chunks);
            }
        }
    })
}
