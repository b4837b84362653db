//! The two ways from features into a model: a linear sum, and one dense vector.

use std::sync::Arc;

use tch::Tensor;

use super::encode::Values;
use super::{Combiner, Encoded, Feature, Features, Kind};
use crate::device::{fill_floats, upload};
use crate::nn::{Bags, Embedding, Init, MicroBatch, Vars};
use crate::{Error, Result};

/// A feature with more ids than this needs an embedding to be a deep input.
const WIDEST_ONE_HOT: i64 = 1 << 14;

/// A linear model: a weight for each number and for each id, and a bias. All start at zero.
#[derive(Debug)]
pub struct Wide {
    features: Features,
    /// By the feature's place.
    tables: Vec<(usize, Embedding)>,
    numeric: Vec<usize>,
    weight: Option<Tensor>,
    bias: Tensor,
}

/// All features side by side, in the order of their names: numbers as they are, ids as their embedding,
/// or with none as counts (one-hot).
#[derive(Debug)]
pub struct DeepInput {
    features: Features,
    /// By the feature's place, with its width.
    inputs: Vec<(usize, i64, Option<Embedding>)>,
}

impl Feature {
    /// Its numbers in a row, or how many different ids it has.
    fn size(&self, vars: &Vars) -> Result<i64> {
        Ok(match &self.kind {
            Kind::Numeric { width, .. } => *width as i64,
            Kind::Bucketized(boundaries) => boundaries.len() as i64 + 1,
            Kind::Identity(buckets) | Kind::Hashed(buckets) | Kind::Crossed { buckets, .. } => {
                *buckets as i64
            }
            Kind::Listed(words) => words.len() as i64 + 1,
            Kind::Learnt { .. } => vars.fitted().vocabulary(&self.fitted_column())?.size(),
        })
    }
}

impl Encoded {
    fn of(&self, features: &Features) -> Result<&[Values]> {
        let is_own = Arc::ptr_eq(&self.features.0, &features.0);
        is_own
            .then_some(&self.values[..])
            .ok_or_else(|| Error::user("a layer got the values of other features; encode with its own"))
    }
}

impl Wide {
    /// Over the features that do not have `wide = false`.
    pub fn new(vars: Vars, features: &Features) -> Result<Self> {
        let (mut tables, mut numeric, mut width, zero) = (Vec::new(), Vec::new(), 0, Init::Constant(0.0));
        for (at, feature) in features.0.iter().enumerate().filter(|(_, feature)| feature.wide) {
            if let Kind::Numeric { .. } = feature.kind {
                width += feature.size(&vars)?;
                numeric.push(at);
            } else {
                tables.push((
                    at,
                    Embedding::new(&vars / "tables" / &feature.name, feature.size(&vars)?, 1, zero)?,
                ));
            }
        }
        let weight = (width > 0).then(|| vars.parameter("weight", &[1, width], zero));
        Ok(Self {
            features: features.clone(),
            tables,
            numeric,
            weight,
            bias: vars.parameter("bias", &[1], zero),
        })
    }

    /// `[rows, 1]`.
    pub fn forward(&self, encoded: &Encoded, batch: &MicroBatch) -> Result<Tensor> {
        let (values, mut terms) =
            (encoded.of(&self.features)?, vec![self.bias.f_expand([batch.len() as i64, 1], false)?]);
        if let Some(weight) = &self.weight {
            let numbers: Vec<_> = self.numeric.iter().filter_map(|&at| values[at].numbers()).collect();
            terms.push(Tensor::f_cat(&numbers, 1)?.f_mm(&weight.f_tr()?)?);
        }
        for (bags, table) in self.tables.iter().filter_map(|(at, table)| Some((values[*at].ids()?, table))) {
            terms.push(table.sum(bags, batch)?);
        }
        Ok(Tensor::f_stack(&terms, 0)?.f_sum_dim_intlist(0, false, None)?)
    }
}

impl DeepInput {
    /// Over the features that do not have `deep = false`. An embedding starts as TensorFlow's does:
    /// truncated normal, with a deviation of 1/√width.
    pub fn new(vars: Vars, features: &Features) -> Result<Self> {
        let input =
            |(at, feature): (usize, &Feature)| match (feature.size(&vars)?, feature.embedding, &feature.kind)
            {
                (size, Some((width, _)), _) => {
                    let init = Init::TruncatedNormal((width as f64).sqrt().recip());
                    Ok((at, width, Some(Embedding::new(&vars / &feature.name, size, width, init)?)))
                }
                (size, None, kind) if size <= WIDEST_ONE_HOT || matches!(kind, Kind::Numeric { .. }) => {
                    Ok((at, size, None))
                }
                (size, ..) => Err(Error::settings(format!(
                    "the feature {:?} would be {size} deep inputs; give it an `embedding`, or `deep = false`",
                    feature.name
                ))),
            };
        let inputs = features
            .0
            .iter()
            .enumerate()
            .filter(|(_, feature)| feature.deep)
            .map(input)
            .collect::<Result<Vec<_>>>()?;
        if inputs.is_empty() {
            return Err(Error::settings(
                "every feature has `deep = false`, so the deep part has no input; leave that part out",
            ));
        }
        Ok(Self { features: features.clone(), inputs })
    }

    /// The floats in a row of the result.
    pub fn width(&self) -> i64 {
        self.inputs.iter().map(|(_, width, _)| width).sum()
    }

    /// `[rows, width]`.
    pub fn forward(&self, encoded: &Encoded, batch: &MicroBatch) -> Result<Tensor> {
        let values = encoded.of(&self.features)?;
        let parts = self.inputs.iter().map(|(at, width, table)| {
            match (&values[*at], table, self.features.0[*at].embedding) {
                (Values::Numbers(numbers), ..) => Ok(numbers.shallow_clone()),
                (Values::Ids(bags), Some(table), Some((_, Combiner::Sum))) => table.sum(bags, batch),
                (Values::Ids(bags), Some(table), _) => table.mean(bags, batch),
                (Values::Ids(bags), None, _) => upload(counts(bags, *width)?, batch.device()),
            }
        });
        Ok(Tensor::f_cat(&parts.collect::<Result<Vec<_>>>()?, 1)?)
    }
}

fn counts(bags: &Bags, width: i64) -> Result<Tensor> {
    fill_floats(&[bags.lists().len() as i64, width], |counts| {
        for (list, counts) in bags.lists().zip(counts.chunks_mut(width as usize)) {
            list.iter().for_each(|&id| counts[id as usize] += 1.0);
        }
        Ok(())
    })
}
