//! Calls a recipe's stages. They see true gradients, whatever the loss is scaled by, and draw keyed random numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use tch::{Device, Kind, Tensor};

use crate::cluster::ProcessGroup;
use crate::device::{self, Floats, upload};
use crate::nn::{Gradient, MicroBatch, Rows, Weights};
use crate::optim::{ParameterTensor, Stage, StageContext, StageKind};
use crate::order::Key;
use crate::panics::catch;
use crate::step::summary::{StepInfo, Summary, mean_scalars};
use crate::{Error, Result};

type Scalars = Vec<(String, f64)>;

pub(crate) struct GradientStages {
    /// Each stage, with whether it covers each parameter.
    stages: Vec<(Stage, Vec<bool>)>,
    weights: Weights,
    key: Key,
    /// What has been logged on this worker in this attempt at a step, by kind of stage and parameter.
    scalars: Mutex<BTreeMap<(u8, usize), Scalars>>,
}

/// The stages of one kind that are due for one parameter.
#[derive(Clone, Copy)]
pub(super) struct StageCall<'a> {
    stages: &'a GradientStages,
    kind: StageKind,
    parameter: usize,
    info: &'a StepInfo,
    /// The factor that makes the values true.
    factor: f64,
}

impl GradientStages {
    pub(super) fn new(stages: Vec<(Stage, Vec<bool>)>, weights: Weights, seed: Key) -> Self {
        Self { stages, weights, key: seed.named("gradient stages"), scalars: Mutex::default() }
    }

    pub(in crate::step) fn has_micro_batch_stage(&self) -> bool {
        self.stages.iter().any(|(stage, _)| stage.kind == StageKind::MicroBatch)
    }

    /// Whether any stage after the sum is due in a step.
    pub(super) fn is_any_due_after_sum(&self, step: u64) -> bool {
        self.due(StageKind::Summed, step).chain(self.due(StageKind::AfterUpdate, step)).next().is_some()
    }

    fn due(&self, kind: StageKind, step: u64) -> impl Iterator<Item = &(Stage, Vec<bool>)> {
        self.stages.iter().filter(move |(stage, _)| stage.kind == kind && step.is_multiple_of(stage.interval))
    }

    /// Returns `None` if no stage of this kind is due for the parameter.
    pub(super) fn call<'a>(
        &'a self,
        kind: StageKind,
        parameter: usize,
        info: &'a StepInfo,
        factor: f64,
    ) -> Option<StageCall<'a>> {
        let is_due = self.due(kind, info.step()).any(|(_, covers)| covers[parameter]);
        is_due.then_some(StageCall { stages: self, kind, parameter, info, factor })
    }

    /// Changes a micro-batch's gradients, and returns what the stages have logged.
    pub(in crate::step) fn run_on_micro_batch(
        &self,
        gradients: &mut BTreeMap<usize, Gradient>,
        batch: &MicroBatch,
        info: &StepInfo,
    ) -> Result<Scalars> {
        batch.warn_unless_count_is_fixed("a stage works on each micro-batch's gradient");
        let scale = info.loss_scale().unwrap_or(1.0);
        let mut tensors = Vec::new();
        let mut table_rows = Vec::new();
        for (&parameter, gradient) in &*gradients {
            let (values, rows) = as_tensor(gradient)?;
            // The product is also a copy, since autograd may give one tensor as the gradient of two parameters.
            let values = values.f_mul_scalar(scale.recip())?;
            if hides_overflow(&values, info)? {
                return Ok(Vec::new());
            }
            let ids = rows.as_deref().map(|rows| ids_tensor(rows, values.device())).transpose()?;
            tensors.push(self.named(parameter, values, ids));
            table_rows.push(rows);
        }
        let mut scalars = Vec::new();
        for (stage, _) in self.due(StageKind::MicroBatch, info.step()) {
            scalars.extend(self.run(
                stage,
                &mut tensors,
                info,
                batch.len() as u64,
                Key::new(batch.offset()),
            )?);
        }
        for ((gradient, tensor), rows) in gradients.values_mut().zip(tensors).zip(table_rows) {
            let values = if scale == 1.0 { tensor.values } else { tensor.values.f_mul_scalar(scale)? };
            *gradient = match (&*gradient, rows) {
                (Gradient::Rows(_), Some(ids)) => {
                    Gradient::Rows(Rows { ids, values: Floats::new(values)?.to_vec() })
                }
                (_, Some(ids)) => Gradient::Lookups(vec![(ids, values)]),
                (_, None) => Gradient::Dense(values),
            };
        }
        Ok(scalars)
    }

    pub(super) fn forget_scalars(&self) {
        self.scalars.lock().unwrap().clear();
    }

    /// Returns the means of what all stages have logged, on all workers. All must call it.
    pub(super) fn gather_scalars(&self, group: &ProcessGroup, summaries: &[&Summary]) -> Result<Scalars> {
        let all = group.all_gather(std::mem::take(&mut *self.scalars.lock().unwrap()))?;
        // Several workers may have made the same call.
        let calls: BTreeMap<_, _> = all.iter().rev().flatten().collect();
        let of_micro_batches = Summary::in_order(summaries, |summary| &summary.scalars);
        Ok(mean_scalars(of_micro_batches.chain(calls.into_values()).flatten()))
    }

    fn named(&self, parameter: usize, values: Tensor, rows: Option<Tensor>) -> ParameterTensor<'_> {
        let about = &self.weights.parameters()[parameter];
        ParameterTensor { name: &about.name, shape: &about.shape, values, rows }
    }

    /// `subject` tells the parameter or the micro-batch.
    fn run(
        &self,
        stage: &Stage,
        tensors: &mut [ParameterTensor],
        info: &StepInfo,
        rows: u64,
        subject: Key,
    ) -> Result<Scalars> {
        let key = self.key.named(&stage.name).with(info.step()).with(subject.bits());
        let mut context =
            StageContext { step: info.step(), rows, batch_rows: info.rows, key, scalars: Vec::new() };
        let before: Vec<_> =
            tensors.iter().map(|one| (one.name, one.values.size(), one.values.device())).collect();
        let _no_gradients = tch::no_grad_guard();
        let call = || {
            device::intercept(key.bits(), &|_| Ok(None), || (stage.function)(tensors, &mut context)).0?;
            for (tensor, (name, shape, device)) in tensors.iter_mut().zip(before) {
                if tensor.name != name || tensor.values.size() != shape {
                    return Err(Error::user(format!(
                        "it gave {:?} of the shape {:?} for {name:?} of {shape:?}; keep the tensors' order and shapes",
                        tensor.name,
                        tensor.values.size()
                    )));
                }
                tensor.values = tensor.values.f_to_device(device)?.f_to_kind(Kind::Float)?;
            }
            Ok(())
        };
        catch(call).map_err(|error| error.within(format!("the stage {:?}", stage.name)))?;
        Ok(context.scalars)
    }
}

impl StageCall<'_> {
    /// Returns the new values, or `None` if the stages have left them alone. `values` itself is not changed.
    pub(super) fn run(&self, values: &Tensor, rows: Option<&Tensor>) -> Result<Option<Tensor>> {
        let Self { stages, kind, parameter, info, factor } = *self;
        let about = &stages.weights.parameters()[parameter];
        let shape = rows.map_or(about.shape.clone(), |rows| vec![rows.numel() as i64, about.shape[1]]);
        let scaled = || values.f_view(&shape[..])?.f_mul_scalar(factor);
        let given = scaled()?;
        if kind == StageKind::Summed && hides_overflow(&given, info)? {
            return Ok(None);
        }
        let version = device::version(&given);
        let mut tensors = [stages.named(parameter, given.shallow_clone(), rows.map(Tensor::copy))];
        let mut scalars = Vec::new();
        for (stage, _) in stages.due(kind, info.step()).filter(|(_, covers)| covers[parameter]) {
            scalars.extend(stages.run(
                stage,
                &mut tensors,
                info,
                info.rows,
                Key::new(0).named(&about.name),
            )?);
        }
        stages.scalars.lock().unwrap().insert((kind as u8, parameter), scalars);

        // Dividing again could round, and a stage that only looks must change nothing.
        let [ParameterTensor { values: result, .. }] = tensors;
        // A change through `Tensor::data` leaves the version as it was.
        let seems_unchanged = result.f_is_set_to(&given)? && device::version(&given) == version;
        if seems_unchanged && result.f_equal(&scaled()?)? {
            return Ok(None);
        }
        let result = if factor == 1.0 { result } else { result.f_div_scalar(factor)? };
        Ok(Some(result.f_reshape_as(values)?))
    }

    /// Like [`run`](Self::run), for some rows of a table on the host.
    pub(super) fn run_on_rows(&self, rows: &mut Rows) -> Result<()> {
        let ids = ids_tensor(&rows.ids, Device::Cpu)?;
        if let Some(changed) = self.run(&Tensor::f_from_slice(&rows.values)?, Some(&ids))? {
            rows.values.copy_from_slice(&Floats::new(changed)?);
        }
        Ok(())
    }
}

/// A stage could make an overflow finite. The step is then run again at a lower scale, so the stage is left out.
fn hides_overflow(gradient: &Tensor, info: &StepInfo) -> Result<bool> {
    Ok(info.scales_loss && gradient.f_isfinite()?.f_all()?.f_int64_value(&[])? == 0)
}

fn ids_tensor(ids: &[u32], device: Device) -> Result<Tensor> {
    upload(Tensor::f_from_slice(&ids.iter().map(|&id| i64::from(id)).collect::<Vec<_>>())?, device)
}

/// Returns a gradient's values, and for a table the ascending ids of their rows.
fn as_tensor(gradient: &Gradient) -> Result<(Tensor, Option<Vec<u32>>)> {
    Ok(match gradient {
        Gradient::Dense(values) if values.is_sparse() => (values.f_to_dense(None, false)?, None),
        Gradient::Dense(values) => (values.shallow_clone(), None),
        Gradient::Product(product) => (product.compute()?, None),
        Gradient::Rows(Rows { ids, values }) => {
            let width = values.len().checked_div(ids.len()).unwrap_or(0);
            (Tensor::f_from_slice(values)?.f_view([ids.len() as i64, width as i64])?, Some(ids.clone()))
        }
        Gradient::Lookups(uses) => {
            let used = || uses.iter().flat_map(|(ids, _)| ids.iter().copied());
            let ids = Vec::from_iter(BTreeSet::from_iter(used()));
            let places: Vec<_> = used().map(|id| ids.partition_point(|&other| other < id) as u32).collect();
            let rows = Tensor::f_cat(&uses.iter().map(|(_, rows)| rows).collect::<Vec<_>>(), 0)?;
            let zeros = Tensor::f_zeros([ids.len() as i64, rows.size()[1]], (Kind::Float, rows.device()))?;
            (zeros.f_index_add(0, &ids_tensor(&places, rows.device())?, &rows)?, Some(ids))
        }
    })
}
