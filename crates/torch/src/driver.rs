//! Questions to NVIDIA's driver that libtorch does not answer.

use std::ffi::{c_int, c_uint};

use crate::libraries::load;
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

/// Returns the driver's error if it is that of a GPU which is lost or not ready, and so may pass.
pub(crate) fn passing_failure() -> Option<c_int> {
    // SAFETY: the signature is that of `cuda.h`.
    let status =
        unsafe { load(LIBRARY).ok()?.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit").ok()?(0) };
    let is_lost = status == 100 && std::env::var_os("CUDA_VISIBLE_DEVICES").is_none();
    // The others are a busy GPU, an ECC error, a system that is not ready, and an unknown error.
    (is_lost || [46, 214, 802, 999].contains(&status)).then_some(status)
}

/// Returns the host and the PCI bus id, which NCCL tells GPUs apart by.
///
/// The MIG instances of one card have those in common, unlike their UUIDs.
pub fn gpu_identity(index: usize) -> Result<(String, String)> {
    let unknown = |cause: String| {
        Error::settings(format!("cannot identify GPU {index} ({cause}); check NVIDIA's driver"))
    };
    let driver = load(LIBRARY).map_err(unknown)?;
    let mut device = 0;
    let mut bus = [0_u8; 32];
    // SAFETY: the signatures are those of `cuda.h`, and counting the GPUs has initialised the driver.
    let statuses = unsafe {
        let get = driver.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet");
        let locate =
            driver.get::<unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int>(b"cuDeviceGetPCIBusId");
        let get = get.map_err(|cause| unknown(cause.to_string()))?;
        let locate = locate.map_err(|cause| unknown(cause.to_string()))?;
        [get(&mut device, index as c_int), locate(bus.as_mut_ptr(), bus.len() as c_int, device)]
    };
    if statuses != [0, 0] {
        return Err(unknown(format!("errors {statuses:?}")));
    }
    // The containers of one host have its boot id, whatever their names.
    let host = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Ok((host, String::from_utf8_lossy(&bus).into_owned()))
}
