//! libtorch's autocast, which tch binds only for CUDA and `f16`.

use std::ffi::c_int;

use tch::{Device, Kind};

unsafe extern "C" {
    safe fn epochflow_swap_autocast(cuda: bool, scalar_type: c_int) -> c_int;
    safe fn epochflow_autocasts(cuda: bool) -> bool;
}

/// Until it is dropped, this thread's products and convolutions on one kind of device are in a narrow type.
#[must_use]
pub(crate) struct Autocast {
    cuda: bool,
    before: c_int,
}

impl Autocast {
    /// Any kind but `Half` and `BFloat16` turns it off.
    pub(crate) fn to(kind: Kind, device: Device) -> Self {
        // The numbers of `c10::ScalarType`.
        let scalar_type = match kind {
            Kind::Half => 5,
            Kind::BFloat16 => 15,
            _ => -1,
        };
        Self { cuda: device.is_cuda(), before: epochflow_swap_autocast(device.is_cuda(), scalar_type) }
    }

    pub(crate) fn is_on(device: Device) -> bool {
        epochflow_autocasts(device.is_cuda())
    }
}

impl Drop for Autocast {
    fn drop(&mut self) {
        epochflow_swap_autocast(self.cuda, self.before);
    }
}
