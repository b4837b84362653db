//! All of epochflow's unsafe code: raw tensor memory, what tch does not bind, CUDA, NCCL and signal handlers.
//!
//! This crate is internal. Only what `epochflow` re-exports and documents is stable.
//!
//! # The step protocol
//!
//! tch lets safe code write a tensor's memory through any handle to it, so no signature can prove that
//! memory is unshared. [`Flat::view`], [`share_memory`], [`Floats::new`], [`overwrite`] and
//! [`Nccl::all_reduce`] are therefore not marked `unsafe`, although misusing them is a data race.
//! Each states its condition. epochflow meets those by the order of a training step:
//!
//! 1. Models only read the weights, in their forward and backward passes.
//! 2. The update starts after the all-gather that follows every backward pass.
//! 3. The next step starts after the barrier that follows every update. Weights from other processes may still be
//!    arriving then, and a model [waits](with_read_hook) for each parameter before it reads that.

#[cfg(feature = "arrow2")]
mod arrow2;
mod autocast;
mod autograd;
mod crashes;
mod cuda;
mod driver;
mod flat;
mod host;
mod intercept;
mod kernels;
mod libraries;
mod matrix;
mod memory;
mod nccl;
mod operator;
mod read_hook;
mod shim;
mod signals;
mod spinning;
mod writer;

#[cfg(feature = "arrow2")]
pub use arrow2::from_arrow2;
pub use autocast::{Autocast, widened};
pub use autograd::{
    Saved, attach_backward, attach_differentiable_backward, backward, is_grad_enabled, leaves,
    nested_backward,
};
pub use crashes::{CrashNote, ReportCrashes};
pub use cuda::{SideStream, count_gpus, seed_device, upload, use_device, use_tf32};
pub use driver::{driver_version, gpu_identity};
pub use flat::{ALIGNMENT, Flat};
pub use host::{all_finite, keep_freed_memory, lower_thread_priority, release_freed_memory, vectorised};
pub use intercept::{
    BatchNormCall, GpuGeneratorLock, draw_key, intercept, replay_key, without_batch_norm_handler,
};
pub use kernels::*;
pub use libraries::loaded_library;
pub use matrix::{Aligned, Matrix};
pub use memory::{Floats, bytes_of, long_tensor, overwrite, tensor_from_bytes};
pub use nccl::Nccl;
pub use operator::{Formal, Operator, Value};
pub use read_hook::with_read_hook;
pub use shim::{
    FixedModes, LIBTORCH_VERSION, batch_norm_backward, extend_libtorch, flush_denormals,
    for_each_in_parallel, prepare_compute_thread, script_buffers, script_fixed_modes, share_memory,
    try_for_each_in_parallel, version,
};
pub use signals::{CatchSignals, interrupted};
pub use writer::{FloatWriter, fill_floats, write_floats};
