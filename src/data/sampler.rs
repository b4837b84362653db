//! How an epoch draws its rows by weight, and the weights that a column gives.

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float64Type};
use epochflow_io::schema::cast_strictly;
use serde::Serialize;

use super::arrays::RejectedRows;
use super::samples::Samples;
use crate::{Error, Result};

/// Draws each epoch's rows by weight, with replacement. See [`Pipeline::sampler`](crate::Pipeline::sampler).
///
/// ```
/// use epochflow::data::Sampler;
/// use epochflow::prelude::*;
///
/// let balanced = Pipeline::read("pipelines/data").sampler(Sampler::by_class("label").num_samples(2000));
/// ```
#[derive(Clone, Debug, Serialize)]
#[must_use]
#[doc(alias("WeightedRandomSampler", "oversample", "resample"))]
pub struct Sampler {
    pub(crate) by: SampleBy,
    pub(crate) num_samples: Option<u64>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum SampleBy {
    Column(String),
    Class(String),
    Feedback(String),
}

impl Sampler {
    /// Takes each row's weight from a column of the source, which has finite numbers from 0 up.
    pub fn by_column(column: &str) -> Self {
        Self { by: SampleBy::Column(column.to_owned()), num_samples: None }
    }

    /// Gives each class the same share of the draws. The source's column has whole numbers or words.
    pub fn by_class(column: &str) -> Self {
        Self { by: SampleBy::Class(column.to_owned()), num_samples: None }
    }

    /// Takes as a row's weight what the model has last [reported](crate::nn::MicroBatch::report) for it under `name`,
    /// in an earlier epoch. A row with no report gets the mean weight, so the first epoch is uniform. One that has
    /// reported 0 is never drawn again.
    pub fn by_feedback(name: &str) -> Self {
        Self { by: SampleBy::Feedback(name.to_owned()), num_samples: None }
    }

    /// Sets the draws of each epoch. The default is the number of rows outside any validation split.
    pub fn num_samples(self, draws: u64) -> Self {
        Self { num_samples: Some(draws), ..self }
    }

    /// Returns the warning of a run that draws so many of so many rows.
    pub(crate) fn announce(&self, draws: u64, rows: u64) -> String {
        let by = match &self.by {
            SampleBy::Column(column) => format!("by the weights in {column:?}"),
            SampleBy::Class(column) => format!("with equal shares for the classes in {column:?}"),
            SampleBy::Feedback(name) => format!("by the model's reports of {name:?}"),
        };
        format!(
            "each epoch draws {draws} samples from {rows} rows {by}, so it may repeat rows and leave others out"
        )
    }
}

/// The number of rows of each class.
pub(crate) type ClassCounts = BTreeMap<u64, u64>;

impl Samples {
    /// Returns the weights in a column. A skipped row gets 0, and so does a bad one that has none.
    pub(crate) fn weights(&self, column: &str, rejected: &RejectedRows) -> Result<Vec<f64>> {
        let values = self.column(column)?;
        if !values.data_type().is_numeric() && *values.data_type() != DataType::Boolean {
            return Err(Error::data(format!(
                "column {column:?} is {}, and cannot be weights; give one number for each row",
                values.data_type()
            )));
        }
        let weight = |(row, value): (usize, Option<f64>)| match value {
            _ if rejected.skipped.contains(&row) => Ok(0.0),
            Some(weight) if weight.is_finite() && weight >= 0.0 => Ok(weight),
            _ if rejected.contains(row) => Ok(0.0),
            _ => {
                let found = value.map_or("null".to_owned(), |value| value.to_string());
                Err(self.error(
                    row,
                    format!("the weight in {column:?} is {found}; give a finite number from 0 up"),
                ))
            }
        };
        let values = cast_strictly(values, &DataType::Float64)?;
        values.as_primitive::<Float64Type>().iter().enumerate().map(weight).collect()
    }

    /// Returns each row's class. A skipped row has none, and a bad one may lack it.
    pub(crate) fn class_keys(&self, column: &str, rejected: &RejectedRows) -> Result<Vec<Option<u64>>> {
        let values = self.column(column)?;
        let has_class: Vec<_> = (0..self.len())
            .map(|row| !rejected.skipped.contains(&row) && (values.is_valid(row) || !rejected.contains(row)))
            .collect();
        let alone = self.replace_records(RecordBatch::try_from_iter([(column, values.clone())])?)?;
        let mut classes = alone.split(&has_class.clone().into())?.0.groups(column)?.into_iter();
        Ok(has_class.into_iter().map(|has_class| if has_class { classes.next() } else { None }).collect())
    }
}
