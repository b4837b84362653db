//! What every kind of input becomes: windows that each hold all segments, and what the model must know of them.

use epochflow::arrow::array::ArrayRef;
use epochflow::prelude::*;
use epochflow::tch::Kind;

/// The columns `INPUTS` and `TARGETS` of a window are each `[segments, days, variables]`, in the variables'
/// own units.
pub const INPUTS: &str = "inputs";
pub const TARGETS: &str = "targets";
/// The column of a window's dates: `[1, days, 1]`, in days since 1970. NaN marks a day that is not to be
/// scored or predicted.
pub const DAY: &str = "day";

pub struct Basin {
    pub layout: Layout,
    /// The windows whose targets are the process model's output.
    pub pretraining: Option<Source>,
    pub training: Source,
    pub validation: Option<Source>,
    pub test: Option<Source>,
}

#[derive(Clone)]
pub struct Layout {
    pub segment_column: String,
    pub date_column: String,
    pub segments: ArrayRef,
    /// The graph's weights, as `[segments, segments]`.
    pub adjacency: Option<Vec<f32>>,
    pub inputs: Vec<Variable>,
    pub targets: Vec<Variable>,
}

#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub mean: f32,
    pub deviation: f32,
}

impl Variable {
    /// A constant gets a deviation of 1, so that rounding is never magnified.
    pub fn new(name: &str, mean: f64, deviation: f64) -> Self {
        let deviation = if deviation > 1e-6 * mean.abs() { deviation as f32 } else { 1.0 };
        Self { name: name.to_owned(), mean: mean as f32, deviation }
    }

    /// Measures the mean and deviation of `values`. Returns `None` if all values are NaN.
    pub fn of(name: &str, values: &Tensor) -> Option<Self> {
        let known = values.masked_select(&values.isnan().logical_not()).to_kind(Kind::Double);
        (known.numel() > 0)
            .then(|| Self::new(name, known.mean(None).double_value(&[]), known.std(false).double_value(&[])))
    }
}
