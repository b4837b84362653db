//! Statistics and vocabularies of the training data, and the columns that are made with them.
//!
//! `spec` says what to learn, `summary` gathers it from the rows, `fitted` holds the result, and `apply` uses it.

mod apply;
mod counts;
mod fitted;
mod spec;
mod summary;

pub(crate) use self::fitted::LABELS;
pub use self::fitted::{Fitted, Statistics, Vocabulary};
pub(crate) use self::spec::FEATURE;
pub use self::spec::Fit;
pub(crate) use self::summary::FitSummary;
