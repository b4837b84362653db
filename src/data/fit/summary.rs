//! One run of rows as moments and counts. Summaries are merged in the order of their rows, so the
//! result does not depend on who made them.

use std::collections::{BTreeMap, HashMap};

use arrow::array::AsArray;
use arrow::datatypes::Float64Type;
use serde::{Deserialize, Serialize};

use super::{Fit, Fitted, Statistics, Transform, Vocabulary, numbers, words};
use crate::data::Samples;
use crate::data::formats::excerpt;
use crate::data::nesting::items;
use crate::{Error, Result};

/// In one column. The exact most common ones cannot be found without counting all.
const MOST_DISTINCT: usize = 1 << 24;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    moments: BTreeMap<String, Vec<Moments>>,
    words: BTreeMap<String, Words>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Words {
    counts: HashMap<String, u64>,
    least_count: u64,
    most_words: usize,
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
    /// By Chan, Golub and LeVeque. For one value it is Welford's step.
    fn merge(&mut self, other: Self) {
        if self.count == 0 || other.count == 0 {
            *self = if self.count == 0 { other } else { *self };
            return;
        }
        let (count, gap) = (self.count + other.count, other.mean - self.mean);
        let share = other.count as f64 / count as f64;
        let squares = self.squares + other.squares + gap * gap * self.count as f64 * share;
        *self = Self {
            count,
            mean: self.mean + gap * share,
            squares,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
        };
    }
}

impl Summary {
    pub(crate) fn of(fit: &Fit, samples: &Samples) -> Result<Self> {
        let (mut summary, schema) = (Self::default(), samples.records().schema_ref());
        for (at, transform) in fit.resolve(schema, false)? {
            let name = schema.field(at).name().clone();
            if let Transform::Index { least_count, most_words } = transform {
                let mut column = samples.records().column(at).clone();
                while let Some((inner, _)) = items(&column) {
                    column = inner;
                }
                let (column, mut counts) = (words(&column, &name)?, HashMap::new());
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
            for (place, value) in values.as_primitive::<Float64Type>().iter().enumerate() {
                match value.filter(|value| !value.is_nan()) {
                    Some(value) if value.abs() < 1e150 => moments[place % width].merge(Moments {
                        count: 1,
                        mean: value,
                        squares: 0.0,
                        min: value,
                        max: value,
                    }),
                    Some(value) => {
                        return Err(samples.error(
                            place / width,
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
        for (name, Words { counts, least_count, most_words }) in self.words {
            let total = counts.values().sum();
            let mut counts: Vec<_> = counts.into_iter().filter(|(_, count)| *count >= least_count).collect();
            counts.sort_unstable_by(|left, right| right.1.cmp(&left.1).then_with(|| left.0.cmp(&right.0)));
            counts.truncate(most_words);
            match fitted.vocabulary(&name) {
                Ok(earlier) => warnings.extend(check_coverage(&name, earlier, &counts, total)?),
                Err(_) => {
                    let words = counts.into_iter().map(|(word, _)| word).collect();
                    fitted.vocabularies.insert(name, Vocabulary::new(words));
                }
            }
        }
        fitted.tasks.extend(fit.tasks());
        fitted.metadata().map(|_| fitted)
    }
}

/// `counts` has the words that a fresh vocabulary would, among `total` values. If `earlier` has none of
/// them, the column would be all zeros, and as a label it would be learnt to perfection.
fn check_coverage(
    column: &str,
    earlier: &Vocabulary,
    counts: &[(String, u64)],
    total: u64,
) -> Result<Option<String>> {
    let unknown: Vec<_> = counts.iter().filter(|(word, _)| earlier.index(word) == 0).collect();
    let Some((commonest, _)) = unknown.first() else { return Ok(None) };
    let problem = format!(
        "the model's vocabulary of {column:?} lacks {} of its {total} training values, such as {}, and gives them \
         the index 0; to replace one from --init-weights, give --refit {column:?} and name the tensors that \
         it sizes in --new-weights; beside an earlier phase's, index a column of another name",
        unknown.iter().map(|(_, count)| count).sum::<u64>(),
        excerpt(commonest)
    );
    if unknown.len() == counts.len() { Err(Error::settings(problem)) } else { Ok(Some(problem)) }
}
