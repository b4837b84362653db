//! Sums the workers' gradients and updates the weights.
//!
//! `updater` decides what a step does, the same on every worker. A `Reducer` does the arithmetic and the
//! traffic: `host` on the CPU, and `gpu` on CUDA. `host::tree` fixes the order of the additions.

mod gpu;
mod host;
mod initial_state;
mod reducer;
mod stages;
mod updater;

pub(super) use stages::GradientStages;
pub(crate) use updater::Updater;
pub(super) use updater::Verdict;
