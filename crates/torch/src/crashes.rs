//! Says why the process ends when it crashes or runs out of memory, since neither can be returned as an error.

use std::ffi::{CString, c_int, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};

use crate::signals::restore;

macro_rules! crash {
    ($signal:ident) => {
        (
            Signal::$signal,
            concat!(
                "the process crashed with ",
                stringify!($signal),
                "; see its output for a cause, such as a call of the model to libtorch, and --resume when that is mended\n"
            ),
        )
    };
}

const CRASHES: [(Signal, &str); 5] =
    [crash!(SIGSEGV), crash!(SIGBUS), crash!(SIGILL), crash!(SIGFPE), crash!(SIGABRT)];
const NO_MEMORY: &str = "the process is out of memory, and its output has the size that was wanted; raise the \
                         limit, or use a smaller model, batch or shuffle buffer\n";

/// The actions before the first guard, in the order of [`CRASHES`]. A handler may take no lock to read them.
static EARLIER: OnceLock<[SigAction; 5]> = OnceLock::new();
static GUARDS: Mutex<usize> = Mutex::new(0);
static NOTE: AtomicPtr<(File, CString)> = AtomicPtr::new(std::ptr::null_mut());
static HAS_CRASHED: AtomicBool = AtomicBool::new(false);

/// A guard under which a crash prints a message, and then takes its usual course.
pub struct ReportCrashes(());

/// A guard under which that message also goes into a file.
pub struct CrashNote(*mut (File, CString));

// SAFETY: the pointer is only compared, and freed by its one owner.
unsafe impl Send for CrashNote {}
// SAFETY: a shared reference allows nothing.
unsafe impl Sync for CrashNote {}

impl ReportCrashes {
    pub fn install() -> Self {
        let mut guards = GUARDS.lock().unwrap();
        *guards += 1;
        if *guards == 1 {
            // Rust gives each thread another stack, on which an overflow of the first can be handled.
            let action = SigAction::new(SigHandler::SigAction(report), SaFlags::SA_ONSTACK, SigSet::empty());
            // SAFETY: the handler makes only calls that are safe in one.
            let earlier =
                CRASHES.map(|(signal, _)| unsafe { sigaction(signal, &action) }.expect("it can be caught"));
            let _ = EARLIER.set(earlier);
        }
        Self(())
    }
}

impl Drop for ReportCrashes {
    fn drop(&mut self) {
        let mut guards = GUARDS.lock().unwrap();
        *guards -= 1;
        if *guards == 0 {
            restore_earlier();
        }
    }
}

impl CrashNote {
    /// The file is `name` in the open `directory`, which is still the right one if its path comes to name another.
    pub fn new(directory: File, name: &str) -> Self {
        let note = Box::into_raw(Box::new((directory, CString::new(name).expect("a file name has no NUL"))));
        NOTE.store(note, SeqCst);
        Self(note)
    }
}

impl Drop for CrashNote {
    fn drop(&mut self) {
        let _ = NOTE.compare_exchange(self.0, std::ptr::null_mut(), SeqCst, SeqCst);
        if !HAS_CRASHED.load(SeqCst) {
            // SAFETY: a handler sets the flag before it loads the pointer, so none has it or can get it.
            drop(unsafe { Box::from_raw(self.0) });
        }
    }
}

fn restore_earlier() {
    for ((signal, _), earlier) in CRASHES.iter().zip(EARLIER.get().into_iter().flatten()) {
        restore(*signal, earlier);
    }
}

extern "C" fn report(number: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let Some(&(signal, text)) = CRASHES.iter().find(|(signal, _)| *signal as c_int == number) else { return };
    // Rust prints the size of an allocation that has failed, and aborts with the cause still in `errno`.
    let is_out_of_memory = signal == Signal::SIGABRT && Errno::last() == Errno::ENOMEM;
    let text = if is_out_of_memory { NO_MEMORY } else { text };
    // SAFETY: these calls are safe in a handler, the texts are static, and a note outlives any handler that sees it.
    unsafe {
        let write = |descriptor, text: &str| libc::write(descriptor, text.as_ptr().cast(), text.len());
        if !HAS_CRASHED.swap(true, SeqCst) {
            if let Some((directory, name)) = NOTE.load(SeqCst).as_ref() {
                let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC;
                write(libc::openat(directory.as_raw_fd(), name.as_ptr(), flags, 0o666), text);
            }
            write(libc::STDERR_FILENO, "error: ");
            write(libc::STDERR_FILENO, text);
        } else {
            // The thread that crashed first needs a moment to write.
            libc::sleep(1);
        }
        if is_out_of_memory {
            libc::_exit(2);
        }
        restore_earlier();
        // A fault happens again on the return, now under the earlier action. A signal that was sent does not.
        if (*info).si_code <= 0 {
            if signal != Signal::SIGABRT {
                libc::signal(number, libc::SIG_DFL);
            }
            let _ = raise(signal);
        }
    }
}
