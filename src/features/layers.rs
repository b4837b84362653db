//! The two ways from features into a model: a linear sum, and one dense vector.

use std::sync::Arc;

use tch::Tensor;

use super::encode::{Encoded, Values};
use super::feature::{Combiner, Feature, Features, Kind};
use crate::device::{fill_floats, upload};
use crate::nn::{Bags, Embedding, Init, MicroBatch, Vars};
use crate::{Error, Result};

/// A feature with more ids than this needs an embedding to be a deep input.
const WIDEST_ONE_HOT: i64 = 1 << 14;

/// A linear model: a weight for each number and for each id, and a bias. All start at zero.
#[derive(Debug)]
#[doc(alias("linear_model", "LinearModel"))]
pub struct Wide {
    features: Features,
    /// The weights of each feature that has ids, with the feature's index.
    tables: Vec<(usize, Embedding)>,
    /// The indices of the numeric features, which `weight` covers.
    numeric: Vec<usize>,
    weight: Option<Tensor>,
    bias: Tensor,
}

/// All features side by side, in the order of their names: numbers as they are, and ids as their embedding.
/// Ids with no embedding become counts (one-hot).
#[derive(Debug)]
#[doc(alias("DenseFeatures", "input_layer"))]
pub struct DeepInput {
    features: Features,
    /// The index, the width and the embedding of each deep feature.
    inputs: Vec<(usize, i64, Option<Embedding>)>,
}

impl Feature {
    /// Returns how many numbers the feature has in a row, or how many different ids it has.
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

impl Features {
    /// Creates a table for the ids of the feature at this index, under its name.
    fn table(&self, at: usize, vars: Vars, width: i64, init: Init) -> Result<Embedding> {
        let feature = &self.0[at];
        let features = self.clone();
        let table = Embedding::new(&vars / &feature.name, feature.size(&vars)?, width, init)?;
        Ok(table.with_id_source(format!("feature {}", feature.name), move |samples| {
            features.ids(samples, &features.0[at])
        }))
    }
}

impl Encoded {
    fn of(&self, features: &Features) -> Result<&[Values]> {
        if !Arc::ptr_eq(&self.features.0, &features.0) {
            return Err(Error::user("a layer got the values of other features; encode with its own"));
        }
        Ok(&self.values)
    }
}

impl Wide {
    /// Creates the layer over the features that do not have `wide = false`.
    pub fn new(vars: Vars, features: &Features) -> Result<Self> {
        let mut tables = Vec::new();
        let mut numeric = Vec::new();
        let mut width = 0;
        let zero = Init::Constant(0.0);
        for (at, feature) in features.0.iter().enumerate().filter(|(_, feature)| feature.wide) {
            if let Kind::Numeric { .. } = feature.kind {
                width += feature.size(&vars)?;
                numeric.push(at);
            } else {
                tables.push((at, features.table(at, &vars / "tables", 1, zero)?));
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

    /// Returns the linear model's output, as `[rows, 1]`.
    pub fn forward(&self, encoded: &Encoded, batch: &MicroBatch) -> Result<Tensor> {
        let values = encoded.of(&self.features)?;
        let mut summands = vec![self.bias.f_expand([batch.len() as i64, 1], false)?];
        if let Some(weight) = &self.weight {
            let numbers: Vec<_> = self.numeric.iter().filter_map(|&at| values[at].numbers()).collect();
            summands.push(Tensor::f_cat(&numbers, 1)?.f_mm(&weight.f_tr()?)?);
        }
        for (bags, table) in self.tables.iter().filter_map(|(at, table)| Some((values[*at].ids()?, table))) {
            summands.push(table.sum(bags, batch)?);
        }
        Ok(Tensor::f_stack(&summands, 0)?.f_sum_dim_intlist(0, false, None)?)
    }
}

impl DeepInput {
    /// Creates the layer over the features that do not have `deep = false`. An embedding starts as
    /// TensorFlow's does: truncated normal, with a deviation of 1/√width.
    pub fn new(vars: Vars, features: &Features) -> Result<Self> {
        let mut inputs = Vec::new();
        for (at, feature) in features.0.iter().enumerate().filter(|(_, feature)| feature.deep) {
            let size = feature.size(&vars)?;
            if let Some((width, _)) = feature.embedding {
                let init = Init::TruncatedNormal((width as f64).sqrt().recip());
                inputs.push((at, width, Some(features.table(at, vars.clone(), width, init)?)));
            } else if size <= WIDEST_ONE_HOT || matches!(feature.kind, Kind::Numeric { .. }) {
                inputs.push((at, size, None));
            } else {
                return Err(Error::settings(format!(
                    "the feature {:?} would be {size} deep inputs; give it an `embedding`, or `deep = false`",
                    feature.name
                )));
            }
        }
        if inputs.is_empty() {
            return Err(Error::settings(
                "every feature has `deep = false`, so the deep part has no input; leave that part out",
            ));
        }
        Ok(Self { features: features.clone(), inputs })
    }

    /// Returns the number of floats in a row of the output.
    pub fn width(&self) -> i64 {
        self.inputs.iter().map(|(_, width, _)| width).sum()
    }

    /// Returns the features side by side, as `[rows, width]`.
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
