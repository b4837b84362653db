//! Pure functions that decide which sample goes where. Nothing here knows Timely or tch.

mod batches;
mod block_index;
mod random;
mod windows;

pub use batches::BatchLayout;
pub use block_index::BlockIndex;
pub use random::{GOLDEN_RATIO, Key, MIXING, Rng, rng_state};
pub use windows::{SampleOrder, reader_of};
