//! Calls a function before a model reads some memory, so that weights may still be arriving while it runs.

use std::ffi::c_void;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};
use std::thread::{self, ThreadId};

unsafe extern "C" {
    safe fn epochflow_install_read_hook(hook: extern "C" fn(*const c_void));
    safe fn epochflow_announce_reads(is_wanted: bool);
}

/// It gets the index of a float, and breaks once it need not be called again. It must not panic.
type Hook = dyn Fn(usize) -> ControlFlow<()> + Send + Sync;

struct Registration {
    thread: ThreadId,
    addresses: Range<usize>,
    hook: Arc<Hook>,
}

/// The list is global, since TorchScript's forks inherit the dispatch key on other threads.
static HOOKS: RwLock<Vec<Registration>> = RwLock::new(Vec::new());
/// The length of that list, which spares the kernels its lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Runs `work`. Before an operator of libtorch or a kernel of ours reads a tensor within `addresses`, `hook` gets the
/// index of that tensor's first float. Calls do not nest.
///
/// `Tensor::data_ptr` and `Tensor::copy_data` are no operators, so they go unseen.
pub fn with_read_hook<T>(addresses: Range<usize>, hook: Arc<Hook>, work: impl FnOnce() -> T) -> T {
    struct RemoveOnDrop;

    impl Drop for RemoveOnDrop {
        fn drop(&mut self) {
            remove_own();
        }
    }

    change(|hooks| hooks.push(Registration { thread: thread::current().id(), addresses, hook }));
    let _remove = RemoveOnDrop;
    epochflow_announce_reads(true);
    work()
}

/// Changing the dispatcher is not safe while other threads call it, so this comes before any model runs.
pub(crate) fn install() {
    epochflow_install_read_hook(before_read);
}

pub(crate) extern "C" fn before_read(address: *const c_void) {
    if COUNT.load(Relaxed) == 0 {
        return;
    }
    let thread = thread::current().id();
    let hooks = HOOKS.read().unwrap_or_else(PoisonError::into_inner);
    let covering = hooks.iter().filter(|one| one.addresses.contains(&address.addr()));
    let Some(found) = covering.max_by_key(|one| one.thread == thread) else { return };
    let index = (address.addr() - found.addresses.start) / size_of::<f32>();
    let hook = found.hook.clone();
    drop(hooks);
    if hook(index).is_break() {
        remove_own();
    }
}

fn remove_own() {
    epochflow_announce_reads(false);
    let thread = thread::current().id();
    change(|hooks| hooks.retain(|one| one.thread != thread));
}

fn change(change: impl FnOnce(&mut Vec<Registration>)) {
    let mut hooks = HOOKS.write().unwrap_or_else(PoisonError::into_inner);
    change(&mut hooks);
    COUNT.store(hooks.len(), Relaxed);
}
