//! Keeps OpenMP's threads from spinning between kernels.
//!
//! By default a thread that has done its part spins for milliseconds. On a busy host that takes the time which
//! the thread that it waits for needs, and on an idle one it takes our readers' time. libgomp reads
//! `OMP_WAIT_POLICY` before `main`. But it also spins only briefly while it has more threads than the host has
//! cores, so we keep that many asleep.

use std::ffi::{c_uint, c_void};
use std::sync::{Once, mpsc};
use std::thread;

use libloading::os::unix::Library;

/// This holds for the whole process, unless the user has chosen a policy.
pub(crate) fn stop_spinning() {
    static ONCE: Once = Once::new();
    if ["OMP_WAIT_POLICY", "GOMP_SPINCOUNT"].iter().any(|name| std::env::var_os(name).is_some()) {
        return;
    }
    ONCE.call_once(|| {
        let (starting, started) = mpsc::sync_channel::<()>(0);
        // Without this thread the pools only go on spinning.
        let _ = thread::Builder::new().name("asleep".to_owned()).spawn(move || {
            // SAFETY: the signature is that of `omp.h`.
            let cores = unsafe {
                Library::this()
                    .get::<unsafe extern "C" fn() -> c_uint>(b"omp_get_num_procs")
                    .map(|count| count())
            };
            in_parallel(cores.unwrap_or(1) as usize, &|| {});
            drop(starting);
            // A pool ends with the thread that has started it.
            loop {
                thread::park();
            }
        });
        let _ = started.recv();
    });
}

/// Runs `work` on each of so many threads of the caller's OpenMP pool. Without libgomp it does nothing.
fn in_parallel(threads: usize, work: &(dyn Fn() + Sync)) {
    type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*const c_void), *const c_void, c_uint, c_uint);

    unsafe extern "C" fn call(work: *const c_void) {
        // SAFETY: it points to the argument above, which outlives the call.
        unsafe { (*work.cast::<&(dyn Fn() + Sync)>())() }
    }

    // SAFETY: the signature is that of libgomp's ABI, and the call returns when all threads have.
    unsafe {
        if let Ok(parallel) = Library::this().get::<Parallel>(b"GOMP_parallel") {
            parallel(call, (&raw const work).cast(), threads as c_uint, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_pools_threads_sleep_between_kernels() {
        crate::prepare_compute_thread(2);
        let own = thread::current().id();
        let sleeps = Mutex::new(Vec::<u64>::new());
        for _ in 0..100 {
            in_parallel(2, &|| {
                let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
                let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
                if thread::current().id() != own {
                    sleeps.lock().unwrap().push(count.unwrap().trim().parse().unwrap());
                }
            });
            thread::sleep(Duration::from_micros(300));
        }
        let sleeps = sleeps.into_inner().unwrap();
        assert!(sleeps[99] - sleeps[0] >= 25, "{sleeps:?}");
    }
}
