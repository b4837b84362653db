//! What to read, and how, as the user says it. Nothing here opens a file.

mod budget;
mod builder;
mod csv;
mod mixture;
mod nulls;
mod settings;
mod shares;

pub(super) use self::budget::Budget;
pub(super) use self::builder::Location;
pub use self::builder::Source;
pub(crate) use self::builder::TrainingSchema;
pub use self::csv::Csv;
pub use self::mixture::Mixture;
pub(super) use self::nulls::Constraint;
pub use self::nulls::Nulls;
pub(crate) use self::shares::Shares;
pub use self::shares::StoppingStrategy;
