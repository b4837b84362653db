//! Pure functions that decide which sample goes where. Nothing here knows Timely or tch.

mod batches;
mod block_index;
mod random;
mod windows;

pub(crate) use batches::Cut;
pub(crate) use block_index::BlockIndex;
pub(crate) use random::Key;
pub use random::Rng;
pub(crate) use random::{GOLDEN_RATIO, MIXING};
pub(crate) use windows::{Order, deal};
