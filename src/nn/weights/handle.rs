//! The shared state behind [`Weights`], and how it is read and set.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use bytes::Bytes;
use glob::Pattern;
use tch::{Kind, Tensor};

use super::buffers::{Buffer, ReplicaBuffers};
use super::gpu::DeviceWeights;
use super::parameter::Parameter;
use super::piece::Piece;
use super::safetensors::Entry;
use crate::data::Fitted;
use crate::device::{Flat, Floats, all_finite, bytes_of, tensor_from_bytes};
use crate::nn::batch_norm_mode::BatchNormModes;
use crate::nn::hardware::Placement;
use crate::nn::sharded::ShardedTables;
use crate::nn::vars::{Alias, Declared, Meter};
use crate::{Error, Result};

/// A handle to a model's parameters and buffers.
///
/// Training changes them in place, so reading them is an error until its dataflow has finished. With
/// [tables that are sharded](crate::Trainer::shard_tables) over processes, read the run's `model.safetensors` instead.
#[derive(Clone)]
#[doc(alias("state_dict", "parameters"))]
pub struct Weights(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) parameters: Vec<Parameter>,
    pub(super) buffers: Vec<Buffer>,
    /// The memory of all parameters but the embedding tables.
    pub(super) flat: Arc<Flat>,
    /// This is set if the tables are sharded. They then stay on the host.
    pub(super) sharded_tables: Option<Arc<ShardedTables>>,
    /// The copies on GPUs, by worker.
    pub(super) device_copies: Mutex<BTreeMap<usize, DeviceWeights>>,
    pub(super) declared: Declared,
    pub(super) fitted: Arc<Fitted>,
    /// Whether each parameter is frozen in the current phase.
    pub(super) frozen: RwLock<Vec<bool>>,
    /// How the BatchNorm layers train in the current phase.
    pub(super) batch_norm_modes: RwLock<Arc<BatchNormModes>>,
    pub(super) finished: AtomicBool,
}

impl Weights {
    /// Returns a copy of every parameter and buffer, by name.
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
        if self.sharded_tables().is_some_and(|tables| tables.spans_processes()) {
            return Err(Error::user(
                "this process has only its own rows of the sharded tables; read the model.safetensors that a run with --out writes",
            ));
        }
        Ok(())
    }

    /// Returns what the [fit pass](crate::Pipeline::fit) has learnt. It is saved with the tensors.
    pub fn fitted(&self) -> &Arc<Fitted> {
        &self.0.fitted
    }

    /// Lets the user read the weights. Call it once no worker has a step left.
    pub(crate) fn finish(&self) {
        self.0.finished.store(true, Ordering::Release);
    }

    /// Refuses a weight that is not finite. The loss may not show one, since `Dense` skips products with
    /// zero.
    pub(crate) fn check_finite(&self) -> Result<()> {
        let refuse = |index: usize| {
            Err(Error::non_finite(format!("the parameter {:?}", self.parameters()[index].name)))
        };
        for index in 0..self.replicated_parameters().len() {
            if !all_finite(&Floats::new(self.view(index)?)?) {
                return refuse(index);
            }
        }
        self.sharded_tables().map_or(Ok(None), |tables| tables.find_non_finite())?.map_or(Ok(()), refuse)
    }

    /// Like [`tensors`](Self::tensors), but during training. No step may be under way.
    pub(crate) fn tensors_between_steps(&self) -> Result<BTreeMap<String, Tensor>> {
        let tensor = |(name, entry): (_, Entry)| Ok((name, entry.to_tensor()?));
        self.entries(|_| true)?.into_iter().map(tensor).collect()
    }

    /// Returns every tensor, under the `wanted` aliases too. All but the sharded tables are copies.
    pub(super) fn entries(&self, wanted: impl Fn(&Alias) -> bool) -> Result<BTreeMap<String, Entry>> {
        let entry = |kind, shape: &[i64], pieces| Entry { kind, shape: shape.to_vec(), pieces };
        let parameters = self.0.parameters.iter().enumerate().map(|(index, one)| {
            let pieces = match self.sharded_tables().filter(|_| one.table.is_some()) {
                Some(tables) => Piece::of_table(tables, index, None),
                None => vec![bytes_of(&self.view(index)?)?.into()],
            };
            Ok((one.name.clone(), entry(Kind::Float, &one.shape, pieces)))
        });
        let buffers = self.0.buffers.iter();
        let buffers = buffers
            .map(|one| Ok((one.name.clone(), entry(one.kind, &one.shape, vec![Piece::Bytes(one.get())]))));
        let mut entries: BTreeMap<_, _> = parameters.chain(buffers).collect::<Result<_>>()?;
        for Alias { name, original, .. } in self.0.declared.aliases.iter().filter(|alias| wanted(alias)) {
            entries.insert(name.clone(), entries[original].clone());
        }
        Ok(entries)
    }

    pub(crate) fn parameters(&self) -> &[Parameter] {
        &self.0.parameters
    }

    /// Returns all parameters but the embedding tables, which come last.
    pub(crate) fn dense_parameters(&self) -> &[Parameter] {
        &self.parameters()[..self.parameters().len() - self.0.declared.tables.len()]
    }

    /// Returns the parameters that every process holds whole.
    pub(crate) fn replicated_parameters(&self) -> &[Parameter] {
        if self.sharded_tables().is_some() { self.dense_parameters() } else { self.parameters() }
    }

    pub(crate) fn sharded_tables(&self) -> Option<&Arc<ShardedTables>> {
        self.0.sharded_tables.as_ref()
    }

    /// Returns the index among the parameters of the sharded table `name`, if it is one.
    pub(crate) fn sharded_index(&self, name: &str) -> Option<usize> {
        (self.replicated_parameters().len()..self.parameters().len())
            .find(|&at| self.parameters()[at].name == name)
    }

    /// Sets which parameters are frozen. Every worker of the process passes the same list, before a phase's
    /// first step.
    pub(crate) fn freeze(&self, frozen: Vec<bool>) {
        *self.0.frozen.write().unwrap() = frozen;
    }

    pub(in crate::nn) fn frozen(&self) -> Vec<bool> {
        self.0.frozen.read().unwrap().clone()
    }

    /// Every worker of the process passes the same modes, before a phase's first step.
    pub(crate) fn set_batch_norm_modes(&self, modes: Arc<BatchNormModes>) {
        *self.0.batch_norm_modes.write().unwrap() = modes;
    }

    pub(in crate::nn) fn batch_norm_modes(&self) -> Arc<BatchNormModes> {
        self.0.batch_norm_modes.read().unwrap().clone()
    }

    pub(in crate::nn) fn declared(&self) -> &Declared {
        &self.0.declared
    }

    pub(crate) fn is_lora_base(&self, name: &str) -> bool {
        self.0.declared.lora_bases.contains(name)
    }

    pub(crate) fn meters(&self) -> &[Meter] {
        &self.0.declared.meters
    }

    pub(crate) fn flat(&self) -> &Arc<Flat> {
        &self.0.flat
    }

    /// Returns the flat buffer that a parameter lies in.
    pub(crate) fn flat_of(&self, parameter: usize) -> &Flat {
        self.parameters()[parameter].table.as_ref().unwrap_or(self.flat())
    }

    /// Returns the name and shape of every parameter, and then of every buffer.
    pub(crate) fn shapes(&self) -> impl Iterator<Item = (&str, &[i64])> {
        let parameters = self.0.parameters.iter().map(|one| (&one.name[..], &one.shape[..]));
        parameters.chain(self.0.buffers.iter().map(|one| (&one.name[..], &one.shape[..])))
    }

    /// Returns whether `name` is a parameter, a buffer or an alias.
    pub(super) fn has(&self, name: &str) -> bool {
        self.shapes().any(|(known, _)| known == name)
            || self.0.declared.aliases.iter().any(|alias| alias.name == name)
    }

    /// Returns the name of a parameter or a buffer, and then its aliases.
    pub(super) fn names_of<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let aliases = self.0.declared.aliases.iter().filter(move |alias| alias.original == name);
        [name].into_iter().chain(aliases.map(|alias| &alias.name[..]))
    }

    /// Returns whether `pattern` matches the tensor `name`, by that name or by an alias.
    pub(crate) fn matches(&self, pattern: &str, name: &str) -> bool {
        self.names_of(name).any(|name| name_matches(pattern, name))
    }

    pub(crate) fn buffer_names(&self) -> impl Iterator<Item = &str> {
        self.0.buffers.iter().map(|buffer| &buffer.name[..])
    }

    /// Overwrites the parameter or buffer `name` with `value`, which must have its shape.
    pub(super) fn set(&self, name: &str, value: &Tensor) -> Result<()> {
        let value = value.f_detach()?;
        if let Some(index) = self.0.parameters.iter().position(|one| one.name == name) {
            self.on_host(index)?.f_copy_(&value)?;
            for copy in self.0.device_copies.lock().unwrap().values() {
                copy.view(index, &self.parameters()[index])?.f_copy_(&value)?;
            }
        } else if let Some(buffer) = self.0.buffers.iter().find(|one| one.name == name) {
            buffer.set(bytes_of(&value.f_to_kind(buffer.kind)?)?.into());
        }
        Ok(())
    }

    /// Returns a copy of some floats of a parameter. No GPU may have the weights yet.
    pub(crate) fn piece(&self, parameter: usize, floats: Range<usize>) -> Result<Bytes> {
        Ok(bytes_of(&self.piece_on_host(parameter, floats)?)?.into())
    }

    /// Overwrites some floats of a parameter. No GPU may have the weights yet.
    pub(crate) fn set_piece(&self, parameter: usize, floats: Range<usize>, bytes: &[u8]) -> Result<()> {
        let value = tensor_from_bytes(bytes, &[floats.len() as i64], Kind::Float)?;
        Ok(self.piece_on_host(parameter, floats)?.f_copy_(&value)?)
    }

    fn piece_on_host(&self, parameter: usize, floats: Range<usize>) -> Result<Tensor> {
        let start = self.parameters()[parameter].range.start + floats.start;
        self.flat_of(parameter).view(start, &[floats.len() as i64])
    }

    pub(crate) fn buffers(&self) -> impl Iterator<Item = Bytes> {
        self.0.buffers.iter().map(Buffer::get)
    }

    pub(crate) fn set_buffer(&self, index: usize, value: Bytes) {
        self.0.buffers[index].set(value);
    }

    pub(in crate::nn) fn restore_buffers(&self, replica: &mut ReplicaBuffers) -> Result<()> {
        replica.restore(&self.0.buffers)
    }

    pub(in crate::nn) fn changed_buffers(&self, replica: &ReplicaBuffers) -> Result<Vec<(usize, Bytes)>> {
        replica.changed(&self.0.buffers)
    }

    /// Returns the worker's copy on its GPU, or `None` on the CPU. The first call makes the copy, so every
    /// worker must call it before the first step.
    pub(crate) fn on_device(
        &self,
        Placement { worker, device, .. }: Placement,
    ) -> Result<Option<DeviceWeights>> {
        let mut copies = self.0.device_copies.lock().unwrap();
        if device.is_cuda() && !copies.contains_key(&worker) {
            copies.insert(worker, DeviceWeights::new(self.flat(), self.replicated_parameters(), device)?);
        }
        Ok(copies.get(&worker).map(DeviceWeights::handle))
    }

    /// Returns the parameter's current values, from a GPU if there is a copy on one.
    fn view(&self, index: usize) -> Result<Tensor> {
        let copies = self.0.device_copies.lock().unwrap();
        copies
            .values()
            .next()
            .map_or_else(|| self.on_host(index), |copy| copy.view(index, &self.parameters()[index]))
    }

    pub(super) fn on_host(&self, index: usize) -> Result<Tensor> {
        let Parameter { range, shape, .. } = &self.parameters()[index];
        self.flat_of(index).view(range.start, shape)
    }
}

/// Returns whether `pattern` is a tensor's name, or a glob pattern that covers it.
pub(crate) fn name_matches(pattern: &str, name: &str) -> bool {
    pattern == name || Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(name))
}

pub(in crate::nn) fn matches_any<'a>(
    patterns: &[String],
    names: impl IntoIterator<Item = &'a String>,
) -> bool {
    names.into_iter().any(|name| patterns.iter().any(|pattern| name_matches(pattern, name)))
}

impl fmt::Debug for Weights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.shapes()).finish()
    }
}
