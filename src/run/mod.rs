//! Pipelines: the wiring of the operators, the shared flags, the display and the run directory.

mod applying;
pub mod callbacks;
mod checks;
mod course;
mod crew;
pub(crate) mod directory;
mod display;
mod fitting;
mod flags;
mod leader;
mod mail;
mod mirror;
mod opening;
mod phase;
mod pipeline;
mod predictions;
mod reading;
mod recorder;
mod sample_log;
mod saver;
mod scoring;
mod split;
mod store;
mod tensorboard;
mod terms;
mod trainer;
mod training;

pub use flags::Flags;
pub use pipeline::Pipeline;
pub use reading::Reading;
pub use scoring::Evaluation;
pub use trainer::{Report, Trainer};
