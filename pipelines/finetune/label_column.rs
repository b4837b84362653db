//! Reads the labels of the data.

use std::collections::BTreeSet;
use std::path::PathBuf;

use epochflow::arrow::array::{Array, ArrayRef, AsArray};
use epochflow::arrow::compute::cast;
use epochflow::arrow::datatypes::{DataType, Float64Type};
use epochflow::prelude::*;

/// The copy of the label column whose words the fit pass counts.
pub const COUNTED: &str = "the labels";

/// The labels of some held-out files, which are read before training so that a wrong one costs no work.
pub struct HeldOut {
    pub paths: Vec<PathBuf>,
    pub labels: BTreeSet<String>,
}

impl HeldOut {
    pub fn read(paths: &[PathBuf], column: &str, flags: &Flags) -> Result<Self> {
        let values =
            discrete(&flags.reading.apply_to(Source::files(paths).columns([column])).load()?, column)?;
        let words =
            cast(values.as_list_opt::<i32>().map_or(&values, |lists| lists.values()), &DataType::Utf8)?;
        let labels = words.as_string::<i32>().iter().flatten().map(str::to_owned).collect();
        Ok(Self { paths: paths.to_vec(), labels })
    }
}

/// Returns the labels as words or whole numbers. pandas writes those as floats once one is missing.
pub fn discrete(samples: &Samples, column: &str) -> Result<ArrayRef> {
    let values = samples.column(column)?;
    if !values.data_type().is_floating() {
        return Ok(values.clone());
    }
    let floats = cast(values, &DataType::Float64)?;
    match floats.as_primitive::<Float64Type>().iter().position(|value| value.is_some_and(|value| value.fract() != 0.0)) {
        Some(row) => Err(samples.error(row, format!("column {column:?} has a fraction, and finetune does no regression; give --label a column of classes"))),
        None => Ok(cast(values, &DataType::Int64)?),
    }
}
