//! Finding GPUs, and streams on them. CUDA is loaded only when a run asks for it.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;
use tch::{Device, Tensor};
use torch_sys::C_tensor;

use crate::{Error, Result};

unsafe extern "C" {
    safe fn epochflow_use_gpu(index: c_int) -> *const c_char;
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

/// The library stays for as long as the process. The error is the loader's own text.
pub(super) fn load(name: &str) -> Result<&'static Library, String> {
    // SAFETY: these are libtorch's and NVIDIA's libraries, whose initialisers any thread may run.
    let library = unsafe { Library::new(name) }.map_err(|cause| cause.to_string())?;
    Ok(Box::leak(Box::new(library)))
}

/// How many GPUs this process may use. None is an error.
pub(crate) fn count_gpus() -> Result<usize> {
    static COUNT: OnceLock<Result<usize>> = OnceLock::new();
    let count = || {
        load("libtorch_cuda.so").map_err(|cause| {
            Error::settings(format!("--device cuda needs a libtorch with CUDA ({cause}); install the CUDA wheel of torch {}, or use --device cpu", super::LIBTORCH_VERSION))
        })?;
        usize::try_from(tch::Cuda::device_count()).ok().filter(|&count| count > 0).ok_or_else(|| {
            Error::settings(
                "--device cuda finds no GPU; run `epochflow doctor --device cuda`, and check that the program has not seeded libtorch or asked it about CUDA before; or use --device cpu",
            )
        })
    };
    COUNT.get_or_init(count).clone()
}

/// Makes `device` the calling thread's, if it is a GPU.
pub(crate) fn use_device(device: Device) -> Result<()> {
    let Device::Cuda(index) = device else { return Ok(()) };
    check(epochflow_use_gpu(index as c_int))
}

/// A tensor of the host on `device`, by way of pinned memory so that the host does not wait.
pub(crate) fn upload(tensor: Tensor, device: Device) -> Result<Tensor> {
    if tensor.device() == device {
        return Ok(tensor);
    }
    Ok(pinned(&tensor, device)?.f_to_device_(device, tensor.f_kind()?, true, false)?)
}

fn pinned(tensor: &Tensor, device: Device) -> Result<Tensor> {
    Ok(tensor.f_internal_pin_memory(device)?)
}

/// A stream that runs beside the one that has all of libtorch's kernels.
pub(crate) struct SideStream {
    device: Device,
    stream: *mut c_void,
    /// The `cudaStream_t`.
    pub(super) handle: *mut c_void,
}

// SAFETY: it only names a stream, and any thread may use one.
unsafe impl Send for SideStream {}
// SAFETY: as above.
unsafe impl Sync for SideStream {}

impl SideStream {
    pub(crate) fn new(gpu: usize) -> Result<Self> {
        let (mut stream, mut handle) = (null_mut(), null_mut());
        // SAFETY: both pointers are to live places.
        check(unsafe { epochflow_new_stream(gpu as c_int, &mut stream, &mut handle) })?;
        Ok(Self { device: Device::Cuda(gpu), stream, handle })
    }

    /// Its later work waits for the main stream's work so far.
    pub(super) fn follow_main(&self) -> Result<()> {
        // SAFETY: the stream is live.
        check(unsafe { epochflow_follow(self.stream) })
    }

    /// Blocks until its work is done.
    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        check(unsafe { epochflow_wait_for(self.stream) })
    }

    /// Like [`upload`], but beside the running kernels. It returns when the copy is there.
    pub(crate) fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        let (pinned, mut copy) = (pinned(tensor, self.device)?, null_mut());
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
    unsafe { super::shim::outcome(failure) }.map_err(|cause| Error::cluster(cause).within("CUDA failed"))
}
