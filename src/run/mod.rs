//! Pipelines: the wiring of the operators, the shared flags, the display and the run directory.

mod applying;
mod directory;
mod display;
mod flags;
mod pipeline;
mod predictions;
mod recorder;
mod sample_log;
mod saver;
mod scoring;
mod store;
mod tensorboard;
mod terms;
mod trainer;
mod wiring;

pub use flags::Flags;
pub use pipeline::Pipeline;
pub use scoring::Evaluation;
pub use trainer::{Report, Trainer};
