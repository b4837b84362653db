//! What to read, and how, as the user says it. Nothing here opens a file.

mod budget;
mod builder;
mod csv;
mod inherited;
mod mixture;
mod nulls;
mod settings;
mod shares;

pub(super) use self::budget::Budget;
pub(super) use self::builder::Location;
pub use self::builder::Source;
pub use self::csv::Csv;
pub(crate) use self::inherited::{Pinned, TrainingSchema};
pub use self::mixture::Mixture;
pub(super) use self::nulls::Constraint;
pub use self::nulls::Nulls;
pub(crate) use self::shares::Shares;
pub use self::shares::StoppingStrategy;
