//! The samples that a model is given, and its collectives with the step's other micro-batches.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::batch_norm_mode::BatchNormMode;
use crate::device::{attach_backward, upload, widened};
use crate::metrics::doubles;
use crate::{Error, Result, Rng, Samples};

/// The samples that go through the model at once. It dereferences to its [`Samples`].
pub struct MicroBatch {
    samples: Samples,
    pub(super) position: Position,
    peers: Arc<dyn Peers>,
    /// The number of global sums that have been started.
    sums: Cell<u32>,
    batch_norms: Cell<u32>,
    /// How often each layer has run, by the layer's name.
    uses: RefCell<BTreeMap<String, u32>>,
    /// The states that metrics have measured, each with the index of its metric.
    pub(super) measurements: RefCell<Vec<(usize, Vec<f64>)>>,
    /// The modes that the recipe has chosen, by the address of a layer's buffer. `None` stands for having no buffers.
    pub(super) batch_norm_modes: RefCell<BTreeMap<Option<usize>, BatchNormMode>>,
    /// The mode of libtorch's other BatchNorm layers, while a layer runs that has a default for them.
    pub(super) libtorch_batch_norm_mode: Cell<Option<BatchNormMode>>,
    pub(crate) warnings: RefCell<BTreeSet<String>>,
    /// A GPU's values are read only after the backward pass, so that the model need not wait for them.
    reports: RefCell<BTreeMap<String, Tensor>>,
}

/// What the model has [reported](MicroBatch::report) for one sample.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reported {
    /// The sample's [id](Samples::ids).
    pub id: u64,
    /// The id of the source's row behind the sample. It differs for a repeat, and for a row made from another.
    pub source_row: u64,
    /// The value.
    pub value: f32,
}

/// Where a micro-batch stands in the run.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub(crate) step: u64,
    /// Its index among the step's micro-batches.
    pub(crate) index: usize,
    /// The rows of the micro-batches before it.
    pub(crate) offset: u64,
    pub(crate) batch_rows: u64,
    /// Whether the number of micro-batches is set, so that they do not depend on the workers.
    pub(crate) is_count_fixed: bool,
}

/// The other micro-batches of a step. Each call blocks until all of them have made it.
pub(crate) trait Peers: Send + Sync {
    /// Sums `values` over the micro-batches, element by element.
    fn sum(&self, tag: SumTag, values: Vec<f64>) -> Result<Vec<f64>> {
        if self.is_alone() {
            return Ok(values);
        }
        Ok(Vec::try_from(self.sum_tensors(tag, &Tensor::f_from_slice(&values)?)?)?)
    }

    /// Sums tensors over the micro-batches. The result is on the CPU, unless there is no other micro-batch.
    fn sum_tensors(&self, tag: SumTag, part: &Tensor) -> Result<Tensor>;

    /// Joins tensors in the order of the micro-batches. The result is on the CPU, unless there is no other micro-batch.
    fn gather(&self, tag: SumTag, part: &Tensor) -> Result<Tensor>;

    /// Runs `wait`, whose time is the network's and not the model's.
    fn time_wait(&self, wait: &mut dyn FnMut()) {
        wait();
    }

    /// Returns whether the step has no other micro-batch.
    fn is_alone(&self) -> bool;

    /// Sums the counts that have equal names. A micro-batch that has no such counts need not call it.
    fn count(&self, counts: Counts) -> Result<Counts>;
}

/// The peers of a micro-batch that is a whole batch.
struct NoPeers;

impl Peers for NoPeers {
    fn sum_tensors(&self, _: SumTag, part: &Tensor) -> Result<Tensor> {
        Ok(part.shallow_clone())
    }

    fn gather(&self, _: SumTag, part: &Tensor) -> Result<Tensor> {
        Ok(part.shallow_clone())
    }

    fn is_alone(&self) -> bool {
        true
    }

    fn count(&self, counts: Counts) -> Result<Counts> {
        Ok(counts)
    }
}

/// The number of terms of each loss head, by the head's name.
pub(crate) type Counts = BTreeMap<String, f64>;

/// Identifies one global sum or all-gather within a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SumTag {
    pub(crate) ordinal: u32,
    pub(crate) backward: bool,
}

/// One global sum of the forward pass, which the backward pass may repeat for its gradient.
pub(super) struct GlobalSum {
    peers: Arc<dyn Peers>,
    ordinal: u32,
}

impl GlobalSum {
    pub(super) fn forward(&self, values: Vec<f64>) -> Result<Vec<f64>> {
        self.peers.sum(SumTag { ordinal: self.ordinal, backward: false }, values)
    }

    pub(super) fn backward(&self, values: Vec<f64>) -> Result<Vec<f64>> {
        self.peers.sum(SumTag { ordinal: self.ordinal, backward: true }, values)
    }
}

impl MicroBatch {
    pub(crate) fn new(samples: Samples, position: Position, peers: Arc<dyn Peers>) -> Self {
        Self {
            samples,
            position,
            peers,
            sums: Cell::new(0),
            batch_norms: Cell::new(0),
            uses: RefCell::default(),
            measurements: RefCell::default(),
            batch_norm_modes: RefCell::default(),
            libtorch_batch_norm_mode: Cell::default(),
            warnings: RefCell::default(),
            reports: RefCell::default(),
        }
    }

    pub(crate) fn alone(samples: Samples, position: Position) -> Self {
        Self::new(samples, position, Arc::new(NoPeers))
    }

    /// Returns a copy on which the layers will draw what they now would on this one.
    pub(super) fn for_replay(&self) -> Self {
        Self { uses: self.uses.clone(), ..Self::alone(self.samples.clone(), self.position) }
    }

    /// Counts the calls so far that must not be made twice: global sums, and BatchNorm in training.
    pub(super) fn side_effects(&self) -> u32 {
        self.sums.get() + self.batch_norms.get()
    }

    /// Returns the step, counted from 0 over the whole run. In an evaluation it counts that pass's batches.
    pub fn step(&self) -> u64 {
        self.position.step
    }

    /// Returns the number of rows in the whole batch, over all workers.
    pub fn batch_rows(&self) -> u64 {
        self.position.batch_rows
    }

    /// Returns how many of the batch's rows come before these, in the order of [`all_gather`](Self::all_gather).
    pub fn offset(&self) -> u64 {
        self.position.offset
    }

    /// Returns a generator that is the same in all micro-batches of the step. It depends only on the seed, `purpose`,
    /// the step and whether the model trains.
    pub fn step_rng(&self, purpose: &str) -> Rng {
        self.samples.key.named("steps").named(purpose).with(self.is_training().into()).with(self.step()).rng()
    }

    /// Reports a value for each sample, such as its loss, to the next epoch. `values` is `[rows]`.
    ///
    /// A [`Sampler`](crate::data::Sampler::by_feedback), a [column](crate::Pipeline::feedback_column) or an
    /// [operator](crate::operators::Flow::feedback) takes them by `name`. Outside training they go nowhere.
    #[doc(alias("feedback", "per_sample_loss"))]
    pub fn report(&self, name: &str, values: &Tensor) -> Result<()> {
        if values.numel() != self.len() || values.size().first() != Some(&(self.len() as i64)) {
            return Err(Error::user(format!(
                "the report {name:?} has the shape {:?} for {} samples; give one number for each row",
                values.size(),
                self.len()
            )));
        }
        // The model may go on to change its tensor in place.
        let values = values.f_detach()?.f_to_dtype(Kind::Float, false, true)?;
        match self.reports.borrow_mut().insert(name.to_owned(), values) {
            Some(_) => Err(Error::user(format!("{name:?} is reported twice; give each report its own name"))),
            None => Ok(()),
        }
    }

    /// Returns what the model has reported under `name`, which may be nothing.
    pub(crate) fn reported(&self, name: &str) -> Result<Vec<Reported>> {
        let values = self.reports.borrow().get(name).map(doubles).transpose()?.unwrap_or_default();
        let rows = self.ids().iter().zip(self.origins()).zip(values);
        Ok(rows.map(|((&id, &source_row), value)| Reported { id, source_row, value: value as f32 }).collect())
    }

    /// Joins `part`, which is `[rows, ...]`, over all micro-batches of the step into `[batch rows, ...]`. These rows
    /// start at [`offset`](Self::offset). Gradients flow back to each micro-batch from the losses of all.
    ///
    /// The rules and the cost are those of [`global_sum`](Self::global_sum).
    #[doc(alias("allgather", "in_batch_negatives", "GatherLayer"))]
    pub fn all_gather(&self, part: &Tensor) -> Result<Tensor> {
        let rows = self.len() as i64;
        if part.size().first() != Some(&rows) {
            return Err(Error::user(format!(
                "all_gather got the shape {:?} for {rows} samples; give a row for each",
                part.size()
            )));
        }
        let GlobalSum { peers, ordinal } = self.next_global_sum();
        if self.is_alone() {
            return Ok(part.f_to_dtype(part.f_kind()?, false, true)?);
        }
        let device = part.device();
        let whole = upload(peers.gather(SumTag { ordinal, backward: false }, &part.f_detach()?)?, device)?;
        if !part.requires_grad() {
            return Ok(whole);
        }
        let offset = self.offset() as i64;
        attach_backward(whole.f_detach()?, &[part], move |gradient| {
            let total = peers.sum_tensors(SumTag { ordinal, backward: true }, &widened(gradient)?)?;
            Ok(vec![Some(upload(total.f_narrow(0, offset, rows)?.f_to_kind(gradient.f_kind()?)?, device)?)])
        })
    }

    /// Sums `part` over all micro-batches of the step, element by element. Gradients flow through.
    ///
    /// Every micro-batch must make the same calls in the same order, with the same shapes; a
    /// mismatch is an error. Each call costs a round trip between the workers, and one more in
    /// the backward pass if `part` needs a gradient.
    #[doc(alias("all_reduce", "allreduce"))]
    pub fn global_sum(&self, part: &Tensor) -> Result<Tensor> {
        let part = &widened(part)?;
        let sum = self.next_global_sum();
        let shape = part.size();
        let kind = part.f_kind()?;
        let device = part.device();
        let shaped = move |values: Vec<f64>| -> Result<Tensor> {
            Ok(upload(Tensor::f_from_slice(&values)?.f_view(&shape[..])?.f_to_kind(kind)?, device)?
                .f_detach()?)
        };
        let total = shaped(sum.forward(doubles(part)?)?)?;
        attach_backward(total, &[part], move |gradient| {
            Ok(vec![Some(shaped(sum.backward(doubles(gradient)?)?)?)])
        })
    }

    /// Numbers the next global sum. Nothing is sent until it is used.
    pub(super) fn next_global_sum(&self) -> GlobalSum {
        GlobalSum { peers: self.peers.clone(), ordinal: self.sums.replace(self.sums.get() + 1) }
    }

    pub(super) fn is_alone(&self) -> bool {
        self.peers.is_alone()
    }

    /// Runs `wait`, and counts its time as communication.
    pub(super) fn wait_for_peers<R>(&self, wait: impl Fn() -> R) -> R {
        let mut result = None;
        self.peers.time_wait(&mut || result = Some(wait()));
        result.expect("the wait has run")
    }

    pub(super) fn has_global_sums(&self) -> bool {
        self.sums.get() > 0
    }

    /// Counts a call of the BatchNorm layer with this running mean, and returns the mode that the recipe has chosen for it.
    pub(super) fn batch_norm_mode(&self, running_mean: Option<&Tensor>) -> Option<BatchNormMode> {
        self.batch_norms.set(self.batch_norms.get() + 1);
        let modes = self.batch_norm_modes.borrow();
        modes.get(&running_mean.map(|mean| mean.data_ptr().addr())).or(modes.get(&None)).copied()
    }

    /// Has the run show a warning, once.
    pub(super) fn warn(&self, warning: &str) {
        if !self.warnings.borrow().contains(warning) {
            self.warnings.borrow_mut().insert(warning.to_owned());
        }
    }

    /// Warns that the model depends on the workers, if it would. `cause` follows "since".
    pub(crate) fn warn_unless_count_is_fixed(&self, cause: &str) {
        if !self.position.is_count_fixed && !self.is_alone() {
            self.warn(&format!(
                "the model depends on the number of workers, since {cause}; give --micro-batches N, with N at least \
                 the most workers that you will use, for the same model on any number"
            ));
        }
    }

    pub(super) fn warn_of_local_batch_norm(&self) {
        self.warn_unless_count_is_fixed("BatchNorm normalises each micro-batch by itself");
    }

    pub(super) fn count(&self, counts: Counts) -> Result<Counts> {
        self.peers.count(counts)
    }

    /// Counts a use of `layer`, and returns how often it has run on this micro-batch before.
    pub(super) fn count_use(&self, layer: &str) -> u32 {
        let mut uses = self.uses.borrow_mut();
        let count = uses.entry(layer.to_owned()).or_default();
        std::mem::replace(count, *count + 1)
    }
}

impl Deref for MicroBatch {
    type Target = Samples;

    fn deref(&self) -> &Samples {
        &self.samples
    }
}
