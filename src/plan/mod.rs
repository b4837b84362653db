//! The opened data with its settings, and what a dataflow over them is to do. It knows no Timely.

mod builder;
mod checks;
mod epoch;
mod settings;
mod spec;

pub use builder::Plan;
pub(crate) use settings::Settings;
pub(crate) use spec::{DataflowSpec, Purpose, Restore};
