//! Names the worker and the operator that everyone waits for. A slow step is never a failure.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// What one thread does for one operator. Marking it costs an atomic store, and no look at the clock.
pub(crate) struct Activity {
    worker: usize,
    what: Mutex<String>,
    /// Odd while it is busy.
    turns: AtomicU64,
}

impl Activity {
    /// Also ends the turn before.
    pub(crate) fn begin(&self) {
        self.turns.store((self.turns.load(Relaxed) + 1) | 1, Relaxed);
    }

    pub(crate) fn end(&self) {
        self.turns.store((self.turns.load(Relaxed) + 1) & !1, Relaxed);
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.turns.load(Relaxed) % 2 == 1
    }

    pub(crate) fn during<R>(&self, work: impl FnOnce() -> R) -> R {
        self.begin();
        let result = work();
        self.end();
        result
    }

    pub(crate) fn rename(&self, what: &str) {
        what.clone_into(&mut self.what.lock().unwrap());
    }
}

#[derive(Default)]
pub(crate) struct Activities(Mutex<Vec<Watched>>);

struct Watched {
    activity: Weak<Activity>,
    /// The turn that was last seen, since when, and how often it has been warned of.
    seen: (u64, Instant, u32),
}

impl Activities {
    /// `what` follows "has been in".
    pub(crate) fn add(&self, worker: usize, what: &str) -> Arc<Activity> {
        let activity =
            Arc::new(Activity { worker, what: Mutex::new(what.to_owned()), turns: AtomicU64::new(0) });
        self.0
            .lock()
            .unwrap()
            .push(Watched { activity: Arc::downgrade(&activity), seen: (0, Instant::now(), 0) });
        activity
    }

    /// A warning for each turn that has lasted `long`, and again at each doubling. Call it often.
    pub(super) fn overdue(&self, long: Duration) -> Vec<String> {
        let mut warnings = Vec::new();
        self.0.lock().unwrap().retain_mut(|Watched { activity, seen }| {
            let Some(activity) = activity.upgrade() else { return false };
            let (turn, waited) = (activity.turns.load(Relaxed), seen.1.elapsed());
            if turn != seen.0 {
                *seen = (turn, Instant::now(), 0);
            } else if activity.is_busy() && waited >= long * (1 << seen.2) {
                seen.2 += 1;
                let (worker, what) = (activity.worker, activity.what.lock().unwrap());
                warnings.push(format!(
                    "worker {worker} has been in {what} for {} s, and the run waits for it",
                    waited.as_secs()
                ));
            }
            true
        });
        warnings
    }
}

pub(super) fn warn(text: &str) {
    let _ = writeln!(std::io::stderr(), "warning: {}", crate::error::printable(text));
}
