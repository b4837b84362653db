//! Creates the weights from one build of the model, and binds each further build to them.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, RwLock};

use rayon::prelude::*;
use tch::{Device, Kind, Tensor, nn};

use super::buffers::{Buffer, ReplicaBuffers};
use super::handle::{Shared, Weights};
use super::parameter::Parameter;
use crate::cluster::ProcessGroup;
use crate::device::{ALIGNMENT, Flat, share_memory};
use crate::nn::factory::Factory;
use crate::nn::hardware::Placement;
use crate::nn::sharded::ShardedTables;
use crate::nn::vars::{Alias, Table};
use crate::{Error, Result};

/// A shard of the flat buffer has about this many floats. It is one message, and fits a core's own cache.
const SHARD_FLOATS: usize = 1 << 16;

impl Weights {
    /// Builds the model once for its initial values, and cuts them into equal shards for `workers`. The
    /// tables are zero until they are [drawn](Self::draw_tables) or loaded. With a `table_group`, they are sharded over it.
    pub(crate) fn new(factory: &Factory, workers: usize, table_group: Option<ProcessGroup>) -> Result<Self> {
        let (_, store, declared) = factory.build(Device::Cpu, None)?;
        let (named_parameters, named_buffers) = variables(&store)?;
        let mut parameters = Vec::new();
        let mut len = 0_usize;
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
        let held = table_group.as_ref().map_or(0..workers, ProcessGroup::local_ranks);
        for table in &declared.tables {
            if parameters.iter().any(|other| other.name == table.name) {
                return Err(duplicate_name(&table.name));
            }
            parameters.push(allocate(table, workers, held.clone())?);
        }
        if parameters.is_empty() {
            return Err(Error::user(
                "it has no parameters; declare its layers on the `Vars` that it is given",
            ));
        }
        let buffers = named_buffers.iter().map(|(name, tensor)| Buffer::new(name, tensor));
        let shards =
            if len == 0 { 0 } else { ((len / workers + SHARD_FLOATS / 2) / SHARD_FLOATS).max(1) * workers };
        let table_group = table_group.filter(|_| !declared.tables.is_empty());
        let weights = Self(Arc::new(Shared {
            sharded_tables: table_group.map(|group| shard_tables(group, &parameters, &declared.tables)),
            parameters,
            buffers: buffers.collect::<Result<_>>()?,
            flat: Arc::new(Flat::new(len, shards, ALIGNMENT, 0..shards)?),
            device_copies: Mutex::default(),
            declared,
            fitted: factory.fitted.clone(),
            frozen: RwLock::default(),
            batch_norm_modes: RwLock::default(),
            finished: AtomicBool::new(false),
        }));
        weights.check_aliases()?;
        for (name, tensor) in &named_parameters {
            weights.set(name, tensor)?;
        }
        Ok(weights)
    }

    fn check_aliases(&self) -> Result<()> {
        let is_known = |name: &str| self.shapes().any(|(known, _)| known == name);
        match self.0.declared.aliases.iter().find(|alias| is_known(&alias.name) || !is_known(&alias.original))
        {
            Some(Alias { name: alias, original, .. }) => Err(Error::user(format!(
                "{alias:?} cannot be an alias of {original:?}; give a new name, and the full name of a tensor"
            ))),
            None => Ok(()),
        }
    }

    /// Gives the `wanted` tables their initial values. Each row has a generator of its own.
    pub(crate) fn draw_tables(&self, wanted: impl Fn(&str) -> bool) {
        let flats = self.parameters().iter().filter_map(|parameter| parameter.table.as_ref());
        for (table, flat) in self.0.declared.tables.iter().zip(flats).filter(|(table, _)| wanted(&table.name))
        {
            let width = table.shape[1] as usize;
            for (shard, _) in flat.parts(flat.held()) {
                let first = flat.range(shard).start / width;
                flat.write(shard, |floats| {
                    floats.par_chunks_mut(width).enumerate().for_each(|(at, row)| {
                        table.init.fill(&table.shape, table.key.with((first + at) as u64).rng(), row);
                    });
                });
            }
        }
    }

    /// Makes the parameters in `store` views of these weights, and links `tables`. Returns the parameters,
    /// with each table's anchor, and the buffers.
    pub(in crate::nn) fn bind(
        &self,
        store: &nn::VarStore,
        tables: &[Arc<Table>],
        placement: Placement,
    ) -> Result<(Vec<Tensor>, ReplicaBuffers)> {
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
        let on_device = self.on_device(placement)?;
        for (index, (_, tensor)) in parameters.iter_mut().enumerate() {
            let view = on_device
                .as_ref()
                .map_or_else(|| self.on_host(index), |copy| copy.view(index, &self.parameters()[index]));
            share_memory(tensor, &view?)?;
        }
        for table in tables {
            *table.device_weights.lock().unwrap() = on_device
                .as_ref()
                .and_then(|copy| copy.tables.get(&parameters.len()))
                .map(Tensor::shallow_clone);
            if let Some(sharded) = self.sharded_tables() {
                let _ = table.sharded.set((sharded.clone(), parameters.len()));
            }
            let host_weights = self.parameters()[parameters.len()].table.clone();
            let _ =
                table.host_weights.set(host_weights.expect("the shapes have matched, so this is a table"));
            parameters.push((table.name.clone(), table.anchor.lock().unwrap().shallow_clone()));
        }
        for (_, tensor) in &mut buffers {
            let own = tensor.f_detach()?.f_to_device(placement.device)?.f_contiguous()?;
            tensor.f_set_data(&own)?;
        }
        let tensors = |named: Named| named.into_iter().map(|(_, tensor)| tensor).collect();
        Ok((tensors(parameters), ReplicaBuffers::new(tensors(buffers))))
    }
}

fn shard_tables(group: ProcessGroup, parameters: &[Parameter], tables: &[Arc<Table>]) -> Arc<ShardedTables> {
    let held = parameters
        .iter()
        .enumerate()
        .filter_map(|(at, one)| Some((at, one.table.clone()?, one.shape[1] as usize)));
    let sharded = ShardedTables::new(group, held);
    for (at, table) in (parameters.len() - tables.len()..).zip(tables) {
        table.id_source.get().into_iter().for_each(|source| sharded.add_source(at, source.clone()));
    }
    Arc::new(sharded)
}

/// Allocates a table's flat buffer, with a shard of whole rows for each worker. Only the `held` get memory.
fn allocate(
    Table { name, shape: [rows, width], .. }: &Table,
    workers: usize,
    held: Range<usize>,
) -> Result<Parameter> {
    let len = (rows * width) as usize;
    let flat = Flat::new(len, workers, *width as usize, held).map_err(|_| {
        Error::settings(format!(
            "the table {name:?} of {rows} × {width} does not fit in memory; make it smaller, or give --shard-tables and more processes"
        ))
    })?;
    Ok(Parameter {
        name: name.clone(),
        shape: vec![*rows, *width],
        range: 0..len,
        table: Some(Arc::new(flat)),
    })
}

type Named = Vec<(String, Tensor)>;

/// Returns the parameters in the order they were declared, and the buffers by name.
fn variables(store: &nn::VarStore) -> Result<(Named, Named)> {
    let mut named: BTreeMap<_, _> = store.variables().into_iter().collect();
    // tch renames a second `x` to `x__N` silently.
    let names: HashSet<_> = named.keys().map(String::as_str).collect();
    let renamed = names.iter().filter_map(|name| name.rsplit_once("__"));
    let mut renamed =
        renamed.filter(|(stem, number)| names.contains(stem) && number.parse::<usize>().is_ok());
    if let Some((name, _)) = renamed.next() {
        return Err(duplicate_name(name));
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

fn duplicate_name(name: &str) -> Error {
    Error::user(format!("two parameters are called {name:?}; give each layer its own name"))
}
