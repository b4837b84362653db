//! Questions to NVIDIA's driver that libtorch does not answer.

use std::ffi::{c_int, c_uint};

use crate::cuda::load;
use epochflow_core::{Error, Result};

const LIBRARY: &str = "libcuda.so.1";

/// Returns the newest CUDA version that the driver supports, as major and minor.
///
/// It fails if the driver does not start or has no GPU.
pub fn driver_version() -> Result<(i32, i32)> {
    let missing = |cause: String| {
        Error::settings(format!(
            "NVIDIA's driver is not there ({cause}); install it, or give the container its GPUs"
        ))
    };
    let driver = load(LIBRARY).map_err(missing)?;
    let mut version = 0;
    // SAFETY: the signatures are those of `cuda.h`, and the pointer is to a live place.
    let status = unsafe {
        let ask = driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDriverGetVersion");
        let start = driver.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit");
        let ask = ask.map_err(|cause| missing(cause.to_string()))?;
        let start = start.map_err(|cause| missing(cause.to_string()))?;
        ask(&mut version);
        start(0)
    };
    // The numbers are `CUresult`'s.
    let advice = match (status, std::env::var("CUDA_VISIBLE_DEVICES")) {
        (0, _) => return Ok((version / 1000, version % 1000 / 10)),
        (100 | 101, Ok(visible)) => {
            &format!("CUDA_VISIBLE_DEVICES is {visible:?}; unset it, or name GPUs that exist")
        }
        (100, _) => "it finds no GPU; check nvidia-smi",
        (34, _) => "the library is the toolkit's stub; take its `stubs` directory off LD_LIBRARY_PATH",
        (802, _) => "the system is not ready; start NVIDIA's fabric manager",
        (803 | 804, _) => "the library and the kernel's module differ; reboot after an update",
        _ => "check nvidia-smi",
    };
    Err(Error::settings(format!("NVIDIA's driver does not start (error {status}): {advice}")))
}

/// Returns a GPU's UUID, which is the same however each process numbers its GPUs.
pub fn gpu_identity(index: usize) -> Result<[u8; 16]> {
    let unknown = |cause: String| {
        Error::settings(format!("cannot identify GPU {index} ({cause}); check NVIDIA's driver"))
    };
    let driver = load(LIBRARY).map_err(unknown)?;
    let mut device = 0;
    let mut uuid = [0; 16];
    // SAFETY: the signatures are those of `cuda.h`, and counting the GPUs has initialised the driver.
    let statuses = unsafe {
        let get = driver.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet");
        let identify =
            driver.get::<unsafe extern "C" fn(*mut [u8; 16], c_int) -> c_int>(b"cuDeviceGetUuid_v2");
        let get = get.map_err(|cause| unknown(cause.to_string()))?;
        let identify = identify.map_err(|cause| unknown(cause.to_string()))?;
        [get(&mut device, index as c_int), identify(&mut uuid, device)]
    };
    if statuses == [0, 0] { Ok(uuid) } else { Err(unknown(format!("errors {statuses:?}"))) }
}
