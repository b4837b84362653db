//! Reduce-scatter, update and all-gather on the CPU.
//!
//! The flat buffer of weights is cut into shards, which the workers own in turn. So whichever layer's
//! gradient is ready, it is spread over all connections.
//!
//! 1. During the backward pass, each worker publishes each gradient in its process's gradient buffer.
//!    A shard that all of them have published leaves for its owner, if that is in another process.
//! 2. When every backward pass is over, a worker sums and updates each of its shards in its process's
//!    one copy of the weights. It sends them to each other process in the order that the model reads them.
//! 3. The step is over in a process when its workers have passed a barrier. The other shards are received in
//!    place meanwhile, and the next forward pass waits for each as it gets there.
//!
//! A parameter that its optimizer or a stage needs whole is a shard of its own.

mod bf16;
mod gradient_buffer;
mod incoming;
mod reducer;
mod row_lists;
mod shard;
mod squares;
mod tables;
mod tiles;
mod tree;

pub(in crate::step) use incoming::IncomingWeights;
pub(super) use reducer::HostReducer;
