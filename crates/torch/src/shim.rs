//! libtorch's threads, version counters, TorchScript buffers and unbound kernels, through C++.

use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock};

use tch::{CModule, Tensor};
use torch_sys::C_tensor;

use epochflow_core::{Error, Result};

/// The only version of libtorch that tch builds with.
pub const LIBTORCH_VERSION: &str = env!("EPOCHFLOW_LIBTORCH_VERSION");

unsafe extern "C" {
    fn epochflow_parallel_for(
        count: i64,
        closure: *const c_void,
        task: unsafe extern "C" fn(*const c_void, i64),
    );
    fn epochflow_batch_norm_backward(
        gradient: *const C_tensor,
        saved: *const *const C_tensor,
        epsilon: f64,
        results: *mut *mut C_tensor,
    ) -> *const c_char;
    fn epochflow_move_storage(tensor: *const C_tensor, target: *const C_tensor) -> bool;
    fn epochflow_script_buffers(
        module: *const c_void,
        closure: *mut c_void,
        visit: unsafe extern "C" fn(*mut c_void, *const c_char, *mut C_tensor),
    );
    fn epochflow_script_fixed_modes(module: *const c_void, modes: *mut bool) -> *const c_char;
    /// Changes the thread's floating-point mode, which Rust assumes is the default. See [`flush_denormals`].
    fn epochflow_flush_denormals();
    fn epochflow_install_allocator();
    safe fn epochflow_keep_large_blocks();
    safe fn epochflow_warn_once();
    fn epochflow_identity(tensor: *const C_tensor) -> *const c_void;
    fn epochflow_version(tensor: *const C_tensor) -> i64;
}

/// Makes the calling thread treat denormal numbers as zero. Adam's decaying moments would otherwise slow
/// every step.
///
/// This is a deliberate exception to Rust's rules, under which running Rust code in any floating-point mode
/// but the default is undefined behaviour. The compiler may fold or move an operation as if denormals were
/// kept. We accept that, because in our code it can change only whether a tiny result is zero, and no
/// unsafe code here takes an index or a length from a second evaluation of a float.
pub fn flush_denormals() {
    // SAFETY: this is not sound by the language's rules. It is the exception that is recorded above.
    unsafe { epochflow_flush_denormals() };
}

/// Replaces libtorch's CPU allocator with one that can keep large blocks, and registers the kernels of
/// [`intercept`](crate::intercept()). Only the first call does anything.
///
/// libtorch does not synchronise either with its calls, so call this before starting any thread that makes
/// tensors. Nothing here can keep out a thread that the user's program has started earlier.
pub fn extend_libtorch() {
    crate::intercept::epochflow_install_interceptor();
    crate::read_hook::install();
    // SAFETY: the allocator is never destroyed, and the caller has no other thread in libtorch yet.
    unsafe { epochflow_install_allocator() };
}

/// Gives the calling thread an intra-op pool of `threads` for libtorch's kernels.
///
/// The thread flushes denormals, and the pool inherits that when it starts. After [`extend_libtorch`], the
/// thread's largest tensors are kept for reuse when they are freed. Each of libtorch's warnings is printed once.
pub fn prepare_compute_thread(threads: usize) {
    flush_denormals();
    epochflow_keep_large_blocks();
    epochflow_warn_once();
    // The first query makes a thread adopt the process-wide value, which must not happen later.
    tch::get_num_threads();
    tch::set_num_threads(i32::try_from(threads).unwrap_or(i32::MAX));
    if threads > 1 {
        crate::spinning::stop_spinning();
    }
}

/// Makes `tensor` use the memory of `target`, a contiguous tensor of the same shape and type.
///
/// Views of it follow, if it covers its whole storage as a newly made tensor does.
///
/// This relies on the [step protocol](crate#the-step-protocol): its old memory is freed, so no other thread
/// and no [`Floats`](crate::Floats) may be using that.
pub fn share_memory(tensor: &mut Tensor, target: &Tensor) -> Result<()> {
    // SAFETY: both are live. The storage keeps its size, and keeps `target` alive.
    if !unsafe { epochflow_move_storage(tensor.as_ptr(), target.as_ptr()) } {
        tensor.f_set_data(target)?;
    }
    Ok(())
}

/// Counts the in-place operations that autograd has seen on `tensor`.
#[inline]
pub fn version(tensor: &Tensor) -> i64 {
    // SAFETY: the pointer is that of a live tensor, which is only read.
    unsafe { epochflow_version(tensor.as_ptr()) }
}

/// Returns a number that all handles to a tensor share, but not its views, for as long as it lives.
pub(crate) fn identity(tensor: &Tensor) -> usize {
    // SAFETY: the pointer is that of a live tensor, which is only read.
    unsafe { epochflow_identity(tensor.as_ptr()) }.addr()
}

/// Returns the gradients of input, weight and bias for a normalisation with fixed statistics.
///
/// `saved` holds the input, weight, mean and variance.
pub fn batch_norm_backward(
    gradient: &Tensor,
    saved: [&Tensor; 4],
    epsilon: f64,
) -> Result<(Tensor, Tensor, Tensor)> {
    let saved = saved.map(Tensor::as_ptr);
    let mut results = [std::ptr::null_mut(); 3];
    // SAFETY: the tensors are live, and on success each result is a new tensor that we own.
    unsafe {
        let failure =
            epochflow_batch_norm_backward(gradient.as_ptr(), saved.as_ptr(), epsilon, results.as_mut_ptr());
        outcome(failure).map_err(|cause| Error::user(cause).within("BatchNorm's backward pass"))?;
        Ok(results.map(|result| Tensor::from_ptr(result)).into())
    }
}

/// Converts what a function of the shim has returned from `attempt`.
///
/// # Safety
/// This thread has not called the shim since.
pub(crate) unsafe fn outcome(failure: *const c_char) -> Result<(), String> {
    // SAFETY: unless it is null, it is a C string that lasts until this thread's next failure.
    if failure.is_null() {
        Ok(())
    } else {
        Err(unsafe { CStr::from_ptr(failure) }.to_string_lossy().into_owned())
    }
}

/// Returns what `named_buffers` gives in PyTorch.
pub fn script_buffers(module: &CModule) -> Vec<(String, Tensor)> {
    unsafe extern "C" fn visit(found: *mut c_void, name: *const c_char, tensor: *mut C_tensor) {
        // SAFETY: `found` is the list below, the name is a C string, and the tensor is ours.
        unsafe {
            let name = CStr::from_ptr(name).to_string_lossy().into_owned();
            (*found.cast::<Vec<(String, Tensor)>>()).push((name, Tensor::from_ptr(tensor)));
        }
    }

    let mut found = Vec::new();
    // SAFETY: the module is live.
    unsafe { epochflow_script_buffers(raw_module(module), (&raw mut found).cast(), visit) };
    found
}

/// Whether a graph has dropout or BatchNorm that stays in one mode, whatever the model is doing.
#[derive(Clone, Copy, Debug, Default)]
pub struct FixedModes {
    pub training: bool,
    pub evaluation: bool,
}

/// Finds the modes that a trace has fixed. A scripted module has none.
pub fn script_fixed_modes(module: &CModule) -> Result<FixedModes> {
    let mut modes = [false; 2];
    // SAFETY: the module is live, and there is room for two answers.
    unsafe { outcome(epochflow_script_fixed_modes(raw_module(module), modes.as_mut_ptr())) }
        .map_err(Error::user)?;
    Ok(FixedModes { training: modes[0], evaluation: modes[1] })
}

fn raw_module(module: &CModule) -> *const c_void {
    const { assert!(size_of::<CModule>() == size_of::<*const c_void>()) };
    // SAFETY: the one field of a `CModule`, which tch keeps private, points to its C++ module.
    unsafe { std::mem::transmute_copy(module) }
}

/// Runs `work` on every item, on the calling thread's intra-op pool.
pub fn for_each_in_parallel<T: Send>(items: Vec<T>, work: impl Fn(T) + Sync) {
    type Task<'a> = &'a (dyn Fn(usize) + Sync);

    unsafe extern "C" fn call(task: *const c_void, index: i64) {
        // SAFETY: `task` points to the `Task` below, which outlives the loop.
        unsafe { (*task.cast::<Task>())(index as usize) }
    }

    if items.len() < 2 || tch::get_num_threads() == 1 {
        return items.into_iter().for_each(work);
    }
    let slots: Vec<_> = items.into_iter().map(|item| Mutex::new(Some(item))).collect();
    let panic = Mutex::new(None);
    let task: Task = &|index| {
        let item = slots[index].lock().unwrap().take().expect("each index comes once");
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(item))) {
            *panic.lock().unwrap() = Some(payload);
        }
    };
    // SAFETY: the call returns only when every task has ended, and no task unwinds.
    unsafe { epochflow_parallel_for(slots.len() as i64, (&raw const task).cast(), call) };
    if let Some(payload) = panic.into_inner().unwrap() {
        resume_unwind(payload);
    }
}

/// Like [`for_each_in_parallel`], and returns one of the errors if there are any.
pub fn try_for_each_in_parallel<T: Send>(items: Vec<T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    let failure = OnceLock::new();
    for_each_in_parallel(items, |item| drop(work(item).map_err(|error| failure.set(error))));
    failure.into_inner().map_or(Ok(()), Err)
}
