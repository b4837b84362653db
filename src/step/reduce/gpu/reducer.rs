//! The steps of the allreduce and the update on one worker's GPU.

use std::collections::BTreeMap;
use std::sync::Arc;

use tch::Tensor;

use super::dense::DenseParameters;
use super::table::GpuTable;
use crate::cluster::{CommThread, ProcessGroup};
use crate::metrics::doubles;
use crate::nn::{DeviceWeights, Gradient};
use crate::state::StateDestination;
use crate::step::context::StepContext;
use crate::step::reduce::initial_state::InitialState;
use crate::step::reduce::reducer::{Reducer, SliceState, UpdateRule};
use crate::step::reduce::stages::StageCall;
use crate::{Error, Result};

pub(in crate::step::reduce) struct GpuReducer {
    group: Arc<ProcessGroup>,
    /// A lone worker has no such thread.
    comm: Option<Arc<CommThread>>,
    dense: DenseParameters,
    /// The embedding tables, by their index among the parameters.
    tables: BTreeMap<usize, GpuTable>,
    /// For each parameter, this worker's micro-batches that have yet to give it.
    missing: Vec<usize>,
    norm: f64,
    /// Whether buckets leave during the backward pass. A call that waits for the whole GPU also waits for a
    /// sum that has started, and so for every peer's backward pass. So no bucket leaves early in the
    /// first step, which has most such calls, nor once those passes have waited for each other.
    overlaps: bool,
    waits_in_backward: bool,
}

impl GpuReducer {
    pub(in crate::step::reduce) fn new(
        context: &StepContext,
        on_device: DeviceWeights,
        initial: &InitialState,
        comm: Option<Arc<CommThread>>,
    ) -> Result<Self> {
        let StepContext { group, weights, .. } = context;
        let tables =
            on_device.tables.into_iter().map(|(at, table)| Ok((at, GpuTable::new(at, table, initial)?)));
        Ok(Self {
            group: group.clone(),
            comm,
            dense: DenseParameters::new(weights, on_device.flat, initial)?,
            tables: tables.collect::<Result<_>>()?,
            missing: vec![0; weights.parameters().len()],
            norm: 0.0,
            overlaps: false,
            waits_in_backward: false,
        })
    }

    fn send_ready_buckets(&mut self) -> Result<()> {
        while let Some(bucket) = self.dense.next_bucket(|parameter| self.missing[parameter] == 0)? {
            if let Some(comm) = &self.comm {
                comm.all_reduce(vec![bucket]);
            }
        }
        Ok(())
    }

    /// Returns a parameter's summed gradient, and for a table the ids of its rows.
    fn summed(&self, parameter: usize) -> Result<Option<(Option<&Tensor>, Tensor)>> {
        Ok(match self.tables.get(&parameter) {
            Some(table) => table.summed.as_ref().map(|(ids, gradient)| (Some(ids), gradient.shallow_clone())),
            None => Some((None, self.dense.gradient_of(parameter)?)),
        })
    }

    fn measure_norm(&mut self) -> Result<()> {
        let tables = self.tables.values().flat_map(|table| &table.summed).map(|(_, gradient)| gradient);
        let norms =
            tables.chain([&self.dense.gradient]).map(Tensor::f_norm).collect::<Result<Vec<_>, _>>()?;
        self.norm = doubles(&Tensor::f_stack(&norms, 0)?)?.into_iter().fold(0.0, f64::hypot);
        Ok(())
    }

    /// Returns an error that names the first parameter whose gradient is not finite.
    fn non_finite_error(&self, rules: &[Option<UpdateRule>]) -> Result<Error> {
        for (parameter, rule) in rules.iter().enumerate().filter_map(|(at, rule)| Some((at, rule.as_ref()?)))
        {
            if let Some((_, gradient)) = self.summed(parameter)?
                && !gradient.f_norm()?.f_double_value(&[])?.is_finite()
            {
                return Ok(rule.non_finite());
            }
        }
        Ok(Error::non_finite("the gradient's norm"))
    }
}

impl Reducer for GpuReducer {
    fn begin(&mut self, ranks: &[usize]) -> Result<()> {
        self.missing.fill(ranks.iter().filter(|&&rank| rank == self.group.rank).count());
        self.dense.begin();
        if self.overlaps { self.send_ready_buckets() } else { Ok(()) }
    }

    fn add(&mut self, _: usize, parameter: usize, gradient: Option<Gradient>) -> Result<()> {
        match (gradient, self.tables.get_mut(&parameter)) {
            (Some(Gradient::Dense(gradient)), None) => self.dense.add(parameter, &gradient)?,
            (Some(Gradient::Lookups(uses)), Some(table)) => table.uses.extend(uses),
            (None, _) => {}
            _ => unreachable!("only tables have rows, and they are on the GPU"),
        }
        self.missing[parameter] -= 1;
        if self.overlaps { self.send_ready_buckets() } else { Ok(()) }
    }

    fn note_backward_sum(&mut self) {
        self.overlaps = false;
        self.waits_in_backward = true;
    }

    fn end_backward(&mut self, _: &[&[bool]]) -> Result<()> {
        self.send_ready_buckets()?;
        self.overlaps = !self.waits_in_backward;
        let mut gradients = Vec::new();
        if !self.tables.is_empty() {
            let ids =
                self.group.all_gather(self.tables.values_mut().map(GpuTable::own_ids).collect::<Vec<_>>())?;
            for (at, table) in self.tables.values_mut().enumerate() {
                gradients.extend(table.gradient_over(ids.iter().flat_map(|own| &own[at]))?);
            }
        }
        if let Some(comm) = &self.comm {
            if !gradients.is_empty() {
                comm.all_reduce(gradients.iter().map(Tensor::shallow_clone).collect());
            }
            self.group.time_wait(|| comm.synchronize())?;
        }
        self.measure_norm()
    }

    fn run_stages(&mut self, calls: &[Option<StageCall>]) -> Result<()> {
        for (parameter, call) in calls.iter().enumerate().filter_map(|(at, call)| Some((at, (*call)?))) {
            if let Some((rows, mut gradient)) = self.summed(parameter)?
                && let Some(changed) = call.run(&gradient, rows)?
            {
                gradient.f_copy_(&changed)?;
            }
        }
        self.measure_norm()
    }

    /// All take worker 0's norm, since GPUs of different types may round differently.
    fn norm(&mut self) -> Result<f64> {
        Ok(self.group.all_gather(self.norm)?[0])
    }

    fn update(&mut self, rules: &[Option<UpdateRule>]) -> Result<()> {
        if !self.norm.is_finite() {
            return Err(self.non_finite_error(rules)?);
        }
        self.dense.update(rules)?;
        self.tables
            .iter_mut()
            .try_for_each(|(&at, table)| rules[at].map_or(Ok(()), |rule| table.update(rule)))
    }

    /// The workers of a process share their buffers, which its first has just written.
    fn finish(&mut self) -> Result<()> {
        self.tables.values_mut().for_each(|table| table.summed = None);
        self.group.local_barrier((), |_, _| Ok(())).map(drop)
    }

    fn state(&self, destination: StateDestination) -> Result<Vec<SliceState>> {
        if destination == StateDestination::Checkpoint && self.group.rank > 0 {
            return Ok(Vec::new());
        }
        let tables = self.tables.iter().map(|(&at, table)| table.state(at));
        self.dense.state()?.into_iter().map(Ok).chain(tables).collect()
    }
}
