//! Turns columns into each feature's numbers or ids.

use std::sync::Arc;

use arrow::array::{ArrayRef, ListBuilder, StringBuilder};
use tch::Tensor;

use super::feature::{Feature, Features, Kind};
use super::hash;
use crate::data::{Code, Codes};
use crate::device::{Floats, upload};
use crate::nn::Bags;
use crate::{Error, Result, Samples};

/// The most ids that a cross may give for one row.
const MOST_CROSSED: usize = 1 << 16;

/// Each feature's values for some samples, which [`Wide`](super::Wide) and [`DeepInput`](super::DeepInput) take.
#[derive(Debug)]
pub struct Encoded {
    pub(super) features: Features,
    pub(super) values: Vec<Values>,
}

#[derive(Debug)]
pub(super) enum Values {
    Numbers(Tensor),
    Ids(Bags),
}

impl Values {
    pub(super) fn numbers(&self) -> Option<&Tensor> {
        if let Self::Numbers(numbers) = self { Some(numbers) } else { None }
    }

    pub(super) fn ids(&self) -> Option<&Bags> {
        if let Self::Ids(bags) = self { Some(bags) } else { None }
    }
}

impl Encoded {
    /// Returns the `[rows, width]` values of a numeric feature.
    pub fn numbers(&self, feature: &str) -> Option<&Tensor> {
        self.named(feature)?.numbers()
    }

    /// Returns the ids of a feature that is not numeric.
    pub fn ids(&self, feature: &str) -> Option<&Bags> {
        self.named(feature)?.ids()
    }

    fn named(&self, name: &str) -> Option<&Values> {
        self.features.0.iter().position(|feature| feature.name == name).map(|at| &self.values[at])
    }
}

impl Features {
    /// Computes each feature's values. The samples must come through a pipeline that these features have
    /// [prepared](Self::prepare).
    pub fn encode(&self, samples: &Samples) -> Result<Encoded> {
        let values = self.0.iter().map(|feature| match &feature.kind {
            Kind::Numeric { width, scale: Some(_), .. } => {
                samples.floats(&feature.fitted_in(samples)?, *width as i64).map(Values::Numbers)
            }
            Kind::Numeric { width, log2, .. } => {
                upload(feature.numbers(samples, *width, *log2)?, samples.device()).map(Values::Numbers)
            }
            _ => self.ids(samples, feature).map(Values::Ids),
        });
        Ok(Encoded { features: self.clone(), values: values.collect::<Result<_>>()? })
    }

    /// Returns the ids of a feature that is not numeric.
    pub(super) fn ids(&self, samples: &Samples, feature: &Feature) -> Result<Bags> {
        match &feature.kind {
            Kind::Crossed { keys, buckets } => self.cross(samples, feature, keys, *buckets),
            _ => feature.ids(samples),
        }
    }

    fn cross(&self, samples: &Samples, cross: &Feature, keys: &[String], buckets: u64) -> Result<Bags> {
        let raw = |column: &str, separators: &[u8]| {
            map_codes(samples, column, separators, |_, code| Ok(hash::for_cross(code) as i64))
        };
        let parts = keys.iter().map(|key| match self.find(key) {
            Some(Feature { kind: Kind::Hashed(_), column, separators, .. }) => raw(column, separators),
            Some(feature) => feature.ids(samples),
            None => raw(key, &[]),
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let mut bags = Bags::default();
        let mut hashes = Vec::new();
        let mut next = Vec::new();
        for row in 0..samples.len() {
            hashes.clear();
            hashes.push(hash::CROSS_KEY);
            for values in parts.iter().map(|part| part.list(row)) {
                if hashes.len() * values.len() > MOST_CROSSED {
                    return Err(samples.error(
                        row,
                        format!(
                            "the cross {:?} has over {MOST_CROSSED} values; cross shorter lists",
                            cross.name
                        ),
                    ));
                }
                next.extend(
                    hashes
                        .drain(..)
                        .flat_map(|first| values.iter().map(move |&value| hash::join(first, value as u64))),
                );
                std::mem::swap(&mut hashes, &mut next);
            }
            bags.push(hashes.iter().map(|hash| (hash % buckets) as i64));
        }
        Ok(bags)
    }
}

impl Feature {
    /// Returns the name of the feature's fitted column, which `samples` must have.
    fn fitted_in(&self, samples: &Samples) -> Result<String> {
        let column = self.fitted_column();
        let unprepared = |_| {
            Error::user(format!(
                "the feature {:?} has not been fitted; pass the pipeline through Features::prepare",
                self.name
            ))
        };
        samples.column(&column).map_err(unprepared)?;
        Ok(column)
    }

    pub(super) fn numbers(&self, samples: &Samples, width: usize, log2: Option<f64>) -> Result<Tensor> {
        let given = samples.make_floats(&self.column, width)?;
        let numbers = match log2 {
            Some(factor) => given.f_mul_scalar(factor)?.f_log1p_()?.f_div_scalar_(std::f64::consts::LN_2)?,
            None => given.shallow_clone(),
        };
        match Floats::new(numbers.shallow_clone())?.iter().position(|value| !value.is_finite()) {
            None => Ok(numbers),
            Some(at) => Err(samples.error(
                at / width,
                format!(
                    "column {:?} is {}, which makes no finite value of the feature {:?}; mend the row or filter it out, or for NaN give a rule with --nulls",
                    self.column,
                    given.f_view([-1])?.f_double_value(&[at as i64])?,
                    self.name
                ),
            )),
        }
    }

    /// Returns the ids of a feature that is neither numeric nor a cross.
    fn ids(&self, samples: &Samples) -> Result<Bags> {
        let column = &self.column;
        let separators = &self.separators;
        match &self.kind {
            Kind::Bucketized(boundaries) => {
                let numbers = Vec::<f32>::try_from(self.numbers(samples, 1, None)?.f_view([-1])?)?;
                Ok(numbers
                    .into_iter()
                    .map(|value| [boundaries.partition_point(|&edge| edge <= value) as i64])
                    .collect())
            }
            Kind::Hashed(buckets) => map_codes(samples, column, separators, |_, code| {
                Ok((hash::fingerprint(code) % buckets) as i64)
            }),
            Kind::Listed(words) => map_codes(samples, column, separators, |_, code| {
                Ok(code.with_bytes(|word| words.get(word).copied().unwrap_or(0)))
            }),
            Kind::Identity(buckets) => map_codes(samples, column, separators, |row, code| {
                self.identity(samples, row, code, *buckets)
            }),
            _ => map_codes(samples, &self.fitted_in(samples)?, &[], |_, code| {
                Ok(if let Code::Whole(index) = code { index } else { 0 })
            }),
        }
    }

    /// Takes `code` itself as the id, and refuses one that is not below `buckets`.
    fn identity(&self, samples: &Samples, row: usize, code: Code, buckets: u64) -> Result<i64> {
        if let Code::Whole(id) = code
            && (0..buckets as i64).contains(&id)
        {
            return Ok(id);
        }
        let problem = format!(
            "column {:?} is {:?}, but the feature {:?} takes 0 to {}, or -1 for none; \
             raise its `buckets` or hash it",
            self.column,
            code.text(),
            self.name,
            buckets - 1
        );
        Err(samples.error(row, problem))
    }

    pub(super) fn words(&self, samples: &Samples) -> Result<ArrayRef> {
        let columns = samples.codes(&self.column)?;
        let mut lists = ListBuilder::new(StringBuilder::new());
        for row in 0..samples.len() {
            lists.append_value(present(&columns, row, &self.separators).map(|code| Some(code.text())));
        }
        Ok(Arc::new(lists.finish()))
    }
}

fn map_codes(
    samples: &Samples,
    columns: &str,
    separators: &[u8],
    id: impl Fn(usize, Code) -> Result<i64>,
) -> Result<Bags> {
    let columns = samples.codes(columns)?;
    let mut bags = Bags::default();
    let mut ids = Vec::new();
    for row in 0..samples.len() {
        present(&columns, row, separators).try_for_each(|code| id(row, code).map(|id| ids.push(id)))?;
        bags.push(ids.drain(..));
    }
    Ok(bags)
}

/// Returns a row's values. As in TensorFlow, -1 and the empty text stand for no value. Digits are a number
/// however they are stored.
fn present<'a>(columns: &'a [Codes], row: usize, separators: &'a [u8]) -> impl Iterator<Item = Code<'a>> {
    let codes = columns.iter().flat_map(move |column| column.of(row)).flat_map(move |code| {
        let text = if let (Code::Text(text), [_, ..]) = (code, separators) { Some(text) } else { None };
        let pieces = text.into_iter().flat_map(|text| text.split(|byte| separators.contains(byte)));
        pieces.map(Code::Text).chain(text.is_none().then_some(code)).map(Code::parsed)
    });
    codes.filter(|code| !matches!(code, Code::Whole(-1) | Code::Text([])))
}
