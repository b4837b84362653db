//! Operators with kernels of our own, for `f32` on x86-64 with AVX2 or AVX-512.
//!
//! Each file has an operator, its kernel, and its `reference` in libtorch's operators. The reference runs on other
//! devices and types, under autocast, and for a second derivative. `tests.rs` compares the two, and
//! `benches/kernels.rs` times them.
//!
//! Which of them runs depends only on the operands, the processor's type and the thread count, and so does the
//! order of every sum.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

mod activation;
mod attention;
mod batch_norm;
mod convolution;
mod copy;
mod cpu;
mod cross_entropy;
mod deferred;
mod dense;
mod dropout;
mod function;
mod layer_norm;
mod linear;
mod pooling;
mod prefetch;
mod product;
mod product_sum;
mod rows;
mod softmax;
mod sparse;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod tile;
mod vector;
mod window;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use activation::{Activation, activate};
pub use attention::{AttentionOptions, attention};
pub use batch_norm::ChannelsLast;
pub use convolution::conv2d;
pub use cpu::{Capability, has_kernels, with_capability};
pub use cross_entropy::{cross_entropy_sum, linear_cross_entropy_sum};
pub use deferred::DeferredGradients;
pub use dropout::dropout;
pub use layer_norm::layer_norm;
pub use linear::linear;
pub use pooling::max_pool2d;
pub use product_sum::ProductSum;
pub use tile::multiply_add_at_peak;
pub use window::Window;
