//! Learning rates as pure functions of progress, so that they agree on all workers and across a resume.

mod constant;
mod decay;
mod piecewise;
mod progress;
mod ranges;
mod traits;

pub use constant::Constant;
pub use decay::Decay;
pub use piecewise::Piecewise;
pub use progress::{Length, Progress};
pub use ranges::{Ranges, Warmup};
pub use traits::Schedule;
