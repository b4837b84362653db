//! The sum and the update on GPUs.
//!
//! Each worker has all weights and all optimizer state on its GPU. All get the same summed gradient
//! and take the same step, so no weights travel. The host waits for the GPU once here, for the
//! gradient's norm, since a gradient that is not finite must not reach a weight.

mod collective;
mod courier;
mod dense;
mod table;

use std::collections::BTreeMap;
use std::sync::Arc;

use tch::{Device, Tensor};

use self::courier::Courier;
use self::dense::Dense;
use self::table::Table;
use super::state::{Held, Initial};
use super::{Reducer, Rule};
use crate::cluster::Group;
use crate::metrics::doubles;
use crate::nn::{DeviceWeights, Gradient, Weights};
use crate::operators::Flow;
use crate::optim::TensorUpdate;
use crate::{Error, Result};

pub(super) struct GpuReducer {
    group: Arc<Group>,
    /// `None` for a lone worker.
    courier: Option<Courier>,
    dense: Dense,
    /// By their place among the parameters.
    tables: BTreeMap<usize, Table>,
    /// For each parameter, this worker's micro-batches that have yet to give it.
    missing: Vec<usize>,
    norm: f64,
    /// Whether buckets leave during the backward pass. A call that waits for the whole GPU also waits for a
    /// sum that has started, and so for every peer's backward pass. So none does in the first step, which has
    /// most such calls, nor once those passes have waited for each other.
    overlaps: bool,
    waits_in_backward: bool,
}

impl GpuReducer {
    pub(super) fn new(
        flow: &Flow,
        group: &Arc<Group>,
        weights: &Weights,
        resident: DeviceWeights,
        initial: &Initial,
    ) -> Result<Self> {
        let Device::Cuda(gpu) = resident.flat.device() else { unreachable!("residents are on GPUs") };
        let tables = resident.tables.into_iter().map(|(at, table)| Ok((at, Table::new(at, table, initial)?)));
        Ok(Self {
            group: group.clone(),
            courier: (group.size() > 1).then(|| Courier::new(flow, gpu)).transpose()?,
            dense: Dense::new(weights, resident.flat, initial)?,
            tables: tables.collect::<Result<_>>()?,
            missing: vec![0; weights.parameters().len()],
            norm: 0.0,
            overlaps: false,
            waits_in_backward: false,
        })
    }

    fn hand_on_buckets(&mut self) -> Result<()> {
        while let Some(bucket) = self.dense.next_bucket(|parameter| self.missing[parameter] == 0)? {
            self.courier.iter().for_each(|courier| courier.all_reduce(vec![bucket.shallow_clone()]));
        }
        Ok(())
    }

    fn culprit(&self, rules: &[Option<Rule>]) -> Result<Error> {
        for (parameter, rule) in rules.iter().enumerate().filter_map(|(at, rule)| Some((at, rule.as_ref()?)))
        {
            let gradient = match self.tables.get(&parameter) {
                Some(table) => table.summed.as_ref().map(|(_, gradient)| gradient.shallow_clone()),
                None => Some(self.dense.gradient_of(parameter)?),
            };
            if let Some(gradient) = gradient
                && !gradient.f_norm()?.f_double_value(&[])?.is_finite()
            {
                return Ok(rule.non_finite());
            }
        }
        Ok(Error::non_finite("the gradient's norm"))
    }
}

impl Reducer for GpuReducer {
    fn begin(&mut self, holders: &[usize]) -> Result<()> {
        self.missing.fill(holders.iter().filter(|&&holder| holder == self.group.worker).count());
        self.dense.begin();
        if self.overlaps { self.hand_on_buckets() } else { Ok(()) }
    }

    fn add(&mut self, _: usize, parameter: usize, gradient: Option<Gradient>) -> Result<()> {
        match (gradient, self.tables.get_mut(&parameter)) {
            (Some(Gradient::Dense(gradient)), None) => self.dense.add(parameter, &gradient)?,
            (Some(Gradient::Uses(uses)), Some(table)) => table.uses.extend(uses),
            (None, _) => {}
            _ => unreachable!("only tables have rows, and they are on the GPU"),
        }
        self.missing[parameter] -= 1;
        if self.overlaps { self.hand_on_buckets() } else { Ok(()) }
    }

    fn note_backward_sum(&mut self) {
        (self.overlaps, self.waits_in_backward) = (false, true);
    }

    fn gather(&mut self, _: &[&[bool]]) -> Result<()> {
        self.hand_on_buckets()?;
        self.overlaps = !self.waits_in_backward;
        let mut gradients = Vec::new();
        if !self.tables.is_empty() {
            let ids =
                self.group.all_gather(self.tables.values_mut().map(Table::own_ids).collect::<Vec<_>>())?;
            for (at, table) in self.tables.values_mut().enumerate() {
                gradients.extend(table.spread(ids.iter().flat_map(|own| &own[at]))?);
            }
        }
        if let Some(courier) = &self.courier {
            if !gradients.is_empty() {
                courier.all_reduce(gradients.iter().map(Tensor::shallow_clone).collect());
            }
            self.group.waiting(|| courier.finish())?;
        }
        let norms = gradients
            .iter()
            .chain([&self.dense.gradient])
            .map(Tensor::f_norm)
            .collect::<Result<Vec<_>, _>>()?;
        self.norm = doubles(&Tensor::f_stack(&norms, 0)?)?.into_iter().fold(0.0, f64::hypot);
        Ok(())
    }

    /// Worker 0's, since GPUs of different types may round differently.
    fn norm(&mut self) -> Result<f64> {
        Ok(self.group.all_gather(self.norm)?[0])
    }

    fn update(&mut self, rules: &[Option<Rule>]) -> Result<()> {
        if !self.norm.is_finite() {
            return Err(self.culprit(rules)?);
        }
        self.dense.update(rules)?;
        self.tables
            .iter_mut()
            .try_for_each(|(&at, table)| rules[at].map_or(Ok(()), |rule| table.update(rule)))
    }

    /// The workers of a process share their buffers, which its first has just written.
    fn finish(&mut self) -> Result<()> {
        self.tables.values_mut().for_each(|table| table.summed = None);
        self.group.meet((), |_, _| Ok(())).map(drop)
    }

    fn state(&self, all: bool) -> Result<Vec<Held>> {
        if !all && self.group.worker > 0 {
            return Ok(Vec::new());
        }
        let tables = self.tables.iter().map(|(&at, table)| table.state(at));
        self.dense.state()?.into_iter().map(Ok).chain(tables).collect()
    }
}

impl Rule<'_> {
    fn apply_to_tensors(
        &self,
        mut gradient: Tensor,
        weights: &mut Tensor,
        state: &mut [Tensor],
    ) -> Result<()> {
        let Self { optimizer, count, learning_rate, scale, .. } = *self;
        if scale != 1.0 {
            let _ = gradient.f_mul_scalar_(f64::from(scale))?;
        }
        optimizer.update_tensors(TensorUpdate { weights, gradient: &gradient, state, count, learning_rate })
    }
}
