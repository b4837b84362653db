//! A micro-batch's terms of the batch's loss: each head's sum over the whole batch's count.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::classes::ClassCheck;
use super::heads::{Count, Head};
use crate::metrics::doubles;
use crate::nn::micro_batch::{Counts, MicroBatch};
use crate::{Error, Result};

/// A micro-batch's sum for one head, divided by the whole batch's count.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HeadLoss {
    pub(crate) name: String,
    pub(crate) weight: f64,
    pub(crate) value: f64,
    /// The count that the sum was divided by, or the batch's rows for a head that has no count.
    pub(crate) batch_count: f64,
    /// The terms in each row, for a mean over rows. Micro-batches that differ in this have not divided by the
    /// same count.
    pub(crate) terms_per_row: Option<i64>,
    /// The micro-batch's own count, if it has divided by the batch's rows and left the rest to the update.
    pub(crate) deferred_count: Option<f64>,
}

/// A micro-batch's term for each head whose count over the whole batch is not zero.
pub(in crate::nn) struct Terms(Vec<Term>);

struct Term {
    sum: Tensor,
    divisor: f64,
    /// Its `value` is 0 until the sum has been read from the device.
    head: HeadLoss,
    classes: Option<ClassCheck>,
}

impl Terms {
    /// Finds each head's divisor. If any head has its own count, this waits for the other micro-batches, and all of
    /// a worker's then hold their activations at once.
    ///
    /// With `may_defer`, a lone such head does not wait. The whole gradient is proportional to its divisor, so
    /// the update can correct it. A pass with global sums has waited already, and gains nothing by that.
    pub(in crate::nn) fn new(heads: Vec<Head>, batch: &MicroBatch, may_defer: bool) -> Result<Self> {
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
        let defers = may_defer && heads.len() == 1 && !batch.has_global_sums() && !batch.is_alone();
        if !totals.is_empty() && !defers {
            totals = batch.count(totals)?;
        }

        let mut terms = Vec::new();
        for Head { name, weight, sum, count, classes } in heads {
            let divisor = match count {
                Count::PerRow { rows, .. } if rows != batch.len() as i64 => {
                    return Err(Error::user(format!(
                        "the head {name:?} has {rows} rows of terms for {} samples; \
                         for another number of terms, use Loss::counted",
                        batch.len()
                    )));
                }
                Count::PerRow { terms, .. } => batch.batch_rows() as f64 * terms as f64,
                Count::Given(_) if defers => batch.batch_rows() as f64,
                Count::Given(_) => totals[&name],
                Count::Total(total) => total,
                Count::Whole => batch.batch_rows() as f64 / batch.len() as f64,
            };
            if divisor == 0.0 {
                continue;
            }
            let terms_per_row = if let Count::PerRow { terms, .. } = count { Some(terms) } else { None };
            let batch_count = if let Count::Whole = count { batch.batch_rows() as f64 } else { divisor };
            let deferred_count = if let Count::Given(own) = count { defers.then_some(own) } else { None };
            let head = HeadLoss { name, weight, value: 0.0, batch_count, terms_per_row, deferred_count };
            terms.push(Term { sum, divisor, head, classes });
        }
        Ok(Self(terms))
    }

    /// Returns the weighted sum of the terms times `scale`, or `None` if there are no terms.
    pub(in crate::nn) fn loss(&self, scale: f64) -> Result<Option<Tensor>> {
        let terms = self
            .0
            .iter()
            .map(|Term { sum, divisor, head, .. }| sum.f_mul_scalar(head.weight / divisor * scale));
        Ok(terms.reduce(|loss, term| loss?.f_add(&term?)).transpose()?)
    }

    /// Returns each head's value. On a GPU this waits for the device, once for all heads, so call it after
    /// the backward pass.
    pub(in crate::nn) fn head_losses(self) -> Result<Vec<HeadLoss>> {
        let Some(device) = self.0.first().map(|term| term.sum.device()) else { return Ok(Vec::new()) };
        let checks = || self.0.iter().filter_map(|term| Some((term.classes.as_ref()?, &term.head.name)));
        let sums = self.0.iter().map(|term| &term.sum).chain(checks().map(|(check, _)| &check.wrong));
        let sums = sums.map(|sum| sum.f_detach()?.f_to_kind(Kind::Double)?.f_to_device(device));
        let sums = doubles(&Tensor::f_stack(&sums.collect::<Result<Vec<_>, _>>()?, 0)?)?;
        if let Some(((check, head), &wrong)) =
            checks().zip(&sums[self.0.len()..]).find(|(_, wrong)| **wrong > 0.0)
        {
            return Err(check.error(head, wrong));
        }
        let with_value = |(term, sum): (Term, f64)| HeadLoss { value: sum / term.divisor, ..term.head };
        Ok(self.0.into_iter().zip(sums).map(with_value).collect())
    }
}
