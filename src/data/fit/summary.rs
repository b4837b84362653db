//! A chunk of rows as moments and counts. Summaries are merged in the order of their rows, so the result does
//! not depend on who made them.

use std::collections::{BTreeMap, HashMap};

use arrow::array::AsArray;
use arrow::datatypes::Float64Type;
use epochflow_io::nesting::items;
use serde::{Deserialize, Serialize};

use super::apply::{numbers, words};
use super::counts::Words;
use super::fitted::{Fitted, Statistics, Vocabulary};
use super::spec::{Fit, Transform};
use crate::data::samples::Samples;
use crate::{Error, Result};

/// The limit on one column's words. The exact most common ones cannot be found without counting all.
const MOST_DISTINCT: usize = 1 << 24;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct FitSummary {
    moments: BTreeMap<String, Vec<Moments>>,
    words: BTreeMap<String, Words>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Moments {
    count: u64,
    mean: f64,
    /// The sum of the squared distances from the mean, which loses nothing to a large one.
    squares: f64,
    min: f64,
    max: f64,
}

impl Moments {
    /// Merges by the formula of Chan, Golub and LeVeque. For one value it is Welford's step.
    fn merge(&mut self, other: Self) {
        if self.count == 0 || other.count == 0 {
            *self = if self.count == 0 { other } else { *self };
            return;
        }
        let count = self.count + other.count;
        let gap = other.mean - self.mean;
        let fraction = other.count as f64 / count as f64;
        let squares = self.squares + other.squares + gap * gap * self.count as f64 * fraction;
        *self = Self {
            count,
            mean: self.mean + gap * fraction,
            squares,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
        };
    }
}

impl FitSummary {
    pub(crate) fn of(fit: &Fit, samples: &Samples) -> Result<Self> {
        let mut summary = Self::default();
        let schema = samples.records().schema_ref();
        for (at, transform) in fit.resolve(schema, false)? {
            let name = schema.field(at).name().clone();
            if let Transform::Index { least_count, most_words } = transform {
                let mut column = samples.records().column(at).clone();
                while let Some((inner, _)) = items(&column) {
                    column = inner;
                }
                let column = words(&column, &name)?;
                let mut counts = HashMap::new();
                column
                    .as_string::<i32>()
                    .iter()
                    .flatten()
                    .for_each(|word| *counts.entry(word).or_default() += 1);
                let counts = counts.into_iter().map(|(word, count)| (word.to_owned(), count)).collect();
                summary.words.insert(name, Words { counts, least_count, most_words });
                continue;
            }
            let (values, width) = numbers(samples, at)?;
            let mut moments = vec![Moments::default(); width.unwrap_or(1)];
            let width = moments.len();
            for (index, value) in values.as_primitive::<Float64Type>().iter().enumerate() {
                match value.filter(|value| !value.is_nan()) {
                    Some(value) if value.abs() < 1e150 => moments[index % width].merge(Moments {
                        count: 1,
                        mean: value,
                        squares: 0.0,
                        min: value,
                        max: value,
                    }),
                    Some(value) => {
                        return Err(samples.error(
                            index / width,
                            format!(
                                "column {name:?} is {value:e}, which has no statistics; filter the row out"
                            ),
                        ));
                    }
                    None => {}
                }
            }
            summary.moments.insert(name, moments);
        }
        Ok(summary)
    }

    pub(crate) fn merge(&mut self, later: Self) -> Result<()> {
        for (name, moments) in later.moments {
            let total =
                self.moments.entry(name.clone()).or_insert_with(|| vec![Moments::default(); moments.len()]);
            if total.len() != moments.len() {
                return Err(Error::data(format!(
                    "column {name:?} has lists of {} and of {}; give all one length",
                    total.len(),
                    moments.len()
                )));
            }
            total.iter_mut().zip(moments).for_each(|(total, one)| total.merge(one));
        }
        for (name, Words { counts, least_count, most_words }) in later.words {
            let total = self.words.entry(name.clone()).or_insert(Words {
                counts: HashMap::new(),
                least_count,
                most_words,
            });
            counts.into_iter().for_each(|(word, count)| *total.counts.entry(word).or_default() += count);
            if total.counts.len() > MOST_DISTINCT {
                return Err(Error::data(format!(
                    "column {name:?} has over {MOST_DISTINCT} different words; hash it instead"
                )));
            }
        }
        Ok(())
    }

    /// Adds what `fitted` does not have yet. It warns of words that a vocabulary in there lacks.
    pub(crate) fn finish(self, fit: &Fit, mut fitted: Fitted, warnings: &mut Vec<String>) -> Result<Fitted> {
        if self.moments.is_empty() && self.words.is_empty() {
            return Err(Error::data("no row was left to fit on; check the filters"));
        }
        for (name, moments) in self.moments {
            let statistics = |Moments { count, mean, squares, min, max }| Statistics {
                count,
                mean,
                deviation: (squares / count.max(1) as f64).sqrt(),
                min,
                max,
            };
            fitted.statistics.entry(name).or_insert_with(|| moments.into_iter().map(statistics).collect());
        }
        let mut learnt = Vec::new();
        for (name, words) in self.words {
            match fitted.vocabulary(&name) {
                Ok(earlier) => warnings.extend(words.check_against(earlier, &name)?),
                Err(_) => learnt.push((name, Vocabulary::new(words.kept().map(str::to_owned).collect()))),
            }
        }
        fitted.vocabularies.extend(learnt);
        fitted.tasks.extend(fit.tasks());
        fitted.metadata().map(|_| fitted)
    }
}
