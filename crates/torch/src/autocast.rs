//! libtorch's autocast, which tch binds only for CUDA and `f16`.

use std::ffi::c_int;

use tch::{Device, Kind};

unsafe extern "C" {
    safe fn epochflow_swap_autocast(cuda: bool, scalar_type: c_int) -> c_int;
    safe fn epochflow_autocasts(cuda: bool) -> bool;
}

/// A guard under which this thread's products and convolutions on one kind of device use a narrow type.
#[must_use]
pub struct Autocast {
    cuda: bool,
    before: c_int,
}

impl Autocast {
    /// Turns autocast on for `Half` and `BFloat16`, and off for any other kind.
    pub fn to(kind: Kind, device: Device) -> Self {
        // The numbers are those of `c10::ScalarType`.
        let scalar_type = match kind {
            Kind::Half => 5,
            Kind::BFloat16 => 15,
            _ => -1,
        };
        Self { cuda: device.is_cuda(), before: epochflow_swap_autocast(device.is_cuda(), scalar_type) }
    }

    pub fn is_on(device: Device) -> bool {
        epochflow_autocasts(device.is_cuda())
    }
}

impl Drop for Autocast {
    fn drop(&mut self) {
        epochflow_swap_autocast(self.cuda, self.before);
    }
}
