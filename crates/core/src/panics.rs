//! Turns panics on our threads into errors, so that a failed run prints one message.

use std::any::Any;
use std::backtrace::Backtrace;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::{Error, Result};

#[cfg(panic = "abort")]
compile_error!("epochflow reports failures by unwinding; take `panic = \"abort\"` out of your profile");

/// The payload that a thread unwinds with when the run has failed already.
pub struct Aborted;

thread_local! {
    /// Whether this thread is inside [`catch`].
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    /// Where this thread last panicked.
    static LAST_LOCATION: Cell<Option<String>> = const { Cell::new(None) };
}

/// Silences the panics that [`catch`] reports, and Timely's own on a broken link, whose cause the
/// control links report. Any other panic goes to the hook that was there before.
pub fn install_hook() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let before = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if CATCHING.get() {
                let mut place = panic.location().map_or_else(String::new, |place| format!(" at {place}"));
                if std::env::var_os("RUST_BACKTRACE").is_some_and(|style| style == "full") {
                    place += &format!("\n{}", Backtrace::force_capture());
                }
                LAST_LOCATION.set(Some(place));
            } else if !is_broken_link(panic.payload()) {
                before(panic);
            }
        }));
    });
}

/// Runs `work`, and returns a panic in it as an error.
pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    install_hook();
    let outer = CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(outer);
    result.unwrap_or_else(|payload| Err(describe(&*payload)))
}

fn text(payload: &(dyn Any + Send)) -> Option<&str> {
    payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied())
}

/// Timely's network threads panic, and the queues that they poison spread that to the workers.
fn is_broken_link(payload: &(dyn Any + Send)) -> bool {
    const PREFIXES: [&str; 4] =
        ["timely communication error", "MergeQueue poisoned", "Send thread panic", "Recv thread panic"];
    text(payload).is_some_and(|text| PREFIXES.iter().any(|prefix| text.starts_with(prefix)))
}

fn describe(payload: &(dyn Any + Send)) -> Error {
    let panic = format!("panic{}", LAST_LOCATION.take().unwrap_or_default());
    if let Some(error) = payload.downcast_ref::<Error>() {
        return error.clone();
    }
    if payload.is::<Aborted>() || is_broken_link(payload) {
        return Error::cluster("a connection to another process broke; see its output for the cause");
    }
    text(payload).map_or_else(|| Error::user(&panic), |text| Error::user(text).within(&panic))
}
