//! One copy of the model, bound to its process's weights: the forward and the backward pass.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::embedding::Table;
use super::loss::{Count, Head};
use super::{Counts, Factory, MicroBatch, Model, Rows, Weights};
use crate::device::{self, Floats};
use crate::{Error, Result, Samples};

pub(crate) struct Replica {
    model: Box<dyn Model>,
    weights: Weights,
    /// In the order of the weights' own lists.
    parameters: Vec<Tensor>,
    buffers: Vec<Tensor>,
    /// The last of the parameters are their anchors.
    tables: Vec<Arc<Table>>,
}

/// The gradient of one parameter.
pub(crate) enum Part {
    Dense(Floats),
    Table(Rows),
}

impl Part {
    pub(crate) fn floats(&self) -> &[f32] {
        match self {
            Self::Dense(floats) => floats,
            Self::Table(rows) => &rows.values,
        }
    }

    /// Empty unless it is a table's.
    pub(crate) fn ids(&self) -> &[u32] {
        match self {
            Self::Dense(_) => &[],
            Self::Table(rows) => &rows.ids,
        }
    }
}

/// What a micro-batch adds to its step.
pub(crate) struct Outcome {
    /// For each parameter; `None` if the loss does not depend on it.
    pub(crate) gradients: Vec<Option<Part>>,
    pub(crate) heads: Vec<HeadShare>,
    pub(crate) observation: Option<Observation>,
}

/// What a micro-batch gives outside training.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Observation {
    /// By the index of the metric.
    pub(crate) measurements: Vec<(usize, Vec<f64>)>,
    pub(crate) predictions: Option<Samples>,
}

/// A micro-batch's sum for one head, divided by the whole batch's count.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HeadShare {
    pub(crate) name: String,
    pub(crate) weight: f64,
    pub(crate) value: f64,
    /// What it was divided by; the batch's rows for a head that has no count.
    pub(crate) batch_count: f64,
    /// For a mean over rows. Micro-batches that differ in this have not divided by the same count.
    pub(crate) terms_per_row: Option<i64>,
}

impl Replica {
    pub(crate) fn new(factory: &Factory, weights: &Weights) -> Result<Self> {
        let (model, store, declared) = factory.build()?;
        let (parameters, buffers) = weights.bind(&store, &declared.tables)?;
        Ok(Self { model, weights: weights.clone(), parameters, buffers, tables: declared.tables })
    }

    pub(crate) fn train(&mut self, batch: &MicroBatch) -> Result<Outcome> {
        self.weights.restore_buffers(&mut self.buffers)?;
        for (parameter, _) in self.parameters.iter().zip(self.weights.frozen()).filter(|(_, frozen)| *frozen)
        {
            let _ = parameter.f_set_requires_grad(false)?;
        }
        let versions: Vec<_> = self.parameters.iter().map(device::version).collect();
        let (loss, heads) = share_of_loss(self.model.loss(batch)?.heads, batch)?;
        if let Some(at) =
            self.parameters.iter().zip(versions).position(|(one, was)| device::version(one) != was)
        {
            return Err(Error::user(format!(
                "it changed the parameter {:?} in place, which replicas share; change a copy, or use a buffer",
                self.weights.parameters()[at].name
            )));
        }

        let wanted: Vec<_> = self.parameters.iter().filter(|one| one.requires_grad()).collect();
        let mut found = match loss.filter(Tensor::requires_grad) {
            Some(loss) if !wanted.is_empty() => device::gradients(&loss, &wanted)?.into_iter(),
            _ => Vec::new().into_iter(),
        };
        let dense = self.parameters[..self.parameters.len() - self.tables.len()].iter().map(|parameter| {
            let gradient = if parameter.requires_grad() { found.next().flatten() } else { None };
            gradient.map(|gradient| Floats::new(gradient).map(Part::Dense)).transpose()
        });
        let tables =
            self.tables.iter().map(|table| Ok(table.gradient.lock().unwrap().take().map(Part::Table)));
        Ok(Outcome { gradients: dense.chain(tables).collect::<Result<_>>()?, heads, observation: None })
    }

    /// Scores the micro-batch, or with `keys` predicts for it.
    pub(crate) fn apply(&mut self, batch: &MicroBatch, keys: Option<&[String]>) -> Result<Outcome> {
        self.weights.restore_buffers(&mut self.buffers)?;
        let _no_gradients = tch::no_grad_guard();
        let (heads, predictions) = match keys {
            Some(keys) => (Vec::new(), Some(batch.with_outputs(keys, self.model.predict(batch)?)?)),
            None => (share_of_loss(self.model.loss(batch)?.heads, batch)?.1, None),
        };
        let observation = Some(Observation { measurements: batch.measurements.take(), predictions });
        Ok(Outcome { gradients: Vec::new(), heads, observation })
    }

    /// The buffers that the last micro-batch changed, by their place in the weights' list.
    pub(crate) fn changed_buffers(&self) -> Result<Vec<(usize, bytes::Bytes)>> {
        self.weights.changed_buffers(&self.buffers)
    }
}

/// This micro-batch's term of the batch's loss, if it has one, and that of each head.
fn share_of_loss(heads: Vec<Head>, batch: &MicroBatch) -> Result<(Option<Tensor>, Vec<HeadShare>)> {
    let mut names = BTreeSet::new();
    if let Some(head) = heads.iter().find(|head| !names.insert(&head.name)) {
        return Err(Error::user(format!(
            "two heads are called {:?}; give each a name with Loss::named",
            head.name
        )));
    }
    let given = heads.iter().filter_map(|head| match head.count {
        Count::Given(count) => Some((head.name.clone(), count)),
        _ => None,
    });
    let mut totals: Counts = given.collect();
    if !totals.is_empty() {
        totals = batch.count(totals)?;
    }

    let (mut loss, mut shares) = (None::<Tensor>, Vec::new());
    for Head { name, weight, sum, count } in heads {
        let divisor = match count {
            Count::PerRow { rows, .. } if rows != batch.len() as i64 => {
                return Err(Error::user(format!(
                    "the head {name:?} has {rows} rows of terms for {} samples; \
                     for another number of terms, use Loss::counted",
                    batch.len()
                )));
            }
            Count::PerRow { terms, .. } => batch.batch_rows() as f64 * terms as f64,
            Count::Given(_) => totals[&name],
            Count::Total(total) => total,
            Count::Whole => batch.batch_rows() as f64 / batch.len() as f64,
        };
        if divisor == 0.0 {
            continue;
        }
        let value = sum.f_double_value(&[])? / divisor;
        let term = sum.f_mul_scalar(weight / divisor)?;
        loss = Some(match loss {
            Some(loss) => loss.f_add(&term)?,
            None => term,
        });
        let terms_per_row = if let Count::PerRow { terms, .. } = count { Some(terms) } else { None };
        let batch_count = if let Count::Whole = count { batch.batch_rows() as f64 } else { divisor };
        shares.push(HeadShare { name, weight, value, batch_count, terms_per_row });
    }
    Ok((loss, shares))
}
