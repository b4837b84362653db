//! Steers libtorch's own random operators and BatchNorm while a model runs.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::null;

use tch::{Device, Tensor};
use torch_sys::C_tensor;

use epochflow_core::Result;
use epochflow_core::panics::catch;

unsafe extern "C" {
    pub(crate) safe fn epochflow_install_interceptor();
    fn epochflow_begin_intercepting(
        key: u64,
        batch_norm: unsafe extern "C" fn(*const *mut C_tensor, f64, f64, *mut *mut C_tensor) -> *const c_char,
    );
    safe fn epochflow_end_intercepting() -> bool;
    safe fn epochflow_replay_key(key: &mut u64) -> bool;
    safe fn epochflow_draw_key(key: &mut u64) -> bool;
    fn epochflow_lock_gpu_generator(index: c_int);
    fn epochflow_unlock_gpu_generator(index: c_int);
}

/// The arguments of a call of `batch_norm` in training mode.
pub struct BatchNormCall<'a> {
    pub input: &'a Tensor,
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub running_mean: Option<&'a Tensor>,
    pub running_var: Option<&'a Tensor>,
    pub momentum: f64,
    pub epsilon: f64,
}

/// Returns the output, or `None` to have libtorch compute it.
type Handler<'a> = dyn Fn(&BatchNormCall) -> Result<Option<Tensor>> + 'a;

thread_local! {
    static HANDLER: Cell<Option<*const Handler<'static>>> = const { Cell::new(None) };
    static FAILURE: RefCell<CString> = RefCell::default();
}

/// Puts the earlier handler back when it is dropped.
struct HandlerGuard(Option<*const Handler<'static>>);

impl Drop for HandlerGuard {
    fn drop(&mut self) {
        HANDLER.set(self.0);
    }
}

/// Runs `work`, and also returns whether it drew random numbers from libtorch.
///
/// On this thread, those numbers are then a function of `key` alone, on the CPU and on GPUs. Each BatchNorm that
/// trains goes to `batch_norm`. Calls do not nest.
pub fn intercept<T>(key: u64, batch_norm: &Handler, work: impl FnOnce() -> T) -> (T, bool) {
    struct EndOnPanic;

    impl Drop for EndOnPanic {
        fn drop(&mut self) {
            epochflow_end_intercepting();
        }
    }

    // SAFETY: only the lifetime changes, and the guard takes the pointer away before this function returns.
    let handler = unsafe { std::mem::transmute::<*const Handler, *const Handler<'static>>(batch_norm) };
    let _handler = HandlerGuard(HANDLER.replace(Some(handler)));
    // SAFETY: the callback does not unwind.
    unsafe { epochflow_begin_intercepting(key, call_handler) };
    let _end = EndOnPanic;
    (work(), epochflow_end_intercepting())
}

/// Returns the key with which a later [`intercept`] draws what the current one will from now on, or `None` outside one.
pub fn replay_key() -> Option<u64> {
    let mut key = 0;
    epochflow_replay_key(&mut key).then_some(key)
}

/// Draws a key from the current [`intercept`], for a kernel that stands in for a random operator.
pub fn draw_key() -> Option<u64> {
    let mut key = 0;
    epochflow_draw_key(&mut key).then_some(key)
}

/// Runs `work` with libtorch's own BatchNorm.
pub fn without_batch_norm_handler<T>(work: impl FnOnce() -> T) -> T {
    let _handler = HandlerGuard(HANDLER.take());
    work()
}

unsafe extern "C" fn call_handler(
    tensors: *const *mut C_tensor,
    momentum: f64,
    epsilon: f64,
    output: *mut *mut C_tensor,
) -> *const c_char {
    // SAFETY: `intercept` keeps the handler alive for as long as the pointer is set.
    let Some(handler) = HANDLER.get().map(|handler| unsafe { &*handler }) else { return null() };
    // SAFETY: the kernel lends five tensors for this call, of which all but the first may be null.
    let lent = unsafe { tensors.cast::<[*mut C_tensor; 5]>().read() }
        .map(|tensor| (!tensor.is_null()).then(|| ManuallyDrop::new(unsafe { Tensor::from_ptr(tensor) })));
    let [input, weight, bias, running_mean, running_var] = lent.each_ref().map(Option::as_deref);
    let handled = catch(|| {
        let input = input.expect("the kernel has checked it");
        let call = BatchNormCall { input, weight, bias, running_mean, running_var, momentum, epsilon };
        without_batch_norm_handler(|| handler(&call))
    });
    match handled {
        Ok(None) => null(),
        Ok(Some(result)) => {
            // SAFETY: `output` is the kernel's slot, and the kernel frees what is put there.
            unsafe { *output = ManuallyDrop::new(result).as_mut_ptr() };
            null()
        }
        Err(error) => FAILURE.with_borrow_mut(|text| {
            // An error's text has its control characters escaped, so it holds no zero byte.
            *text = CString::new(error.to_string()).unwrap_or_default();
            text.as_ptr()
        }),
    }
}

/// While it lives, no model's pass draws from the generator of a GPU.
#[must_use]
pub struct GpuGeneratorLock {
    index: c_int,
    /// The thread that locks must unlock.
    _not_send: PhantomData<*const ()>,
}

impl GpuGeneratorLock {
    /// Returns `None` for the CPU, where each pass has a generator of its own. The calling thread must not be
    /// inside [`intercept`], or hold such a lock.
    pub fn new(device: Device) -> Option<Self> {
        let Device::Cuda(index) = device else { return None };
        let index = index as c_int;
        // SAFETY: every index has a mutex, and this thread unlocks it on drop.
        unsafe { epochflow_lock_gpu_generator(index) };
        Some(Self { index, _not_send: PhantomData })
    }
}

impl Drop for GpuGeneratorLock {
    fn drop(&mut self) {
        // SAFETY: this thread holds the mutex.
        unsafe { epochflow_unlock_gpu_generator(self.index) };
    }
}
