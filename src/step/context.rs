//! What the two halves of a step share: the model, its weights and a process group.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::cluster::{ProcessGroup, WorkerContext};
use crate::nn::{Factory, Placement, Weights};
use crate::plan::DataflowSpec;
use crate::state::cannot_resume;
use crate::{Precision, Result, WireFormat};

pub(crate) struct StepContext {
    pub(super) worker: WorkerContext,
    /// The group of the compute threads.
    pub(super) group: Arc<ProcessGroup>,
    pub(crate) placement: Placement,
    pub(super) factory: Factory,
    pub(crate) weights: Weights,
    pub(super) wire: WireFormat,
}

impl StepContext {
    /// Builds the model once in each process, unless the spec has weights. All workers must call it.
    pub(crate) fn new(worker: &WorkerContext, spec: &DataflowSpec, factory: Factory) -> Result<Self> {
        let group = &worker.group;
        let settings = &spec.plan.settings;
        let device = settings.device.device(group.topology.earlier_on_host + group.local_rank())?;
        if device.is_cuda() {
            crate::device::use_tf32(settings.precision == Precision::Tf32)?;
        }
        let weights = match &spec.weights {
            Some(weights) => weights.clone(),
            None => {
                initial_weights(worker, spec, &factory).map_err(|error| error.within("building the model"))?
            }
        };
        Ok(Self {
            worker: worker.clone(),
            group: Arc::new(group.new_group()),
            placement: Placement { worker: group.rank, device, precision: settings.precision },
            factory,
            weights,
            wire: settings.wire.unwrap_or_default(),
        })
    }
}

/// Gives every process the weights of process 0.
fn initial_weights(worker: &WorkerContext, spec: &DataflowSpec, factory: &Factory) -> Result<Weights> {
    let group = &worker.group;
    let table_group = spec.plan.settings.shard_tables.then(|| group.new_group());
    let weights = group.once_per_process(|| {
        crate::device::keep_freed_memory();
        Weights::new(factory, group.world_size(), table_group)
    })?;
    // After these, every process is also ready for its rows of the sharded tables.
    group.check_equal(|| {
        let shapes = weights.shapes().enumerate();
        shapes.map(|(at, (name, shape))| (format!("tensor {at}"), format!("{name:?} {shape:?}"))).collect()
    })?;
    group.check_equal(|| weights.fingerprints())?;

    let drawn = group.broadcast(|| Ok(drawn_tables(&weights, spec)))?;
    group.once_per_process(|| {
        if group.topology.process == 0 || weights.sharded_tables().is_some() {
            weights.draw_tables(|name| drawn.contains(name));
        }
        Ok(())
    })?;
    // Loading a file writes rows into other processes' tables, so those must have drawn their initial values first.
    group.all_gather(())?;
    group.once_per_process(|| {
        if group.topology.process == 0 {
            load(&weights, spec)?.into_iter().for_each(|warning| worker.warnings.raise(warning));
        }
        // The first build's own copy of the weights is in a worker's heap, which no compute thread uses.
        crate::device::release_freed_memory();
        Ok(())
    })?;
    if group.topology.processes > 1 {
        broadcast_weights(group, &weights)?;
    }
    Ok(weights)
}

fn broadcast_weights(group: &ProcessGroup, weights: &Weights) -> Result<()> {
    let receives = group.topology.process > 0 && group.local_rank() == 0;
    for (index, parameter) in weights.replicated_parameters().iter().enumerate() {
        group.broadcast_in_pieces(
            parameter.range.len(),
            |floats| weights.piece(index, floats),
            |floats, bytes| if receives { weights.set_piece(index, floats, bytes) } else { Ok(()) },
        )?;
    }
    let buffers = group.broadcast(|| Ok(weights.buffers().collect::<Vec<_>>()))?;
    if receives {
        buffers.iter().enumerate().for_each(|(index, value)| weights.set_buffer(index, value.clone()));
    }
    group.local_barrier((), |_, _| Ok(())).map(drop)
}

/// Returns the embedding tables that no file gives. Only process 0 knows of the files.
fn drawn_tables(weights: &Weights, spec: &DataflowSpec) -> BTreeSet<String> {
    let settings = &spec.plan.settings;
    let is_new = |name: &str| settings.new_weights.iter().any(|pattern| weights.matches(pattern, name));
    let tables = weights.parameters().iter().filter(|one| one.table.is_some() && spec.checkpoint().is_none());
    tables
        .map(|table| table.name.clone())
        .filter(|name| settings.init_weights.is_none() || is_new(name))
        .collect()
}

/// Loads the checkpoint, or else any file of initial weights. Returns warnings about that file.
fn load(weights: &Weights, spec: &DataflowSpec) -> Result<Vec<String>> {
    if let Some(checkpoint) = spec.checkpoint() {
        let refuse = |problem| cannot_resume(format!("in the checkpoint, {problem}"));
        return weights.load_whole(checkpoint.files().weights(), refuse).map(Vec::from_iter);
    }
    let settings = &spec.plan.settings;
    match &settings.init_weights {
        Some(file) if settings.takes_whole_model => weights.load_trained(file).map(Vec::from_iter),
        Some(file) => weights.load(file, &settings.new_weights, &settings.conversion),
        None => Ok(Vec::new()),
    }
}
