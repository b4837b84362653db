//! Gives each stage a name, which its errors have.

use super::flow::Flow;
use crate::panics::catch;
use crate::{Result, Samples};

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
