//! The process group, through which every collective goes. It is the counterpart of PyTorch's `ProcessGroup`.
//!
//! Serializable values, [`HostTensor`] among them, can be broadcast, gathered and all-gathered. Tensors
//! can be summed in place, and slices of floats can be sent from one process to another without a copy.

mod all_gather;
mod host_tensor;
mod local;
mod nccl;
mod process_group;
mod tensors;

pub(crate) use host_tensor::HostTensor;
pub(crate) use process_group::ProcessGroup;
