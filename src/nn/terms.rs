//! A micro-batch's terms of the batch's loss: each head's sum over the whole batch's count.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::loss::{Count, Head};
use super::{Counts, MicroBatch};
use crate::metrics::doubles;
use crate::{Error, Result};

/// A micro-batch's sum for one head, divided by the whole batch's count.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HeadLoss {
    pub(crate) name: String,
    pub(crate) weight: f64,
    pub(crate) value: f64,
    /// What it was divided by; the batch's rows for a head that has no count.
    pub(crate) batch_count: f64,
    /// For a mean over rows. Micro-batches that differ in this have not divided by the same count.
    pub(crate) terms_per_row: Option<i64>,
}

/// Each head that has any, as its sum, its divisor, and its share but for the value.
pub(super) struct Terms(Vec<(Tensor, f64, HeadLoss)>);

impl Terms {
    pub(super) fn new(heads: Vec<Head>, batch: &MicroBatch) -> Result<Self> {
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

        let mut terms = Vec::new();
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
            let terms_per_row = if let Count::PerRow { terms, .. } = count { Some(terms) } else { None };
            let batch_count = if let Count::Whole = count { batch.batch_rows() as f64 } else { divisor };
            terms.push((sum, divisor, HeadLoss { name, weight, value: 0.0, batch_count, terms_per_row }));
        }
        Ok(Self(terms))
    }

    /// Their weighted sum times `scale`.
    pub(super) fn loss(&self, scale: f64) -> Result<Option<Tensor>> {
        let terms =
            self.0.iter().map(|(sum, divisor, share)| sum.f_mul_scalar(share.weight / divisor * scale));
        Ok(terms.reduce(|loss, term| loss?.f_add(&term?)).transpose()?)
    }

    /// On a GPU this is the one wait for all heads, so it comes after the backward pass.
    pub(super) fn shares(self) -> Result<Vec<HeadLoss>> {
        if self.0.is_empty() {
            return Ok(Vec::new());
        }
        let sums = self
            .0
            .iter()
            .map(|(sum, ..)| sum.f_detach()?.f_to_kind(Kind::Double)?.f_to_device(self.0[0].0.device()));
        let sums = doubles(&Tensor::f_stack(&sums.collect::<Result<Vec<_>, _>>()?, 0)?)?;
        Ok(self
            .0
            .into_iter()
            .zip(sums)
            .map(|((_, divisor, share), sum)| HeadLoss { value: sum / divisor, ..share })
            .collect())
    }
}
