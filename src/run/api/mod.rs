//! What a user writes: builders that describe a run. `driver` runs it.

mod flags;
mod overrides;
mod phase;
mod pipeline;
mod reading;
mod report;
mod trainer;
mod wiring;

pub use flags::Flags;
pub(super) use phase::{Intervals, Phase};
pub use pipeline::Pipeline;
pub use reading::Reading;
pub use report::Report;
pub(super) use trainer::CheckpointSettings;
pub use trainer::Trainer;
