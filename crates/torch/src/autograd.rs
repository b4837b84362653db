//! Autograd functions whose backward is written in Rust, and a backward pass that hands on each gradient early.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;

use tch::Tensor;
use torch_sys::C_tensor;

use crate::memory::Floats;
use crate::shim::version;
use epochflow_core::{Error, Result};

type Backward = Box<dyn FnMut(&Tensor) -> Result<Vec<Option<Tensor>>> + Send>;

type Deliver<'a> = &'a mut dyn FnMut(usize, Tensor) -> Result<()>;

struct Closure {
    inputs: usize,
    backward: Mutex<Backward>,
}

enum Failure {
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

thread_local! {
    /// Carries a failure past the C++ engine, which runs nodes on the thread that called it.
    static FAILURE: Cell<Option<Failure>> = const { Cell::new(None) };
    /// Whether a backward function is running a pass of its own, whose gradients are not whole yet.
    static IS_NESTED: Cell<bool> = const { Cell::new(false) };
}

unsafe extern "C" {
    fn epochflow_attach_backward(
        output: *const C_tensor,
        inputs: *const *const C_tensor,
        count: usize,
        closure: *mut c_void,
        backward: unsafe extern "C" fn(*mut c_void, *mut C_tensor, *mut *mut C_tensor) -> bool,
        release: unsafe extern "C" fn(*mut c_void),
        is_differentiable: bool,
    ) -> bool;
    safe fn epochflow_is_grad_enabled() -> bool;
    fn epochflow_leaves(
        output: *const C_tensor,
        excluded: *const *const C_tensor,
        count: usize,
        list: *mut c_void,
        take: unsafe extern "C" fn(*mut c_void, *mut C_tensor),
    );
    fn epochflow_hook(
        parameter: *const C_tensor,
        closure: *mut c_void,
        index: usize,
        deliver: unsafe extern "C" fn(*mut c_void, usize, *mut C_tensor) -> bool,
    );
    fn epochflow_unhook(parameter: *const C_tensor);
}

/// A tensor that is kept for a backward function, outside autograd.
pub struct Saved {
    tensor: Tensor,
    version: i64,
}

impl Saved {
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let tensor = tensor.f_detach()?;
        Ok(Self { version: version(&tensor), tensor })
    }

    /// Keeps the tensor with its place in the graph, which is safe only for a function's input.
    pub(crate) fn with_history(tensor: &Tensor) -> Self {
        Self { version: version(tensor), tensor: tensor.shallow_clone() }
    }

    pub(crate) fn floats(&self) -> Result<Floats> {
        Floats::of(self.get()?)
    }

    pub fn get(&self) -> Result<&Tensor> {
        if version(&self.tensor) != self.version {
            return Err(Error::user(
                "a layer's input was changed in place after its use, or the output of its ReLU; change a copy",
            ));
        }
        Ok(&self.tensor)
    }
}

/// Makes `output`, which was computed outside autograd, a function of `inputs`.
///
/// `backward` maps the output's gradient to one gradient per input. It must not hold `output`
/// itself, which would keep the graph alive for ever.
pub fn attach_backward(
    output: Tensor,
    inputs: &[&Tensor],
    backward: impl FnMut(&Tensor) -> Result<Vec<Option<Tensor>>> + Send + 'static,
) -> Result<Tensor> {
    attach(output, inputs, Box::new(backward), false)
}

/// Like [`attach_backward`], but the function has a second derivative: while [`is_grad_enabled`], `backward` must
/// compute its results from the inputs themselves, with operators that autograd records.
pub fn attach_differentiable_backward(
    output: Tensor,
    inputs: &[&Tensor],
    backward: impl FnMut(&Tensor) -> Result<Vec<Option<Tensor>>> + Send + 'static,
) -> Result<Tensor> {
    attach(output, inputs, Box::new(backward), true)
}

/// Returns whether autograd records this thread's operators.
pub fn is_grad_enabled() -> bool {
    epochflow_is_grad_enabled()
}

fn attach(output: Tensor, inputs: &[&Tensor], backward: Backward, is_differentiable: bool) -> Result<Tensor> {
    let pointers: Vec<_> = inputs.iter().map(|input| input.as_ptr()).collect();
    let closure = Closure { inputs: inputs.len(), backward: Mutex::new(backward) };
    let closure = Box::into_raw(Box::new(closure)).cast();
    // SAFETY: the tensors are live, and the node owns the closure until it calls `release`.
    let attached = unsafe {
        let count = pointers.len();
        epochflow_attach_backward(
            output.as_ptr(),
            pointers.as_ptr(),
            count,
            closure,
            call,
            release,
            is_differentiable,
        )
    };
    if !attached {
        return Err(Error::user(format!("a {:?} tensor cannot have a gradient", output.kind())));
    }
    Ok(output)
}

/// Runs the backward pass of the scalar `loss`. As soon as one of `parameters` has its whole gradient,
/// `deliver` gets that, with the parameter's index. It is not called for those that `loss` does not depend on.
pub fn backward(loss: &Tensor, parameters: &[&Tensor], mut deliver: Deliver) -> Result<()> {
    // SAFETY: the tensors are live. Only this thread runs their hooks, which are gone before `deliver` is.
    let result = unsafe {
        for (index, parameter) in parameters.iter().enumerate() {
            epochflow_hook(parameter.as_ptr(), (&raw mut deliver).cast(), index, hook);
        }
        let result = Tensor::f_run_backward(&[loss], parameters, false, false);
        parameters.iter().for_each(|parameter| epochflow_unhook(parameter.as_ptr()));
        result
    };
    with_failure(result).map(drop)
}

/// Returns the gradient of the scalar `loss` for each of `leaves`, from within a backward function. None of them is
/// delivered.
pub fn nested_backward(loss: &Tensor, leaves: &[&Tensor]) -> Result<Vec<Option<Tensor>>> {
    nested(loss, leaves, false)
}

/// Like [`nested_backward`], but autograd records it for a second derivative.
pub(crate) fn recorded_backward(loss: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Option<Tensor>>> {
    nested(loss, inputs, true)
}

fn nested(loss: &Tensor, inputs: &[&Tensor], is_recorded: bool) -> Result<Vec<Option<Tensor>>> {
    let before = IS_NESTED.replace(true);
    let result = Tensor::f_run_backward(&[loss], inputs, is_recorded, is_recorded);
    IS_NESTED.set(before);
    Ok(with_failure(result)?.into_iter().map(|gradient| gradient.defined().then_some(gradient)).collect())
}

/// Returns the leaves of the graph behind `output`, but for the `excluded`.
pub fn leaves(output: &Tensor, excluded: &[&Tensor]) -> Vec<Tensor> {
    unsafe extern "C" fn take(list: *mut c_void, leaf: *mut C_tensor) {
        // SAFETY: `list` is the caller's vector, and the handle is a new one.
        unsafe { (*list.cast::<Vec<Tensor>>()).push(Tensor::from_ptr(leaf)) }
    }

    let excluded: Vec<_> = excluded.iter().map(|tensor| tensor.as_ptr()).collect();
    let mut found = Vec::<Tensor>::new();
    // SAFETY: the tensors and the vector outlive the call.
    unsafe {
        epochflow_leaves(output.as_ptr(), excluded.as_ptr(), excluded.len(), (&raw mut found).cast(), take)
    };
    found
}

/// Returns the failure that a backward pass has left in [`FAILURE`], or else its own result.
fn with_failure<T>(result: Result<T, tch::TchError>) -> Result<T> {
    match FAILURE.take() {
        Some(Failure::Error(error)) => Err(error),
        Some(Failure::Panic(payload)) => resume_unwind(payload),
        None => Ok(result?),
    }
}

/// Runs `work`, and returns false if it has left a failure in [`FAILURE`].
fn catch_failure(work: impl FnOnce() -> Result<()>) -> bool {
    FAILURE.set(Some(match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return true,
        Ok(Err(error)) => Failure::Error(error),
        Err(payload) => Failure::Panic(payload),
    }));
    false
}

unsafe extern "C" fn hook(deliver: *mut c_void, index: usize, gradient: *mut C_tensor) -> bool {
    if IS_NESTED.get() {
        return true;
    }
    // SAFETY: the hook passes the closure of the running `backward`.
    let deliver = unsafe { &mut *deliver.cast::<Deliver>() };
    // SAFETY: the hook lends the gradient for this call.
    let gradient = ManuallyDrop::new(unsafe { Tensor::from_ptr(gradient) });
    catch_failure(|| deliver(index, gradient.shallow_clone()))
}

unsafe extern "C" fn call(closure: *mut c_void, gradient: *mut C_tensor, slots: *mut *mut C_tensor) -> bool {
    // SAFETY: the node passes the closure that it owns.
    let closure = unsafe { &*closure.cast::<Closure>() };
    // SAFETY: the node lends the gradient for this call.
    let gradient = ManuallyDrop::new(unsafe { Tensor::from_ptr(gradient) });
    catch_failure(|| {
        let results = closure.backward.lock().unwrap()(&gradient)?;
        for (index, result) in results.into_iter().take(closure.inputs).enumerate() {
            if let Some(result) = result {
                // SAFETY: there is a slot per input, and the node frees what is put there.
                unsafe { *slots.add(index) = ManuallyDrop::new(result).as_mut_ptr() };
            }
        }
        Ok(())
    })
}

unsafe extern "C" fn release(closure: *mut c_void) {
    // SAFETY: the pointer came from `Box::into_raw`, and the node releases it once.
    drop(unsafe { Box::from_raw(closure.cast::<Closure>()) });
}
