//! The stages: functions over Arrow batches, each on threads of its own.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::{BooleanArray, RecordBatch};

use super::feedback::feedback_column;
use super::flow::Flow;
use super::join::join;
use super::long_rows::warn_about_long_rows;
use super::numbered::numbered;
use super::offload::offload_in_parallel;
use super::stream::{SampleStream, Sealed};
use crate::data::{Fit, Join, RejectedRows, Tokenized, Tokenizer};
use crate::plan::Purpose;
use crate::{Result, Samples};

/// Stages on a stream of samples. They declare what they drop and add to the audit themselves.
///
/// The functions are those of [`Pipeline`](crate::Pipeline), which describes them. Here each runs on one thread, since it need not be `Sync`.
pub trait Stages<'scope>: Sealed {
    /// See [`Pipeline::map`](crate::Pipeline::map).
    fn map_samples(
        self,
        flow: &Flow<'scope>,
        map: impl Fn(&Samples) -> Result<RecordBatch> + Send + 'static,
    ) -> Self;

    /// See [`Pipeline::filter`](crate::Pipeline::filter).
    fn filter_samples(
        self,
        flow: &Flow<'scope>,
        keep: impl Fn(&Samples) -> Result<BooleanArray> + Send + 'static,
    ) -> Self;

    /// See [`Pipeline::flat_map`](crate::Pipeline::flat_map).
    fn flat_map_samples(
        self,
        flow: &Flow<'scope>,
        expand: impl Fn(&Samples) -> Result<(RecordBatch, Vec<usize>)> + Send + 'static,
    ) -> Self;

    /// See [`Pipeline::tokenize`](crate::Pipeline::tokenize).
    fn tokenize_samples(
        self,
        flow: &Flow<'scope>,
        tokenizer: &Tokenizer,
        columns: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self;

    /// See [`Pipeline::join`](crate::Pipeline::join).
    fn join_samples(self, flow: &Flow<'scope>, table: &Join) -> Self;

    /// See [`Pipeline::feedback_column`](crate::Pipeline::feedback_column).
    fn feedback_column(self, flow: &Flow<'scope>, name: &str) -> Self;
}

type Function<R> = Arc<dyn Fn(&Samples) -> Result<R> + Send + Sync>;

/// A function of the user's, with what its result means.
#[derive(Clone)]
pub(crate) enum UserStage {
    Map(Function<RecordBatch>),
    Filter(Function<BooleanArray>),
    FlatMap(Function<(RecordBatch, Vec<usize>)>),
}

impl UserStage {
    pub(crate) fn wire<'scope>(
        &self,
        stream: SampleStream<'scope>,
        flow: &Flow<'scope>,
    ) -> SampleStream<'scope> {
        self.clone().wire_on(stream, flow, flow.stage_threads())
    }

    fn wire_on<'scope>(
        self,
        stream: SampleStream<'scope>,
        flow: &Flow<'scope>,
        threads: usize,
    ) -> SampleStream<'scope> {
        flow.note_user_code();
        match self {
            Self::Map(map) => {
                stage(stream, flow, "map", threads, move |samples, _| samples.replace_records(map(samples)?))
            }
            Self::Filter(keep) => {
                let ledger = flow.ledger();
                stage(stream, flow, "filter", threads, move |samples, _| {
                    let (kept, dropped) = samples.split(&keep(samples)?)?;
                    ledger.dropped(&dropped);
                    Ok(kept)
                })
            }
            Self::FlatMap(expand) => {
                let ledger = flow.ledger();
                stage(stream, flow, "flat_map", threads, move |samples, name| {
                    let (records, parents) = expand(samples)?;
                    let derived = samples.derive(name, records, &parents)?;
                    ledger.dropped(samples);
                    ledger.added(&derived);
                    Ok(derived)
                })
            }
        }
    }
}

/// Wraps a function that only one thread may call at a time.
fn exclusive<R>(function: impl Fn(&Samples) -> Result<R> + Send + 'static) -> Function<R> {
    let function = Mutex::new(function);
    Arc::new(move |samples| function.lock().unwrap_or_else(PoisonError::into_inner)(samples))
}

impl<'scope> Stages<'scope> for SampleStream<'scope> {
    fn map_samples(
        self,
        flow: &Flow<'scope>,
        map: impl Fn(&Samples) -> Result<RecordBatch> + Send + 'static,
    ) -> Self {
        UserStage::Map(exclusive(map)).wire_on(self, flow, 1)
    }

    fn filter_samples(
        self,
        flow: &Flow<'scope>,
        keep: impl Fn(&Samples) -> Result<BooleanArray> + Send + 'static,
    ) -> Self {
        UserStage::Filter(exclusive(keep)).wire_on(self, flow, 1)
    }

    fn flat_map_samples(
        self,
        flow: &Flow<'scope>,
        expand: impl Fn(&Samples) -> Result<(RecordBatch, Vec<usize>)> + Send + 'static,
    ) -> Self {
        UserStage::FlatMap(exclusive(expand)).wire_on(self, flow, 1)
    }

    fn tokenize_samples(
        self,
        flow: &Flow<'scope>,
        tokenizer: &Tokenizer,
        columns: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let manifest = flow.spec.plan.manifest.clone();
        let may_drop = tokenizer.drops_rows() || manifest.source.most_bad_rows() > 0;
        let ledger = if may_drop { flow.ledger() } else { flow.ledger.clone() };
        let warn = warn_about_long_rows(flow);
        let tokenizer = tokenizer.clone();
        let columns: Vec<_> = columns.into_iter().map(Into::into).collect();
        let caches = flow.carries_blocks();
        if caches {
            manifest.prefer_tokens();
        }
        let (name, work) = numbered(flow, "tokenize", move |samples, name| {
            let Tokenized { samples, rejected, too_long } =
                tokenizer.apply(&samples, &columns, caches.then_some((&manifest, name)))?;
            warn(name, &samples, too_long);
            let none = samples.slice(0, 0);
            Ok(ledger.drop_rejected(samples, &rejected)?.pop().unwrap_or(none))
        });
        offload_in_parallel(self, &name, "tokenize", flow.stage_threads(), Box::new(work))
    }

    fn join_samples(self, flow: &Flow<'scope>, table: &Join) -> Self {
        join(self, flow, table)
    }

    fn feedback_column(self, flow: &Flow<'scope>, name: &str) -> Self {
        feedback_column(self, flow, name)
    }
}

pub(crate) fn apply_fit<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    fit: Arc<Fit>,
) -> SampleStream<'scope> {
    let fitted = flow.spec.fitted.clone();
    let predicts = matches!(flow.spec.purpose, Purpose::Predict { .. });
    stage(stream, flow, "fit", flow.stage_threads(), move |samples, _| {
        samples.replace_records(fit.apply(samples, &fitted, predicts)?)
    })
}

/// Where bad rows are skipped, `apply` is called again without those that its error names.
fn stage<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    kind: &str,
    most_threads: usize,
    apply: impl Fn(&Samples, &str) -> Result<Samples> + Send + Sync + 'static,
) -> SampleStream<'scope> {
    let ledger = (flow.spec.plan.manifest.source.most_bad_rows() > 0).then(|| flow.ledger());
    let (name, work) = numbered(flow, kind, move |mut samples, name| {
        loop {
            let (error, ledger) = match (apply(&samples, name), &ledger) {
                (Err(error), Some(ledger)) => (error, ledger),
                (result, _) => return result,
            };
            let (ids, problem) = error.clone().into_rows();
            let ids: HashSet<_> = ids.into_iter().collect();
            let rows = (0..samples.len()).filter(|&row| ids.contains(&samples.ids()[row]));
            let rejected = RejectedRows {
                bad: rows.map(|row| (row, problem.clone())).collect(),
                ..RejectedRows::default()
            };
            if rejected.bad.is_empty() {
                return Err(error);
            }
            let none = samples.slice(0, 0);
            let Some(rest) = ledger.drop_rejected(samples, &rejected)?.pop() else { return Ok(none) };
            samples = rest;
        }
    });
    offload_in_parallel(stream, &name, kind, most_threads, Box::new(work))
}
