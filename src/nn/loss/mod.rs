//! Losses as sums and counts, so that the batch's loss is never a mean of means.

mod classes;
mod heads;
mod terms;

pub use heads::Loss;
pub(in crate::nn) use heads::kept_places;
pub(crate) use terms::HeadLoss;
pub(super) use terms::Terms;
