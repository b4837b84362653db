//! The stage that decodes and transforms images.

use timely::dataflow::operators::Inspect;

use super::flow::Flow;
use super::offload::offload_in_parallel;
use super::stream::SampleStream;
use crate::Samples;
use crate::data::{Findings, Pixels, spans_unit_range};

/// So many rows tell whether a column's pixels have been scaled.
const SAMPLED_ROWS: usize = 64;

pub(crate) fn decode_images<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    column: &str,
    pixels: Pixels,
) -> SampleStream<'scope> {
    let stream = warn_of_scaled_pixels(stream, flow, column.to_owned());
    let manifest = flow.spec.plan.manifest.clone();
    if !pixels.may_apply(&manifest.schema, column) {
        return stream;
    }
    let ledger = if manifest.source.most_bad_rows() > 0 { flow.ledger() } else { flow.ledger.clone() };
    let raised = flow.worker.warnings.clone();
    let column = column.to_owned();
    let decode = move |samples: Samples| {
        let (decoded, Findings { rejected, warnings }) = pixels.decode(&samples, &column)?;
        for (warning, row) in warnings {
            let origin = samples.identity(row).1;
            raised.raise_once(warning, || {
                format!("{}, like perhaps others, {warning}", manifest.name_rows(origin..origin + 1))
            });
        }
        ledger.drop_rejected(decoded, &rejected)
    };
    // The rows of one chunk already take all cores, and a second thread only keeps them busy between chunks.
    offload_in_parallel(stream, "Decode", "images", flow.stage_threads().min(2), Box::new(decode))
}

fn warn_of_scaled_pixels<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    column: String,
) -> SampleStream<'scope> {
    let warnings = flow.worker.warnings.clone();
    let mut is_first = true;
    stream.inspect(move |samples| {
        if std::mem::take(&mut is_first) && spans_unit_range(&samples.slice(0, samples.len().min(SAMPLED_ROWS)), &column) {
            warnings.raise(format!("the pixels in {column:?} lie within ±1, and are taken to span 0 to 255; if they have been scaled, multiply them by 255"));
        }
    })
}
