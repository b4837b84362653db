//! Pipelines: the wiring of the operators, the shared flags, the display and the run directory.

mod directory;
mod display;
mod flags;
mod pipeline;
mod recorder;
mod sample_log;
mod saver;
mod store;
mod terms;
mod trainer;
mod wiring;

pub use flags::Flags;
pub use pipeline::Pipeline;
pub use trainer::{Report, Trainer};
