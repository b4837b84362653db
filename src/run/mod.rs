//! Runs a pipeline from start to end.
//!
//! | folder | job |
//! |---|---|
//! | `api` | What a user writes: the pipeline, the trainer, its phases and the flags. |
//! | `driver` | Builds the dataflows, and decides when to evaluate, to save and to stop. |
//! | `callbacks` | The user's part in those decisions. |
//! | `checkpoint` | Writes and finds checkpoints. |
//! | `directory` | The run directory's names, checksums and lock. |
//! | `output` | The display, the logs and the predictions. |

mod api;
pub mod callbacks;
pub(crate) mod checkpoint;
pub(crate) mod directory;
mod driver;
mod output;

pub use api::{Flags, Pipeline, Reading, Report, Trainer};
