//! What the two halves of a step share: the model, its weights and a process group.

use std::sync::Arc;

use bytes::Bytes;

use crate::cluster::{ProcessGroup, WorkerContext};
use crate::nn::{Factory, Placement, Weights, name_matches};
use crate::plan::DataflowSpec;
use crate::state::cannot_resume;
use crate::{Error, Result};

pub(crate) struct StepContext {
    pub(super) worker: WorkerContext,
    /// The group of the compute threads.
    pub(super) group: Arc<ProcessGroup>,
    pub(crate) placement: Placement,
    pub(super) factory: Factory,
    pub(crate) weights: Weights,
}

impl StepContext {
    /// Builds the model once in each process, unless the spec has weights. All workers must call it.
    pub(crate) fn new(worker: &WorkerContext, spec: &DataflowSpec, factory: Factory) -> Result<Self> {
        let group = &worker.group;
        let settings = &spec.plan.settings;
        let device = settings.device.device(group.topology.earlier_on_host + group.local_rank())?;
        let weights = match &spec.weights {
            Some(weights) => weights.clone(),
            None => {
                initial_weights(group, spec, &factory).map_err(|error| error.within("building the model"))?
            }
        };
        Ok(Self {
            worker: worker.clone(),
            group: Arc::new(group.new_group()),
            placement: Placement { worker: group.rank, device, precision: settings.precision },
            factory,
            weights,
        })
    }
}

/// Gives every process the checkpoint's weights, or else process 0's.
fn initial_weights(group: &ProcessGroup, spec: &DataflowSpec, factory: &Factory) -> Result<Weights> {
    let weights = group.once_per_process(|| {
        crate::device::keep_freed_memory();
        let weights = Weights::new(factory, group.world_size())?;
        if let Some(checkpoint) = spec.checkpoint() {
            weights.load_whole(&checkpoint.weights, |problem| {
                cannot_resume(format!("in the checkpoint, {problem}"))
            })?;
        } else if group.topology.process == 0 {
            initialize(&weights, spec)?;
        }
        Ok(weights)
    })?;
    if spec.checkpoint().is_none() && group.topology.processes > 1 {
        group.check_equal(|| {
            let shapes = weights.shapes().enumerate();
            shapes
                .map(|(at, (name, shape))| (format!("tensor {at}"), format!("{name:?} {shape:?}")))
                .collect()
        })?;
        let file = group.broadcast(|| Ok(Bytes::from(weights.encode()?.concat())))?;
        group.once_per_process(|| match group.topology.process {
            0 => Ok(()),
            _ => weights.load_safetensors(&file, &[], Error::data),
        })?;
    }
    Ok(weights)
}

/// Draws the embedding tables, and loads the file of initial weights if there is one.
fn initialize(weights: &Weights, spec: &DataflowSpec) -> Result<()> {
    let settings = &spec.plan.settings;
    let is_new = |name: &str| settings.new_weights.iter().any(|pattern| name_matches(pattern, name));
    weights.draw_tables(|name| settings.init_weights.is_none() || is_new(name));
    match &settings.init_weights {
        Some(file) if settings.takes_whole_model => weights.load_trained(file),
        Some(file) => weights.load(file, &settings.new_weights),
        None => Ok(()),
    }
}
