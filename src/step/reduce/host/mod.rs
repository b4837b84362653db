//! Reduce-scatter, update and all-gather on the CPU.
//!
//! The flat buffer of weights is cut into shards, which the workers own in turn. So whichever layer's
//! gradient is ready, it is spread over all connections.
//!
//! 1. During the backward pass, each worker publishes each gradient in its process's gradient buffer.
//!    A shard that all of them have published leaves for its owner, if that is in another process.
//! 2. When every backward pass is over, a worker sums and updates each of its shards in its process's
//!    one copy of the weights. It sends the shard to each other process, which receives it in place.
//! 3. The step is over in a process when its workers have passed a barrier and all other shards have arrived.
//!
//! A parameter that its optimizer or a stage needs whole is a shard of its own. Its new weights enter the buffer at that barrier.

mod gradient_buffer;
mod reducer;
mod shard;
mod squares;
mod tables;
mod tiles;
mod tree;

pub(super) use reducer::HostReducer;
