//! The sum and the update on GPUs.
//!
//! Each worker has all weights and all optimizer state on its GPU. All get the same summed gradient
//! and take the same step, so no weights travel. The host waits for the GPU once here, for the
//! gradient's norm, since a gradient that is not finite must not reach a weight.

mod dense;
mod reducer;
mod table;

pub(super) use reducer::GpuReducer;
