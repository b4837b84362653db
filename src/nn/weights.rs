//! A process's one copy of the model's state: parameters in a flat buffer, each embedding table in
//! one of its own, and buffers as bytes.
//!
//! On GPUs each worker has a [`Resident`] copy of the parameters, and the host's is only where they start.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use bytes::Bytes;
use rayon::prelude::*;
use tch::{Device, Kind, Tensor, nn};

use super::embedding::Table;
use super::resident::{read_buffers, write_buffers};
use super::vars::Declared;
use super::{Entry, Factory, Meter, Resident, Seat};
use crate::data::Fitted;
use crate::device::{
    ALIGNMENT, Flat, Floats, all_finite, bytes_of, overwrite, share_memory, tensor_from_bytes,
};

use crate::{Error, Result};

/// The most floats in a piece of the flat buffer. A piece is one message, and fits a core's own cache.
const PIECE: usize = 1 << 16;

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
    residents: Mutex<BTreeMap<usize, Resident>>,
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

struct Buffer {
    name: String,
    shape: Vec<i64>,
    kind: Kind,
    value: RwLock<Bytes>,
}

impl Weights {
    /// Builds the model once for its initial values, and cuts them into equal pieces for `workers`. The tables
    /// are zero until they are [drawn](Self::draw_tables) or loaded.
    pub(crate) fn new(factory: &Factory, workers: usize) -> Result<Self> {
        let (_, store, declared) = factory.build(Device::Cpu)?;
        let (named_parameters, named_buffers) = variables(&store)?;
        let (mut parameters, mut len) = (Vec::new(), 0_usize);
        for (name, tensor) in &named_parameters {
            let start = len.next_multiple_of(ALIGNMENT);
            len = start + tensor.numel();
            parameters.push(Parameter {
                name: name.clone(),
                shape: tensor.size(),
                range: start..len,
                table: None,
            });
        }
        for Table { name, shape: [rows, width], .. } in declared.tables.iter().map(|table| &**table) {
            if parameters.iter().any(|other| other.name == *name) {
                return Err(twice(name));
            }
            let len = (rows * width) as usize;
            let too_large = |_| {
                Error::settings(format!(
                    "the table {name:?} of {rows} × {width} does not fit in memory; make it smaller"
                ))
            };
            let table = Some(Flat::new(len, workers, *width as usize).map_err(too_large)?);
            parameters.push(Parameter {
                name: name.clone(),
                shape: vec![*rows, *width],
                range: 0..len,
                table,
            });
        }
        if parameters.is_empty() {
            return Err(Error::user(
                "it has no parameters; declare its layers on the `Vars` that it is given",
            ));
        }
        let buffers = named_buffers.iter().map(|(name, tensor)| {
            let value = RwLock::new(bytes_of(tensor)?.into());
            Ok(Buffer { name: name.clone(), shape: tensor.size(), kind: tensor.f_kind()?, value })
        });
        let buffers = buffers.collect::<Result<_>>()?;
        let weights = Self(Arc::new(Shared {
            parameters,
            buffers,
            flat: Arc::new(Flat::new(len, len.div_ceil(PIECE).next_multiple_of(workers), ALIGNMENT)?),
            residents: Mutex::default(),
            declared,
            fitted: factory.fitted.clone(),
            frozen: RwLock::default(),
            finished: AtomicBool::new(false),
        }));
        let is_known = |name: &str| weights.shapes().any(|(known, _)| known == name);
        if let Some((alias, original)) =
            weights.0.declared.aliases.iter().find(|(alias, original)| is_known(alias) || !is_known(original))
        {
            return Err(Error::user(format!(
                "{alias:?} cannot be an alias of {original:?}; give a new name, and the full name of a tensor"
            )));
        }
        for (name, tensor) in &named_parameters {
            weights.set(name, tensor)?;
        }
        Ok(weights)
    }

    /// Gives the `wanted` tables their initial values. Each row has a generator of its own.
    pub(crate) fn draw_tables(&self, wanted: impl Fn(&str) -> bool) {
        let flats = self.parameters().iter().filter_map(|parameter| parameter.table.as_ref());
        for (table, flat) in self.0.declared.tables.iter().zip(flats).filter(|(table, _)| wanted(&table.name))
        {
            let width = table.shape[1] as usize;
            for piece in 0..flat.pieces() {
                let first = flat.range(piece).start / width;
                flat.write(piece, |floats| {
                    floats.par_chunks_mut(width).enumerate().for_each(|(at, row)| {
                        table.init.fill(&table.shape, table.key.with((first + at) as u64).rng(), row);
                    });
                });
            }
        }
    }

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
        let buffers = self.0.buffers.iter().map(|one| {
            Ok((one.name.clone(), entry(one.kind, &one.shape, one.value.read().unwrap().clone())))
        });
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
            *buffer.value.write().unwrap() = bytes_of(&value.f_to_kind(buffer.kind)?)?.into();
        }
        Ok(())
    }

    pub(crate) fn set_buffer(&self, index: usize, value: Bytes) {
        *self.0.buffers[index].value.write().unwrap() = value;
    }

    /// `None` on the CPU. Every worker must have asked once before the first step.
    pub(crate) fn resident(&self, Seat { worker, device, .. }: Seat) -> Result<Option<Resident>> {
        let mut residents = self.0.residents.lock().unwrap();
        if device.is_cuda() && !residents.contains_key(&worker) {
            residents.insert(worker, Resident::new(self.flat(), self.parameters(), device)?);
        }
        Ok(residents.get(&worker).map(Resident::handle))
    }

    /// Makes the parameters in `store` views of these, and links `tables`. Returns the parameters,
    /// with each table's anchor, and the buffers.
    pub(super) fn bind(
        &self,
        store: &nn::VarStore,
        tables: &[Arc<Table>],
        seat: Seat,
    ) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
        fn shaped(named: &Named) -> impl Iterator<Item = (&str, Vec<i64>)> {
            named.iter().map(|(name, tensor)| (&name[..], tensor.size()))
        }
        let (mut parameters, mut buffers) = variables(store)?;
        let found = shaped(&parameters)
            .chain(tables.iter().map(|table| (&table.name[..], table.shape.to_vec())))
            .chain(shaped(&buffers));
        if !found.eq(self.shapes().map(|(name, shape)| (name, shape.to_vec()))) {
            return Err(Error::user("two builds have different parameters; build the same model every time"));
        }
        let resident = self.resident(seat)?;
        for (index, (_, tensor)) in parameters.iter_mut().enumerate() {
            let view = resident
                .as_ref()
                .map_or_else(|| self.on_host(index), |copy| copy.view(index, &self.parameters()[index]));
            share_memory(tensor, &view?)?;
        }
        for table in tables {
            *table.resident.lock().unwrap() =
                resident.as_ref().map(|copy| copy.tables[&parameters.len()].shallow_clone());
            let _ = table.weights.set((self.clone(), parameters.len()));
            parameters.push((table.name.clone(), table.anchor.lock().unwrap().shallow_clone()));
        }
        for (_, tensor) in &mut buffers {
            let own = tensor.f_detach()?.f_to_device(seat.device)?.f_contiguous()?;
            tensor.f_set_data(&own)?;
        }
        let tensors = |named: Named| named.into_iter().map(|(_, tensor)| tensor).collect();
        Ok((tensors(parameters), tensors(buffers)))
    }

    pub(super) fn restore_buffers(&self, tensors: &mut [Tensor]) -> Result<()> {
        if on_gpu(tensors) {
            let values: Vec<_> =
                self.0.buffers.iter().map(|buffer| buffer.value.read().unwrap().clone()).collect();
            return write_buffers(tensors, &values)
                .map_err(|error| error.within("a buffer must keep its shape"));
        }
        for (tensor, buffer) in tensors.iter_mut().zip(&self.0.buffers) {
            overwrite(tensor, &buffer.value.read().unwrap())
                .map_err(|error| error.within(format!("the buffer {:?} must keep its shape", buffer.name)))?;
        }
        Ok(())
    }

    pub(super) fn changed_buffers(&self, tensors: &[Tensor]) -> Result<Vec<(usize, Bytes)>> {
        let on_host = || tensors.iter().map(|tensor| bytes_of(tensor).map(Bytes::from)).collect();
        let values = if on_gpu(tensors) { read_buffers(tensors) } else { on_host() }?;
        let is_new =
            |(index, value): &(usize, Bytes)| *value != *self.0.buffers[*index].value.read().unwrap();
        Ok(values.into_iter().enumerate().filter(is_new).collect())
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

fn on_gpu(tensors: &[Tensor]) -> bool {
    tensors.first().is_some_and(|tensor| tensor.device().is_cuda())
}

impl fmt::Debug for Weights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.shapes()).finish()
    }
}

type Named = Vec<(String, Tensor)>;

/// The parameters in the order they were declared, and the buffers by name.
fn variables(store: &nn::VarStore) -> Result<(Named, Named)> {
    let mut named: BTreeMap<_, _> = store.variables().into_iter().collect();
    // tch renames a second `x` to `x__N` without a word.
    let names: HashSet<_> = named.keys().map(String::as_str).collect();
    let renamed = names.iter().filter_map(|name| name.rsplit_once("__"));
    let mut renamed =
        renamed.filter(|(stem, number)| names.contains(stem) && number.parse::<usize>().is_ok());
    if let Some((name, _)) = renamed.next() {
        return Err(twice(name));
    }

    let mut parameters = Vec::new();
    for tensor in store.trainable_variables() {
        let same = |other: &Tensor| other.data_ptr() == tensor.data_ptr() && other.size() == tensor.size();
        let name = named.iter().find(|(_, other)| same(other)).map(|(name, _)| name.clone());
        let Some((name, _)) = name.and_then(|name| named.remove_entry(&name)) else { continue };
        if tensor.f_kind()? != Kind::Float {
            return Err(Error::user(format!("the parameter {name:?} is {:?}; make it Float", tensor.kind())));
        }
        parameters.push((name, tensor));
    }
    Ok((parameters, named.into_iter().collect()))
}

fn twice(name: &str) -> Error {
    Error::user(format!("two parameters are called {name:?}; give each layer its own name"))
}
