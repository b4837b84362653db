//! The warning about rows that have too many tokens.

use std::sync::OnceLock;

use super::flow::Flow;
use crate::Samples;

/// Returns a function that takes a stage's name, its samples, and any row that was too long with the text about it.
///
/// A stage warns once about its training rows and once about each held-out set, however often they are read.
pub(super) fn warn_about_long_rows(flow: &Flow) -> impl Fn(&str, &Samples, Option<(usize, String)>) + use<> {
    let manifest = flow.spec.plan.manifest.clone();
    let warnings = flow.worker.warnings.clone();
    // The fingerprint takes a pass over all blocks, and most runs never need it.
    let fingerprint = OnceLock::new();
    move |stage, samples, too_long| {
        let Some((row, text)) = too_long else { return };
        let fingerprint = fingerprint.get_or_init(|| manifest.fingerprint());
        let topic = format!("{stage} {fingerprint} {}", samples.is_training());
        let origin = samples.identity(row).1;
        warnings.raise_once(&topic, || format!("{} {text}", manifest.name_rows(origin..origin + 1)));
    }
}
