//! The fit passes before the first step, each a dataflow of its own over the training data in file order.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use timely::worker::Worker;

use super::Trainer;
use super::opening::Start;
use super::phase::{Plans, one_pass};
use crate::cluster::Process;
use crate::data::{Fitted, Summary};
use crate::operators::{Flow, Plan, Purpose, summarise};
use crate::{Error, Result};

/// Adds what the phases' pipelines ask for to what `start` has, and gives it to all `plans`. Every worker must call it.
/// Worker 0 gets the warnings.
pub(super) fn fit(
    worker: &mut Worker,
    trainer: &Trainer,
    plans: &mut [Plans],
    start: Start,
) -> Result<Vec<String>> {
    let (begun, mut fitted, mut warnings) = (start.phases_begun(), start.into_fitted(), Vec::new());
    let process = Process::of(worker).expect("the cluster started this worker");
    for (at, (phase, plans)) in trainer.phases.iter().zip(&*plans).enumerate() {
        if let Some(classes) =
            plans.training.manifest.classes().filter(|classes| fitted.classes.get(&at) != Some(classes))
        {
            Arc::make_mut(&mut fitted).classes.insert(at, classes);
        }
        for (place, fit) in phase.pipeline.fits() {
            // A vocabulary of other data is held against this data.
            if fitted.has(fit) && (at < begun || !fit.indexes()) {
                continue;
            }
            let plan = Plan {
                fitted: fitted.clone(),
                ..one_pass(&plans.training, &plans.training.settings, Purpose::Fit)
            };
            let (total, dataflow) = (Rc::new(RefCell::new(Summary::default())), worker.next_dataflow_index());
            worker.dataflow::<u64, _, _>(|scope| {
                Flow::assemble(scope, &plan, |flow| {
                    summarise(
                        phase.pipeline.wire(flow, plan.settings.validation_split, Some(place)),
                        flow,
                        fit.clone(),
                        total.clone(),
                    )
                });
            });
            while worker.installed_dataflows().contains(&dataflow) {
                process.step(worker);
            }
            let topic = format!("fit {dataflow}");
            if worker.index() == 0 {
                let learnt = total.take().finish(fit, Fitted::clone(&fitted), &mut warnings);
                let learnt = learnt.map_err(|error| trainer.in_phase(at, error))?;
                process.post(&topic, bincode::serialize(&learnt).map_err(Error::cluster)?.into());
            }
            fitted = process.share(&topic, || {
                bincode::deserialize(&process.receive(&topic, 0)?).map(Arc::new).map_err(Error::cluster)
            })?;
        }
    }
    for plan in plans
        .iter_mut()
        .flat_map(|plans| [&mut plans.training].into_iter().chain(&mut plans.held_out).chain(&mut plans.test))
    {
        plan.fitted = fitted.clone();
    }
    Ok(warnings)
}
