//! Embedding tables, whose gradients are only the rows that were looked up.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use tch::{Device, Kind, Tensor};

use super::bags::Bags;
use crate::device::{Flat, Floats, attach_backward, fill_floats, upload};
use crate::nn::gradient::{Gradient, Rows};
use crate::nn::micro_batch::MicroBatch;
use crate::nn::sharded::{FetchedRows, IdSource};
use crate::nn::vars::{Init, Table, Vars};
use crate::{Error, Result, Samples};

/// A table of vectors, saved as `weight` of shape `[rows, width]` like that of `torch.nn.Embedding`.
///
/// A process has one copy of it, or [a part](crate::Trainer::shard_tables), and a step exchanges and updates only the
/// rows that it has looked up. The other rows keep their weights and their optimizer state, so momentum and weight decay
/// act on a row only in the steps that use it.
///
/// ```
/// use epochflow::prelude::*;
///
/// fn ratings(vars: &Vars) -> Result<impl Model + use<>> {
///     let users = Embedding::new(vars / "users", 1_000_000, 16, Init::Normal(0.1))?;
///     let films = Embedding::new(vars / "films", 50_000, 16, Init::Normal(0.1))?;
///     Ok(move |batch: &MicroBatch| {
///         let both = users.forward(&batch.tensor("user")?, batch)? * films.forward(&batch.tensor("film")?, batch)?;
///         Loss::mse(&both.sum_dim_intlist(1, true, None), &batch.floats("stars", 1)?)
///     })
/// }
/// ```
#[doc(alias = "EmbeddingBag")]
pub struct Embedding {
    name: String,
    shape: [i64; 2],
    storage: Storage,
}

enum Storage {
    Sparse(Arc<Table>),
    Dense(Tensor),
}

impl Embedding {
    /// Creates a table for the ids from 0 to `rows - 1`.
    pub fn new(vars: Vars, rows: i64, width: i64, init: Init) -> Result<Self> {
        let name = Self::checked_name(&vars, rows, width)?;
        let table = Arc::new(Table {
            key: vars.key_of(&name),
            name: name.clone(),
            shape: [rows, width],
            init,
            host_weights: OnceLock::new(),
            sharded: OnceLock::new(),
            id_source: OnceLock::new(),
            device_weights: Mutex::default(),
            anchor: Mutex::new(Tensor::f_zeros([], (Kind::Float, vars.device()))?.f_set_requires_grad(true)?),
            gradient: Mutex::default(),
        });
        vars.declare_table(table.clone());
        Ok(Self { name, shape: [rows, width], storage: Storage::Sparse(table) })
    }

    /// Creates a table that is an ordinary parameter, as `torch.nn.Embedding` is by default. Every step exchanges
    /// and updates all its rows, and an output layer can be [tied](super::Dense::tied) to it.
    pub fn dense(vars: Vars, rows: i64, width: i64, init: Init) -> Result<Self> {
        let name = Self::checked_name(&vars, rows, width)?;
        Ok(Self {
            name,
            shape: [rows, width],
            storage: Storage::Dense(vars.parameter("weight", &[rows, width], init)),
        })
    }

    /// Tells a sharded table which ids it will be given, so that it can fetch their rows ahead. Tables that get the
    /// same ids give the same `name`.
    pub(crate) fn with_id_source(
        self,
        name: String,
        bags: impl Fn(&Samples) -> Result<Bags> + Send + Sync + 'static,
    ) -> Self {
        if let Storage::Sparse(table) = &self.storage {
            // The model will get any error when it computes the ids itself.
            let ids = Arc::new(move |samples: &Samples| Some(bags(samples).ok()?.ids().to_vec()));
            let _ = table.id_source.set(IdSource { name, ids });
        }
        self
    }

    /// Returns the full name and the parameter of a dense table.
    pub(super) fn dense_weight(&self) -> Result<(&str, &Tensor)> {
        match &self.storage {
            Storage::Dense(weight) => Ok((&self.name, weight)),
            Storage::Sparse(_) => Err(Error::user(format!(
                "the table {:?} has sparse gradients, so no layer can share it; make it with Embedding::dense",
                self.name
            ))),
        }
    }

    fn checked_name(vars: &Vars, rows: i64, width: i64) -> Result<String> {
        let name = vars.path().path("weight");
        if !(1..=u32::MAX.into()).contains(&rows) || !(1..=1 << 20).contains(&width) {
            return Err(Error::settings(format!(
                "the table {name:?} has {rows} rows of {width}; choose from 1 to {} rows of 1 to {}",
                u32::MAX,
                1 << 20
            )));
        }
        Ok(name)
    }

    /// Maps whole numbers of any shape to `[..., width]`.
    ///
    /// The host needs the ids, so it waits for the device if they are on a GPU. [`Bags`] are on the host
    /// already.
    pub fn forward(&self, ids: &Tensor, batch: &MicroBatch) -> Result<Tensor> {
        if ids.f_is_floating_point()? {
            return Err(Error::user(format!(
                "the table {:?} got {:?} ids; give whole numbers",
                self.name,
                ids.kind()
            )));
        }
        let mut shape = ids.size();
        let flat =
            Vec::<i64>::try_from(ids.f_to_device(Device::Cpu)?.f_to_kind(Kind::Int64)?.f_reshape([-1])?)?;
        let per_sample = (shape.first() == Some(&(batch.len() as i64))).then(|| flat.len() / batch.len());
        let vectors = self.combine(flat.into_iter().map(|id| [id]).collect(), false, batch, per_sample)?;
        shape.push(self.shape[1]);
        Ok(vectors.f_view(&shape[..])?)
    }

    /// Returns the sum of each list's vectors, as `[lists, width]`.
    pub fn sum(&self, bags: &Bags, batch: &MicroBatch) -> Result<Tensor> {
        self.combine(bags.clone(), false, batch, (bags.lists().len() == batch.len()).then_some(1))
    }

    /// Returns the mean of each list's vectors, as `[lists, width]`. The mean of an empty list is zero.
    pub fn mean(&self, bags: &Bags, batch: &MicroBatch) -> Result<Tensor> {
        self.combine(bags.clone(), true, batch, (bags.lists().len() == batch.len()).then_some(1))
    }

    /// Sums or averages each list's vectors. `per_sample` is how many lists each sample has, if that is
    /// known.
    fn combine(
        &self,
        bags: Bags,
        averages: bool,
        batch: &MicroBatch,
        per_sample: Option<usize>,
    ) -> Result<Tensor> {
        let Self { name, shape: [rows, width], storage } = self;
        let outside =
            |(at, list): (usize, &[i64])| Some((at, *list.iter().find(|id| !(0..*rows).contains(id))?));
        if let Some((at, id)) = bags.lists().enumerate().find_map(outside) {
            let problem = format!("the table {name:?} has no row {id}; give ids from 0 to {}", rows - 1);
            return Err(
                per_sample.map_or_else(|| Error::user(&problem), |count| batch.error(at / count, &problem))
            );
        }
        let scale = move |list: &[i64]| if averages { (list.len().max(1) as f32).recip() } else { 1.0 };
        let table = match storage {
            Storage::Sparse(table) => table.clone(),
            Storage::Dense(weight) => return Lookups::new(&bags, scale, weight.device())?.combine(weight),
        };
        let weights = table
            .host_weights
            .get()
            .ok_or_else(|| Error::user(format!("the table {name:?} is another model's")))?;
        if let Some(on_device) = &*table.device_weights.lock().unwrap() {
            return combine_on_gpu(&table, on_device, Lookups::new(&bags, scale, on_device.device())?);
        }
        let width = *width as usize;
        let fetched = match table.sharded.get() {
            Some((tables, index)) => batch.wait_for_peers(|| tables.fetch(*index, bags.ids(), batch))?,
            None => FetchedRows::default(),
        };
        let output = upload(sum_by_list(&bags, weights, &fetched, width, scale)?, batch.device())?;
        let anchor = table.anchor.lock().unwrap().shallow_clone();
        attach_backward(output, &[&anchor], move |gradient| {
            let rows = sum_by_id(&bags, &Floats::new(gradient.shallow_clone())?, width, scale);
            let mut total = table.gradient.lock().unwrap();
            *total = Some(Gradient::Rows(match total.take() {
                Some(Gradient::Rows(earlier)) => earlier.borrowed().plus(rows.borrowed()),
                _ => rows,
            }));
            Ok(Vec::new())
        })
    }
}

/// Bags as the tensors that libtorch's `embedding_bag` takes.
struct Lookups {
    host_ids: Vec<i64>,
    ids: Tensor,
    /// The list of each id.
    lists: Tensor,
    /// Where each list starts among the ids.
    starts: Tensor,
    scales: Tensor,
}

impl Lookups {
    fn new(bags: &Bags, scale: impl Fn(&[i64]) -> f32, device: Device) -> Result<Self> {
        let mut host_ids = Vec::new();
        let mut lists = Vec::new();
        let mut scales = Vec::new();
        let mut starts = Vec::with_capacity(bags.lists().len());
        for (at, list) in bags.lists().enumerate() {
            starts.push(host_ids.len() as i64);
            host_ids.extend_from_slice(list);
            lists.resize(host_ids.len(), at as i64);
            scales.resize(host_ids.len(), scale(list));
        }
        let parts = [&host_ids[..], &lists, &starts];
        let numbers = upload(Tensor::f_from_slice(&parts.concat())?, device)?;
        let parts = numbers.f_split_with_sizes(parts.map(|part| part.len() as i64), 0)?;
        let [ids, lists, starts] = parts.try_into().expect("three parts were joined");
        Ok(Self { host_ids, ids, lists, starts, scales: upload(Tensor::f_from_slice(&scales)?, device)? })
    }

    fn combine(&self, weight: &Tensor) -> Result<Tensor> {
        Ok(Tensor::f_embedding_bag(
            weight,
            &self.ids,
            &self.starts,
            false,
            0,
            false,
            Some(&self.scales),
            false,
        )?
        .0)
    }
}

fn combine_on_gpu(table: &Arc<Table>, on_device: &Tensor, lookups: Lookups) -> Result<Tensor> {
    let own = table.clone();
    attach_backward(lookups.combine(on_device)?, &[&table.anchor.lock().unwrap()], move |gradient| {
        let rows = gradient.f_index_select(0, &lookups.lists)?.f_mul_(&lookups.scales.f_unsqueeze(1)?)?;
        if let Gradient::Lookups(uses) =
            own.gradient.lock().unwrap().get_or_insert(Gradient::Lookups(Vec::new()))
        {
            uses.push((lookups.host_ids.iter().map(|&id| id as u32).collect(), rows));
        }
        Ok(Vec::new())
    })
}

#[inline]
fn add(total: &mut [f32], part: &[f32], scale: f32) {
    total.iter_mut().zip(part).for_each(|(total, part)| *total += scale * part);
}

/// Sums the rows of each list. Those that `table` does not hold are `fetched`.
fn sum_by_list(
    bags: &Bags,
    table: &Flat,
    fetched: &FetchedRows,
    width: usize,
    scale: impl Fn(&[i64]) -> f32,
) -> Result<Tensor> {
    let floats = table.held();
    let mut fetched = fetched.iter();
    fill_floats(&[bags.lists().len() as i64, width as i64], |output| {
        table.read_all(|held| {
            for (list, output) in bags.lists().zip(output.chunks_mut(width)) {
                for start in list.iter().map(|&id| id as usize * width) {
                    let row = floats.contains(&start).then(|| &held[start - floats.start..]);
                    add(
                        output,
                        row.or_else(|| fetched.next()).expect("all others were fetched"),
                        scale(list),
                    );
                }
            }
        });
        Ok(())
    })
}

/// Sums `gradient`, which has a row for each list, into a row for each id. It adds in the order of the lists.
fn sum_by_id(bags: &Bags, gradient: &[f32], width: usize, scale: impl Fn(&[i64]) -> f32) -> Rows {
    let mut uses = Vec::new();
    for (at, list) in bags.lists().enumerate() {
        uses.extend(list.iter().map(|&id| (id as u64) << 32 | at as u64));
    }
    uses.sort_unstable();
    let by_id = || uses.chunk_by(|left, right| left >> 32 == right >> 32);
    let ids: Vec<_> = by_id().map(|uses| (uses[0] >> 32) as u32).collect();
    let mut values = vec![0.0; ids.len() * width];
    for (total, uses) in values.chunks_mut(width).zip(by_id()) {
        for at in uses.iter().map(|&one| one as u32 as usize) {
            add(total, &gradient[at * width..], scale(bags.list(at)));
        }
    }
    Rows { ids, values }
}

impl fmt::Debug for Embedding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Embedding").field(&self.name).field(&self.shape).finish()
    }
}
