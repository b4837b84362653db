//! All unsafe code: raw tensor memory, the C++ shim, CUDA, NCCL and calls to the operating system.

#![allow(unsafe_code)]

#[cfg(feature = "arrow2")]
mod arrow2;
mod autocast;
mod autograd;
mod cuda;
mod driver;
mod flat;
mod host;
mod matrix;
mod memory;
mod nccl;
mod product;
mod shim;
mod signals;

#[cfg(feature = "arrow2")]
pub(crate) use arrow2::from_arrow2;
pub(crate) use autocast::Autocast;
pub(crate) use autograd::{Saved, attach_backward, backward};
pub(crate) use cuda::{SideStream, count_gpus, upload, use_device};
pub(crate) use driver::{driver_version, gpu_identity};
pub(crate) use flat::{ALIGNMENT, Flat};
pub(crate) use host::{
    all_finite, give_way, keep_freed_memory, keep_send_queue_short, most_open_files, resident_bytes,
    stop_pacing, vectorised,
};
pub(crate) use matrix::{Aligned, Matrix};
pub(crate) use memory::{Floats, bytes_of, fill_floats, overwrite, tensor_from_bytes};
pub(crate) use nccl::Nccl;
pub(crate) use product::product;
pub(crate) use shim::{
    batch_norm_backward, flush_denormals, for_each_in_parallel, prepare_compute_thread, script_buffers,
    share_memory, version,
};
pub(crate) use signals::{CatchSignals, interrupted};

/// The only one that tch builds with.
pub(crate) const LIBTORCH_VERSION: &str = env!("EPOCHFLOW_LIBTORCH_VERSION");
