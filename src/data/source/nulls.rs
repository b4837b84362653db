//! What a source may say about its columns' nulls, widths and classes.

use std::fmt::Display;
use std::str::FromStr;

/// What a null becomes, in a column or in its lists.
///
/// With no rule, a null reaches the stages as it is, and is an error once a tensor is made of it.
/// It also parses from `error`, `skip`, `nan` or a value to fill with.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Nulls {
    /// The null makes a [bad row](crate::Source::skip_bad_rows).
    Error,
    /// The null's row is left out, however many there are. The audit counts those as dropped.
    Skip,
    /// The null becomes NaN. A column of whole numbers becomes one of floats.
    Nan,
    /// The null becomes a value in the column's type. Make this with [`fill`](Self::fill).
    #[non_exhaustive]
    Fill(String),
}

impl Nulls {
    /// Fills nulls with a number or a word.
    pub fn fill(value: impl Display) -> Self {
        Self::Fill(value.to_string())
    }
}

impl FromStr for Nulls {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match &text.to_lowercase()[..] {
            "error" => Self::Error,
            "skip" => Self::Skip,
            "nan" => Self::Nan,
            _ => Self::fill(text.strip_prefix("fill:").unwrap_or(text)),
        })
    }
}

/// What a source says about some of its columns.
#[derive(Clone, Debug)]
pub(in crate::data) enum Constraint {
    Nulls(Nulls),
    Width(i64),
    Classes(i64),
}
