//! The user's functions over Arrow batches, each on a thread of its own.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};

use super::flow::Flow;
use super::offload::{offload, offload_in_parallel};
use super::stream::{SampleStream, Sealed};
use crate::data::{Fit, Pixels, Tokenized, Tokenizer};
use crate::panics::catch;
use crate::plan::Purpose;
use crate::{Result, Samples};

/// Stages on a stream of samples. They declare what they drop and add to the audit themselves.
///
/// The functions are those of [`Pipeline`](crate::Pipeline), which describes them.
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
}

impl<'scope> Stages<'scope> for SampleStream<'scope> {
    fn map_samples(
        self,
        flow: &Flow<'scope>,
        map: impl Fn(&Samples) -> Result<RecordBatch> + Send + 'static,
    ) -> Self {
        stage(self, flow, "map", move |samples, _| samples.replace_records(map(&samples)?))
    }

    fn filter_samples(
        self,
        flow: &Flow<'scope>,
        keep: impl Fn(&Samples) -> Result<BooleanArray> + Send + 'static,
    ) -> Self {
        let ledger = flow.ledger();
        stage(self, flow, "filter", move |samples, _| {
            let (kept, dropped) = samples.split(&keep(&samples)?)?;
            ledger.dropped(&dropped);
            Ok(kept)
        })
    }

    fn flat_map_samples(
        self,
        flow: &Flow<'scope>,
        expand: impl Fn(&Samples) -> Result<(RecordBatch, Vec<usize>)> + Send + 'static,
    ) -> Self {
        let ledger = flow.ledger();
        stage(self, flow, "flat_map", move |samples, name| {
            let (records, parents) = expand(&samples)?;
            let derived = samples.derive(name, records, &parents)?;
            ledger.dropped(&samples);
            ledger.added(&derived);
            Ok(derived)
        })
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
        let warnings = flow.worker.warnings.clone();
        let tokenizer = tokenizer.clone();
        let columns: Vec<_> = columns.into_iter().map(Into::into).collect();
        let caches = flow.carries_blocks();
        if caches {
            manifest.prefer_tokens();
        }
        let (name, work) = numbered(flow, "tokenize", move |samples, name| {
            let Tokenized { samples, rejected, too_long } =
                tokenizer.apply(&samples, &columns, caches.then_some((&manifest, name)))?;
            if let Some((row, warning)) = too_long {
                let origin = samples.identity(row).1;
                let topic = format!("{name} {}", samples.is_training());
                warnings
                    .raise_once(&topic, || format!("{} {warning}", manifest.name_rows(origin..origin + 1)));
            }
            let none = samples.slice(0, 0);
            Ok(ledger.drop_rejected(samples, &rejected)?.pop().unwrap_or(none))
        });
        offload_in_parallel(self, &name, "tokenize", work)
    }
}

/// Keeps the split's rows outside training, and the others in it. It does not count as a stage.
pub(crate) fn validation_split<'scope>(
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

pub(crate) fn decode_images<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    column: &str,
    pixels: Pixels,
) -> SampleStream<'scope> {
    if !Pixels::may_apply(&flow.spec.plan.manifest.schema, column) {
        return stream;
    }
    let ledger =
        if flow.spec.plan.manifest.source.most_bad_rows() > 0 { flow.ledger() } else { flow.ledger.clone() };
    let column = column.to_owned();
    offload(stream, "Decode", "images", move |samples: Samples| {
        let (decoded, rejected) = pixels.decode(&samples, &column)?;
        ledger.drop_rejected(decoded, &rejected)
    })
}

pub(crate) fn apply_fit<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    fit: Arc<Fit>,
) -> SampleStream<'scope> {
    let fitted = flow.spec.fitted.clone();
    let predicts = matches!(flow.spec.purpose, Purpose::Predict { .. });
    stage(stream, flow, "fit", move |samples, _| {
        samples.replace_records(fit.apply(&samples, &fitted, predicts)?)
    })
}

fn stage<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    kind: &str,
    apply: impl Fn(Samples, &str) -> Result<Samples> + Send + 'static,
) -> SampleStream<'scope> {
    let (name, work) = numbered(flow, kind, apply);
    offload(stream, &name, kind, work)
}

/// Returns a new stage's name, and its function, whose errors and panics say where they happened.
pub(super) fn numbered<F: Fn(Samples, &str) -> Result<Samples>>(
    flow: &Flow,
    kind: &str,
    apply: F,
) -> (String, impl Fn(Samples) -> Result<Vec<Samples>> + use<F>) {
    let name = format!("stage {} ({kind})", flow.next_stage());
    let worker = flow.scope.index();
    let manifest = flow.spec.plan.manifest.clone();
    (name.clone(), move |samples: Samples| {
        if samples.is_empty() {
            return Ok(Vec::new());
        }
        let epoch = samples.epoch();
        let result = catch(|| apply(samples, &name)).map_err(|error| {
            manifest.locate(error).within(format!("{name}, epoch {epoch}, worker {worker}"))
        })?;
        Ok(if result.is_empty() { Vec::new() } else { vec![result] })
    })
}
