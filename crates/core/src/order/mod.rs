//! Pure functions that decide which sample goes where. Nothing here knows Timely or tch.

mod batches;
mod block_index;
mod mixing;
mod packing;
mod random;
mod sampling;
mod windows;

pub use batches::{BatchLayout, cut_by_length};
pub use block_index::BlockIndex;
pub use mixing::{Draw, Quota, SourceBlocks, mixed_windows, quotas, ring_order};
pub use packing::{Piece, best_fit, concatenate, emptiest};
pub use random::{GOLDEN_RATIO, Key, MIXING, Rng, rng_state, skip_draws};
pub use sampling::{DrawSlice, deal_draws};
pub use windows::{BLOCKS_THAT_MIX, SampleOrder, reader_of, rows_that_mix};
