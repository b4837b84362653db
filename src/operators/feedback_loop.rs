//! The feedback edge: what the model reports in one epoch is a stream at the start of the next.
//!
//! A report stays on the worker that trained its sample. Checkpoints hold the reports of the epoch in progress, and
//! those of the epoch before until a resume would no longer replay their time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::ConnectLoop;
use timely::dataflow::operators::core::feedback::Handle;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;

use super::control::Control;
use super::stash::earliest;
use super::stream::Time;
use crate::cluster::WorkerContext;
use crate::nn::micro_batch::Reported;
use crate::order::Key;
use crate::state::{Checkpointed, SavedValues, Step};

/// The reports of one name, for one operator that takes them.
pub(super) struct ReportLog {
    pub(super) name: String,
    epochs: Mutex<BTreeMap<u64, Reports>>,
}

#[derive(Default)]
struct Reports {
    all: Vec<Reported>,
    is_sent: bool,
    /// A resume would not replay the time at which they arrive.
    is_settled: bool,
}

/// A report in a checkpoint.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedReport(u64, Reported);

impl ReportLog {
    pub(super) fn new(name: &str, saved: Vec<(u64, SavedReport)>) -> Self {
        let mut epochs = BTreeMap::<_, Reports>::new();
        saved
            .into_iter()
            .for_each(|(_, SavedReport(epoch, report))| epochs.entry(epoch).or_default().all.push(report));
        Self { name: name.to_owned(), epochs: Mutex::new(epochs) }
    }

    pub(super) fn add(&self, epoch: u64, reports: &[Reported]) {
        self.epochs.lock().unwrap().entry(epoch).or_default().all.extend_from_slice(reports);
    }

    /// Returns `None` if this worker has had no rows in the epoch.
    fn send(&self, epoch: u64) -> Option<Vec<Reported>> {
        let mut epochs = self.epochs.lock().unwrap();
        let reports = epochs.get_mut(&epoch)?;
        reports.is_sent = true;
        Some(reports.all.clone())
    }
}

impl Checkpointed for ReportLog {
    fn settle(&self, replayed: Time) {
        self.epochs.lock().unwrap().retain(|epoch, reports| {
            reports.is_settled = (epoch + 1, 0) < replayed;
            !(reports.is_settled && reports.is_sent)
        });
    }

    fn save(&self) -> bincode::Result<SavedValues> {
        let epochs = self.epochs.lock().unwrap();
        let mut keyed = Vec::new();
        for (&epoch, reports) in epochs.iter().filter(|(_, reports)| !reports.is_settled) {
            let key = Key::new(epoch);
            keyed.extend(
                reports.all.iter().map(|&report| (key.with(report.id).bits(), SavedReport(epoch, report))),
            );
        }
        keyed.sort_unstable_by_key(|(key, _)| *key);
        SavedValues::encode(keyed.into_iter())
    }
}

/// A feedback edge whose start is still open.
pub(super) struct FeedbackLoop<'scope> {
    pub(super) log: Arc<ReportLog>,
    pub(super) handle: Handle<'scope, Time, Vec<Reported>>,
}

impl<'scope> FeedbackLoop<'scope> {
    /// Sends each of `epochs`' reports around the loop once its steps are over, but for the last one's. A resume may
    /// have those of the epoch before them too.
    pub(super) fn close(
        self,
        steps: StreamVec<'scope, Time, Step>,
        epochs: Range<u64>,
        control: Rc<Control>,
    ) {
        let scope = steps.scope();
        let worker = WorkerContext::of(scope.worker());
        let mut builder = OperatorBuilder::new("Reports".to_owned(), scope);
        let mut input = builder.new_input(steps, Pipeline);
        // Only our capability holds the output back. Otherwise the frontier would go around the loop for ever.
        let (mut output, reports) = builder.new_output_connection([]);
        control.activate_on_command(scope.activator_for(builder.operator_info().address));
        let log = self.log;
        builder.build(move |mut capabilities| {
            let mut next = capabilities.pop().map(|first| first.delayed(&(epochs.start.saturating_sub(1), 0)));
            move |frontiers| {
                input.for_each(|_, steps| steps.clear());
                while let Some(time) = &mut next {
                    let epoch = time.0;
                    if control.is_stopped() || epoch + 1 >= epochs.end {
                        next = None;
                    } else if earliest(&frontiers[0]).0 > epoch {
                        match log.send(epoch) {
                            Some(none) if none.is_empty() && worker.group.rank == 0 => worker.warnings.raise(format!(
                                "an epoch has passed with no report of {:?}, which the pipeline takes; call MicroBatch::report in the model",
                                log.name
                            )),
                            reports => output.activate().give(&*time, &mut reports.unwrap_or_default()),
                        }
                        time.downgrade(&(epoch + 1, 0));
                    } else {
                        break;
                    }
                }
            }
        });
        reports.connect_loop(self.handle);
    }
}
