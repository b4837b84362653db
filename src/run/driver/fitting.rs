//! The fit passes before the first step, each a dataflow of its own over the training data in file order.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use timely::worker::Worker;

use super::opening::Start;
use super::plans::{PhasePlans, one_pass};
use crate::Result;
use crate::cluster::WorkerContext;
use crate::data::{FitSummary, Fitted};
use crate::operators::{build_dataflow, summarise};
use crate::plan::{DataflowSpec, Purpose};
use crate::run::api::Trainer;

/// Adds what the phases' pipelines ask for to what `start` has. All workers must call it, and worker 0 gets the warnings.
pub(super) fn fit(
    worker: &mut Worker,
    trainer: &Trainer,
    plans: &[PhasePlans],
    start: &Start,
    warnings: &mut Vec<String>,
) -> Result<Arc<Fitted>> {
    let context = WorkerContext::of(worker);
    let mut fitted = start.fitted.clone();
    for (at, (phase, plans)) in trainer.phases.iter().zip(plans).enumerate() {
        if let Some(classes) =
            plans.training.manifest.classes().filter(|classes| fitted.classes.get(&at) != Some(classes))
        {
            Arc::make_mut(&mut fitted).classes.insert(at, classes);
        }
        for (stage, fit) in phase.pipeline.fits() {
            // A vocabulary that was learnt from other data still needs the pass, to be checked against this data.
            if fitted.has(fit) && (at < start.phases_begun() || !fit.indexes()) {
                continue;
            }
            let mut pass = one_pass(&plans.training, &Purpose::Fit);
            pass.settings.validation_split.take_if(|_| fit.includes_split);
            let spec = DataflowSpec::new(pass, Purpose::Fit, fitted.clone());
            let total = Rc::new(RefCell::new(FitSummary::default()));
            let dataflow = worker.next_dataflow_index();
            worker.dataflow::<u64, _, _>(|scope| {
                build_dataflow(
                    scope,
                    spec,
                    Box::new(|flow| {
                        summarise(phase.pipeline.wire(flow, Some(stage)), flow, fit.clone(), total.clone())
                    }),
                );
            });
            context.run_to_end(worker, dataflow)?;
            fitted = context.group.broadcast(|| {
                total
                    .take()
                    .finish(fit, Fitted::clone(&fitted), warnings)
                    .map_err(|error| trainer.in_phase(at, error))
            })?;
        }
    }
    Ok(fitted)
}
