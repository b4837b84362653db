//! libtorch's autocast, which tch binds only for CUDA and `f16`.

use std::ffi::c_int;

use epochflow_core::Result;
use tch::{Device, Kind, Tensor};

unsafe extern "C" {
    safe fn epochflow_swap_autocast(cuda: bool, scalar_type: c_int) -> c_int;
    safe fn epochflow_autocasts(cuda: bool) -> bool;
}

/// The narrow types, with their numbers in `c10::ScalarType`.
const NARROW: [(Kind, c_int); 2] = [(Kind::Half, 5), (Kind::BFloat16, 15)];

/// A guard under which this thread's products and convolutions on one kind of device use a narrow type.
#[must_use]
pub struct Autocast {
    cuda: bool,
    before: c_int,
}

impl Autocast {
    /// Turns autocast on for `Half` and `BFloat16`, and off for any other kind.
    pub fn to(kind: Kind, device: Device) -> Self {
        let scalar_type = NARROW.iter().find(|(narrow, _)| *narrow == kind).map_or(-1, |(_, number)| *number);
        Self { cuda: device.is_cuda(), before: epochflow_swap_autocast(device.is_cuda(), scalar_type) }
    }

    /// Returns the kind that would set autocast to what it is now.
    pub fn kind(device: Device) -> Kind {
        let now = Self::to(Kind::Float, device).before;
        NARROW.iter().find(|(_, number)| *number == now).map_or(Kind::Float, |(kind, _)| *kind)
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

/// Converts a 16-bit float tensor to `f32`, which sums and statistics need. Other types stay as they are.
pub fn widened(tensor: &Tensor) -> Result<Tensor> {
    Ok(match tensor.f_kind()? {
        Kind::Half | Kind::BFloat16 => tensor.f_to_kind(Kind::Float)?,
        _ => tensor.shallow_clone(),
    })
}
