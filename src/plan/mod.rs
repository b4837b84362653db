//! The opened data with its settings, and what a dataflow over them is to do. It knows no Timely.

mod builder;
mod checks;
mod epoch;
mod mixing;
mod settings;
mod sizes;
mod spec;
mod token_counts;

pub use builder::Plan;
pub(crate) use builder::Selection;
pub(crate) use epoch::EpochPlan;
pub(crate) use settings::Settings;
pub(crate) use spec::{DataflowSpec, JoinTables, Purpose, Restore};
pub(crate) use token_counts::TokenCounts;
