//! A process's one copy of the model's state: parameters in a flat buffer, each embedding table in
//! one of its own, and buffers as bytes.
//!
//! On GPUs each worker has a [`DeviceWeights`] copy of the parameters, and the host's is only where they start.

mod buffers;
mod building;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use tch::{Kind, Tensor};

use self::buffers::Buffer;
use super::vars::Declared;
use super::{DeviceWeights, Entry, Meter, Placement};
use crate::data::Fitted;
use crate::device::{Flat, Floats, all_finite, bytes_of, tensor_from_bytes};
use crate::{Error, Result};

/// A handle to a model's parameters and buffers.
///
/// Training changes them in place, so reading them is an error until its dataflow has finished.
#[derive(Clone)]
pub struct Weights(Arc<Shared>);

struct Shared {
    parameters: Vec<Parameter>,
    buffers: Vec<Buffer>,
    flat: Arc<Flat>,
    /// By worker.
    residents: Mutex<BTreeMap<usize, DeviceWeights>>,
    declared: Declared,
    fitted: Arc<Fitted>,
    /// For each parameter.
    frozen: RwLock<Vec<bool>>,
    finished: AtomicBool,
}

pub(crate) struct Parameter {
    pub(crate) name: String,
    pub(crate) shape: Vec<i64>,
    /// Its place in its flat buffer.
    pub(crate) range: Range<usize>,
    /// The buffer of an embedding table, with a piece of whole rows for each worker. Tables come after all other parameters.
    pub(crate) table: Option<Flat>,
}

impl Weights {
    /// A copy of every parameter and buffer, by name.
    pub fn tensors(&self) -> Result<BTreeMap<String, Tensor>> {
        self.check_finished()?;
        self.tensors_between_steps()
    }

    pub(super) fn check_finished(&self) -> Result<()> {
        if !self.0.finished.load(Ordering::Acquire) {
            return Err(Error::user(
                "the weights are still being trained; read them when the dataflow has finished",
            ));
        }
        Ok(())
    }

    /// What the [fit pass](crate::Pipeline::fit) has learnt. It is saved with the tensors.
    pub fn fitted(&self) -> &Arc<Fitted> {
        &self.0.fitted
    }

    /// No step is left, on any worker.
    pub(crate) fn finish(&self) {
        self.0.finished.store(true, Ordering::Release);
    }

    /// A product that skips zeros can hide such a weight from the loss.
    pub(crate) fn check_finite(&self) -> Result<()> {
        for (index, parameter) in self.parameters().iter().enumerate() {
            if !all_finite(&Floats::new(self.view(index)?)?) {
                return Err(Error::non_finite(format!("the parameter {:?}", parameter.name)));
            }
        }
        Ok(())
    }

    pub(crate) fn tensors_between_steps(&self) -> Result<BTreeMap<String, Tensor>> {
        let tensor =
            |(name, one): (_, Entry)| Ok((name, tensor_from_bytes(&one.pieces[0], &one.shape, one.kind)?));
        self.entries()?.into_iter().map(tensor).collect()
    }

    /// A copy of every tensor, each in one piece.
    pub(super) fn entries(&self) -> Result<BTreeMap<String, Entry>> {
        let entry = |kind, shape: &[i64], bytes| Entry { kind, shape: shape.to_vec(), pieces: vec![bytes] };
        let parameters = self.0.parameters.iter().enumerate().map(|(index, one)| {
            Ok((one.name.clone(), entry(Kind::Float, &one.shape, bytes_of(&self.view(index)?)?.into())))
        });
        let buffers =
            self.0.buffers.iter().map(|one| Ok((one.name.clone(), entry(one.kind, &one.shape, one.get()))));
        let mut entries: BTreeMap<_, _> = parameters.chain(buffers).collect::<Result<_>>()?;
        for (alias, original) in &self.0.declared.aliases {
            entries.insert(alias.clone(), entries[original].clone());
        }
        Ok(entries)
    }

    pub(crate) fn parameters(&self) -> &[Parameter] {
        &self.0.parameters
    }

    /// Every worker of the process says the same, before a phase's first step.
    pub(crate) fn freeze(&self, frozen: Vec<bool>) {
        *self.0.frozen.write().unwrap() = frozen;
    }

    pub(super) fn frozen(&self) -> Vec<bool> {
        self.0.frozen.read().unwrap().clone()
    }

    pub(crate) fn meters(&self) -> &[Meter] {
        &self.0.declared.meters
    }

    pub(crate) fn flat(&self) -> &Arc<Flat> {
        &self.0.flat
    }

    /// The buffer that a parameter lies in.
    pub(crate) fn flat_of(&self, parameter: usize) -> &Flat {
        self.parameters()[parameter].table.as_ref().unwrap_or(self.flat())
    }

    /// The name and shape of every parameter, and then of every buffer.
    pub(crate) fn shapes(&self) -> impl Iterator<Item = (&str, &[i64])> {
        let parameters = self.0.parameters.iter().map(|one| (&one.name[..], &one.shape[..]));
        parameters.chain(self.0.buffers.iter().map(|one| (&one.name[..], &one.shape[..])))
    }

    /// As a parameter, a buffer or an alias.
    pub(super) fn has(&self, name: &str) -> bool {
        self.shapes().any(|(known, _)| known == name)
            || self.0.declared.aliases.iter().any(|(alias, _)| alias == name)
    }

    /// Gives the parameter or buffer `name` a value of its own shape.
    pub(super) fn set(&self, name: &str, value: &Tensor) -> Result<()> {
        let value = value.f_detach()?;
        if let Some(index) = self.0.parameters.iter().position(|one| one.name == name) {
            self.on_host(index)?.f_copy_(&value)?;
            for resident in self.0.residents.lock().unwrap().values() {
                resident.view(index, &self.parameters()[index])?.f_copy_(&value)?;
            }
        } else if let Some(buffer) = self.0.buffers.iter().find(|one| one.name == name) {
            buffer.set(bytes_of(&value.f_to_kind(buffer.kind)?)?.into());
        }
        Ok(())
    }

    /// `None` on the CPU. Every worker must have asked once before the first step.
    pub(crate) fn on_device(
        &self,
        Placement { worker, device, .. }: Placement,
    ) -> Result<Option<DeviceWeights>> {
        let mut residents = self.0.residents.lock().unwrap();
        if device.is_cuda() && !residents.contains_key(&worker) {
            residents.insert(worker, DeviceWeights::new(self.flat(), self.parameters(), device)?);
        }
        Ok(residents.get(&worker).map(DeviceWeights::handle))
    }

    /// The parameter as it is now.
    fn view(&self, index: usize) -> Result<Tensor> {
        let residents = self.0.residents.lock().unwrap();
        residents
            .values()
            .next()
            .map_or_else(|| self.on_host(index), |copy| copy.view(index, &self.parameters()[index]))
    }

    fn on_host(&self, index: usize) -> Result<Tensor> {
        let Parameter { range, shape, .. } = &self.parameters()[index];
        self.flat_of(index).view(range.start, shape)
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.shapes()).finish()
    }
}
