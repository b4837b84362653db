//! Finding GPUs, and streams on them. CUDA is loaded only when a run asks for it.

use std::ffi::{c_char, c_int, c_void};
use std::fs;
use std::ptr::null_mut;
use std::sync::OnceLock;

use tch::{Device, Tensor};
use torch_sys::C_tensor;

use epochflow_core::{Error, ErrorKind, Result};

use crate::driver::passing_failure;
use crate::libraries::{load, loaded_library};
use crate::shim::{LIBTORCH_VERSION, outcome};

unsafe extern "C" {
    safe fn epochflow_use_gpu(index: c_int) -> *const c_char;
    safe fn epochflow_seed_gpu(index: c_int, seed: u64) -> *const c_char;
    safe fn epochflow_use_tf32(is_wanted: bool) -> *const c_char;
    fn epochflow_new_stream(
        index: c_int,
        stream: *mut *mut c_void,
        handle: *mut *mut c_void,
    ) -> *const c_char;
    fn epochflow_free_stream(stream: *mut c_void);
    fn epochflow_follow(side: *const c_void) -> *const c_char;
    fn epochflow_wait_for(side: *const c_void) -> *const c_char;
    fn epochflow_copy_on(
        side: *const c_void,
        pinned: *const C_tensor,
        copy: *mut *mut C_tensor,
    ) -> *const c_char;
}

/// Returns how many GPUs this process may use, or an error if there is none.
pub fn count_gpus() -> Result<usize> {
    static COUNT: OnceLock<Result<usize>> = OnceLock::new();
    let count = || {
        load("libtorch_cuda.so").map_err(|cause| {
            Error::settings(format!("--device cuda needs a libtorch with CUDA ({cause}); install the CUDA wheel of torch {LIBTORCH_VERSION}, or use --device cpu"))
        })?;
        load_nvrtc_builtins();
        usize::try_from(tch::Cuda::device_count()).ok().filter(|&count| count > 0).ok_or_else(|| {
            if let Some(status) = passing_failure() {
                return Error::new(
                    ErrorKind::Io,
                    format!("--device cuda finds no GPU, since the driver has error {status}; check nvidia-smi, or use --device cpu"),
                );
            }
            Error::settings(
                "--device cuda finds no GPU; run `epochflow doctor --device cuda`, and check that the program has not seeded libtorch or asked it about CUDA before; or use --device cpu",
            )
        })
    };
    COUNT.get_or_init(count).clone()
}

/// NVRTC opens its builtins by their bare name, and the wheel has them on no search path. Without them, every
/// kernel that libtorch compiles at run time fails. PyTorch's Python side loads them in the same way.
fn load_nvrtc_builtins() {
    let beside = loaded_library("libcudart.so").and_then(|runtime| fs::read_dir(runtime.parent()?).ok());
    for entry in beside.into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(b"libnvrtc-builtins.so.") {
            // Most models do without them, and NVRTC names the file for one that does not.
            let _ = load(entry.path());
        }
    }
}

/// Seeds libtorch's generators of the CPU and of `device`. `tch::manual_seed` would seed every GPU's.
pub fn seed_device(device: Device, seed: u64) -> Result<()> {
    let Device::Cuda(index) = device else {
        tch::manual_seed(seed as i64);
        return Ok(());
    };
    check(epochflow_seed_gpu(index as c_int, seed))
}

/// Lets this process's `f32` products on GPUs use TF32, or gives them the setting that they had before that.
pub fn use_tf32(is_wanted: bool) -> Result<()> {
    check(epochflow_use_tf32(is_wanted))
}

/// Makes `device` the calling thread's, if it is a GPU.
pub fn use_device(device: Device) -> Result<()> {
    let Device::Cuda(index) = device else { return Ok(()) };
    check(epochflow_use_gpu(index as c_int))
}

/// Copies a tensor from the host to `device`, by way of pinned memory so that the host does not wait.
pub fn upload(tensor: Tensor, device: Device) -> Result<Tensor> {
    if tensor.device() == device {
        return Ok(tensor);
    }
    Ok(pinned(&tensor, device)?.f_to_device_(device, tensor.f_kind()?, true, false)?)
}

fn pinned(tensor: &Tensor, device: Device) -> Result<Tensor> {
    Ok(tensor.f_internal_pin_memory(device)?)
}

/// A stream that runs beside the one that has all of libtorch's kernels.
pub struct SideStream {
    device: Device,
    stream: *mut c_void,
    /// The `cudaStream_t`.
    pub(crate) handle: *mut c_void,
}

// SAFETY: it only names a stream, and any thread may use one.
unsafe impl Send for SideStream {}
// SAFETY: as above.
unsafe impl Sync for SideStream {}

impl SideStream {
    pub fn new(gpu: usize) -> Result<Self> {
        let mut stream = null_mut();
        let mut handle = null_mut();
        // SAFETY: both pointers are to live places.
        check(unsafe { epochflow_new_stream(gpu as c_int, &mut stream, &mut handle) })?;
        Ok(Self { device: Device::Cuda(gpu), stream, handle })
    }

    /// Makes this stream's later work wait for the main stream's work so far.
    pub(crate) fn follow_main(&self) -> Result<()> {
        // SAFETY: the stream is live.
        check(unsafe { epochflow_follow(self.stream) })
    }

    /// Blocks until this stream's work is done.
    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        check(unsafe { epochflow_wait_for(self.stream) })
    }

    /// Copies as [`upload`] does, but beside the running kernels. It returns when the copy is complete.
    pub fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        let pinned = pinned(tensor, self.device)?;
        let mut copy = null_mut();
        // SAFETY: the stream and the tensor are live, and on success the copy is a new tensor that we own.
        unsafe {
            check(epochflow_copy_on(self.stream, pinned.as_ptr(), &mut copy))?;
            Ok(Tensor::from_ptr(copy))
        }
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // SAFETY: the shim made it, and nothing else has it.
        unsafe { epochflow_free_stream(self.stream) }
    }
}

fn check(failure: *const c_char) -> Result<()> {
    // SAFETY: every caller passes what the shim has just returned.
    unsafe { outcome(failure) }.map_err(|cause| Error::user(cause).within("CUDA failed"))
}

#[cfg(test)]
mod tests {
    use std::ptr::null;

    use super::*;

    #[test]
    fn nvrtc_compiles_a_kernel_once_cuda_is_loaded() {
        type Create = unsafe extern "C" fn(
            *mut *mut c_void,
            *const c_char,
            *const c_char,
            c_int,
            *const c_void,
            *const c_void,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(*mut c_void, c_int, *const *const c_char) -> c_int;

        // The libraries are loaded whether there is a GPU or not.
        let _ = count_gpus();
        let runtime = loaded_library("libcudart.so").expect("the tests need torch's wheel for CUDA");
        let nvrtc = load(runtime.with_file_name("libnvrtc.so.13")).unwrap();
        let mut program = null_mut();
        // SAFETY: the signatures are those of `nvrtc.h`, and the strings are static.
        let statuses = unsafe {
            let create = nvrtc.get::<Create>(b"nvrtcCreateProgram").unwrap();
            let compile = nvrtc.get::<Compile>(b"nvrtcCompileProgram").unwrap();
            [
                create(&mut program, c"__global__ void kernel() {}".as_ptr(), null(), 0, null(), null()),
                compile(program, 1, &c"--gpu-architecture=sm_90".as_ptr()),
            ]
        };
        assert_eq!(statuses, [0, 0]);
    }
}
