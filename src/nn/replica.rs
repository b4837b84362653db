//! One copy of the model, bound to its process's weights: the forward and the backward pass.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::batch_norm_mode::BatchNormMode;
use super::factory::Factory;
use super::gradient::Gradient;
use super::hardware::Placement;
use super::layers::handle_batch_norm;
use super::loss::{HeadLoss, Terms};
use super::micro_batch::{MicroBatch, Position};
use super::model::Model;
use super::vars::Table;
use super::weights::{ReplicaBuffers, Weights};
use crate::device::{self, Autocast, DeferredGradients};
use crate::order::Key;
use crate::timeline::span;
use crate::{Error, Result, Samples};

pub(crate) struct Replica {
    model: Box<dyn Model>,
    weights: Weights,
    /// The parameters and the buffers are in the order of the weights' own lists.
    parameters: Vec<Tensor>,
    buffers: ReplicaBuffers,
    /// The embedding tables, whose anchors are the last of the parameters.
    tables: Vec<Arc<Table>>,
    placement: Placement,
    libtorch_key: Key,
}

/// What a micro-batch adds to its step, besides gradients.
pub(crate) struct Outcome {
    pub(crate) heads: Vec<HeadLoss>,
    pub(crate) observation: Option<Observation>,
}

/// What a micro-batch gives outside training.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Observation {
    /// Each metric's index, with the values that it measured.
    pub(crate) measurements: Vec<(usize, Vec<f64>)>,
    pub(crate) predictions: Option<Samples>,
}

impl Replica {
    pub(crate) fn new(factory: &Factory, weights: &Weights, placement: Placement) -> Result<Self> {
        let (model, store, declared) = factory.build(placement.device, Some(weights.declared()))?;
        let (parameters, buffers) = weights.bind(&store, &declared.tables, placement)?;
        Ok(Self {
            model,
            weights: weights.clone(),
            parameters,
            buffers,
            tables: declared.tables,
            placement,
            libtorch_key: factory.libtorch_key(),
        })
    }

    /// Runs the forward and the backward pass.
    ///
    /// `deliver` is called once for each parameter, as early as possible: with the gradient of the loss
    /// times `loss_scale`, or with `None` if the loss does not depend on it. With `may_defer`, a loss of one
    /// counted head [leaves its division to the update](Terms::new), and a linear layer may leave its gradient
    /// [as two factors](DeferredGradients).
    pub(crate) fn train(
        &mut self,
        batch: &MicroBatch,
        loss_scale: f64,
        may_defer: bool,
        mut deliver: impl FnMut(usize, Option<Gradient>) -> Result<()>,
    ) -> Result<Outcome> {
        for (parameter, _) in self.parameters.iter().zip(self.weights.frozen()).filter(|(_, frozen)| *frozen)
        {
            let _ = parameter.f_set_requires_grad(false)?;
        }
        let terms = Terms::new(self.forward(batch, |model| model.loss(batch))?.heads, batch, may_defer)?;

        let _span = span("backward");
        let (wanted, frozen): (Vec<_>, Vec<_>) =
            (0..self.parameters.len()).partition(|&at| self.parameters[at].requires_grad());
        frozen.into_iter().try_for_each(|at| deliver(at, None))?;
        let mut delivered = vec![false; self.parameters.len()];
        let first_table = self.parameters.len() - self.tables.len();
        if let Some(loss) = terms.loss(loss_scale)?.filter(|loss| loss.requires_grad() && !wanted.is_empty())
        {
            let tensors: Vec<_> = wanted.iter().map(|&at| &self.parameters[at]).collect();
            let deferred = DeferredGradients::new(if may_defer { &tensors } else { &[] });
            device::backward(&loss, &tensors, &mut |index, mut gradient| {
                if let Some(rest) = deferred.take(tensors[index]) {
                    gradient = rest.compute()?.f_add_(&gradient)?;
                }
                delivered[wanted[index]] = true;
                deliver(wanted[index], Some(Gradient::Dense(gradient)))
            })?;
            for &at in wanted.iter().rev() {
                if let Some(product) = deferred.take(&self.parameters[at]) {
                    delivered[at] = true;
                    deliver(at, Some(Gradient::Product(product)))?;
                }
            }
        }
        let mut tables: Vec<_> =
            self.tables.iter().map(|table| table.gradient.lock().unwrap().take()).collect();
        for at in wanted.into_iter().filter(|&at| !delivered[at]) {
            deliver(at, at.checked_sub(first_table).and_then(|table| tables[table].take()))?;
        }
        Ok(Outcome { heads: terms.head_losses()?, observation: None })
    }

    /// Scores the micro-batch, or predicts for it if there are `keys`.
    pub(crate) fn apply(&mut self, batch: &MicroBatch, keys: Option<&[String]>) -> Result<Outcome> {
        let _no_gradients = tch::no_grad_guard();
        let mut heads = Vec::new();
        let mut predictions = None;
        if let Some(keys) = keys {
            predictions = Some(self.predict(batch, keys)?);
        } else {
            heads = Terms::new(self.forward(batch, |model| model.loss(batch))?.heads, batch, false)?
                .head_losses()?;
        }
        let observation = Observation { measurements: batch.measurements.take(), predictions };
        Ok(Outcome { heads, observation: Some(observation) })
    }

    /// Returns the samples with their ids, the columns `keys` and the model's predictions.
    pub(crate) fn predict(&mut self, batch: &MicroBatch, keys: &[String]) -> Result<Samples> {
        let _no_gradients = tch::no_grad_guard();
        batch.with_outputs(keys, self.forward(batch, |model| model.predict(batch))?.0)
    }

    /// Calls the model, and fails if it has written a parameter in place.
    ///
    /// The check comes after the write, and cannot see one through `Tensor::data`, which has its own version counter.
    fn forward<T>(&mut self, batch: &MicroBatch, call: impl FnOnce(&dyn Model) -> Result<T>) -> Result<T> {
        let _span = span("forward");
        self.weights.restore_buffers(&mut self.buffers)?;
        let _autocast = Autocast::to(self.placement.precision.kind(), self.placement.device);
        let versions: Vec<_> = self.parameters.iter().map(device::version).collect();
        *batch.batch_norm_modes.borrow_mut() = self.batch_norm_modes();
        let Position { step, index, .. } = batch.position;
        let key = self.libtorch_key.with(u64::from(batch.is_training())).with(step).with(index as u64);
        let (output, has_drawn) =
            device::intercept(key.bits(), &|one| handle_batch_norm(one, batch), || call(&*self.model));
        let output = output?;
        if has_drawn {
            batch.warn_unless_count_is_fixed(
                "libtorch's dropout and other random numbers follow the micro-batches",
            );
        }
        let changed = self
            .parameters
            .iter()
            .zip(versions)
            .position(|(parameter, before)| device::version(parameter) != before);
        if let Some(at) = changed {
            return Err(Error::user(format!(
                "it changed the parameter {:?} in place, which replicas share; change a copy, or use a buffer",
                self.weights.parameters()[at].name
            )));
        }
        Ok(output)
    }

    fn batch_norm_modes(&self) -> BTreeMap<Option<usize>, BatchNormMode> {
        let modes = self.weights.batch_norm_modes();
        let address = |buffer: usize| Some(self.buffers.tensors()[buffer].data_ptr().addr());
        let layers = modes.buffers.iter().map(|&(buffer, mode)| (address(buffer), mode));
        layers.chain(modes.others.map(|mode| (None, mode))).collect()
    }

    /// Returns the buffers that the last micro-batch changed, each with its index in the weights' list.
    pub(crate) fn changed_buffers(&self) -> Result<Vec<(usize, bytes::Bytes)>> {
        let mut changed = self.weights.changed_buffers(&self.buffers)?;
        // PyTorch's modules count their batches outside `batch_norm`, so a frozen layer's count is dropped here.
        let modes = self.weights.batch_norm_modes();
        changed.retain(|(buffer, _)| !modes.freezes(*buffer));
        Ok(changed)
    }
}
