//! Sums the workers' gradients and updates the weights.
//!
//! `updater` decides what a step does, the same on every worker. A `Reducer` does the arithmetic and the
//! traffic: `host` on the CPU, `gpu` on CUDA, and `split` for both. `host::tree` fixes the order of the additions.

mod gpu;
mod host;
mod initial_state;
mod reducer;
mod split;
mod stages;
mod updater;

pub(super) use host::IncomingWeights;
pub(super) use stages::GradientStages;
pub(crate) use updater::Updater;
pub(super) use updater::Verdict;
