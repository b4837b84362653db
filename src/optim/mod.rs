//! Optimizers, and the [`schedule`]s of their learning rates.
//!
//! On the CPU each worker updates its own shard of the parameters, and keeps only that shard's state.

mod adagrad;
mod adam;
mod assignment;
mod checks;
mod ftrl;
mod lamb;
mod muon;
mod optimizer;
mod recipe;
mod rmsprop;
pub mod schedule;
mod sgd;
mod stages;
#[cfg(test)]
mod tests;

pub use adagrad::Adagrad;
pub use adam::Adam;
pub(crate) use assignment::{Assignment, EMA, RESIDUAL};
pub(crate) use checks::{check_fraction, check_learning_rate, check_positive};
pub use ftrl::Ftrl;
pub use lamb::Lamb;
pub use muon::Muon;
pub use optimizer::{Optimizer, ParameterOptimizer, ParameterUpdate, TensorUpdate, Update};
pub use recipe::Recipe;
pub use rmsprop::RmsProp;
pub use sgd::Sgd;
pub use stages::{ParameterTensor, StageContext};
pub(crate) use stages::{Stage, StageKind};
