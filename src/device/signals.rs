//! SIGINT and SIGTERM as a request to stop after the current step.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);
/// The number of guards, and the actions from before the first.
static GUARDS: Mutex<(usize, Vec<(i32, libc::sigaction)>)> = Mutex::new((0, Vec::new()));

/// While one exists, the first of each signal only sets a flag. A second has its usual effect.
pub(crate) struct CatchSignals(());

extern "C" fn note(_: i32) {
    INTERRUPTED.store(true, Relaxed);
}

pub(crate) fn interrupted() -> bool {
    INTERRUPTED.load(Relaxed)
}

impl CatchSignals {
    pub(crate) fn new() -> Self {
        let (count, before) = &mut *GUARDS.lock().unwrap();
        *count += 1;
        for signal in [libc::SIGINT, libc::SIGTERM].into_iter().filter(|_| *count == 1) {
            // SAFETY: zeros are a valid action, and the handler only stores to an atomic.
            unsafe {
                let (mut old, mut new): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
                new.sa_sigaction = note as *const () as usize;
                new.sa_flags = libc::SA_RESTART | libc::SA_RESETHAND;
                libc::sigaction(signal, std::ptr::null(), &mut old);
                // A shell has its background jobs ignore the terminal's interrupts.
                if old.sa_sigaction != libc::SIG_IGN {
                    libc::sigaction(signal, &new, std::ptr::null_mut());
                    before.push((signal, old));
                }
            }
        }
        Self(())
    }
}

impl Drop for CatchSignals {
    fn drop(&mut self) {
        let (count, before) = &mut *GUARDS.lock().unwrap();
        *count -= 1;
        if *count == 0 {
            for (signal, old) in before.drain(..) {
                // SAFETY: this is the action that the system gave us.
                unsafe { libc::sigaction(signal, &old, std::ptr::null_mut()) };
            }
            INTERRUPTED.store(false, Relaxed);
        }
    }
}
