//! Names the worker and the operator that everyone waits for. A slow step is never a failure.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// What one thread does for one operator. Marking it costs an atomic store, and no look at the clock.
pub(crate) struct Activity {
    worker: usize,
    what: Mutex<String>,
    /// Counts beginnings and ends, so it is odd while the thread is busy.
    transitions: AtomicU64,
}

impl Activity {
    /// Marks the thread as busy with new work, even if it was busy before.
    pub(crate) fn begin(&self) {
        self.transitions.store((self.transitions.load(Relaxed) + 1) | 1, Relaxed);
    }

    pub(crate) fn end(&self) {
        self.transitions.store((self.transitions.load(Relaxed) + 1) & !1, Relaxed);
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.transitions.load(Relaxed) % 2 == 1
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

/// All activities of a process.
#[derive(Default)]
pub(in crate::cluster) struct Activities(Mutex<Vec<Watched>>);

struct Watched {
    activity: Weak<Activity>,
    /// The activity's count of transitions when it was last looked at.
    transitions: u64,
    /// When that count was first seen.
    since: Instant,
    warnings: u32,
}

impl Activities {
    /// In a warning, `what` follows "has been in".
    pub(in crate::cluster) fn add(&self, worker: usize, what: &str) -> Arc<Activity> {
        let what = Mutex::new(what.to_owned());
        let activity = Arc::new(Activity { worker, what, transitions: AtomicU64::new(0) });
        let watched = Watched {
            activity: Arc::downgrade(&activity),
            transitions: 0,
            since: Instant::now(),
            warnings: 0,
        };
        self.0.lock().unwrap().push(watched);
        activity
    }

    /// Returns a warning for each activity that has lasted `long`, and again at each doubling. Call it often.
    pub(super) fn overdue(&self, long: Duration) -> Vec<String> {
        let mut warnings = Vec::new();
        self.0.lock().unwrap().retain_mut(|watched| {
            let Some(activity) = watched.activity.upgrade() else { return false };
            let transitions = activity.transitions.load(Relaxed);
            let waited = watched.since.elapsed();
            if transitions != watched.transitions {
                watched.transitions = transitions;
                watched.since = Instant::now();
                watched.warnings = 0;
            } else if activity.is_busy() && waited >= long * (1 << watched.warnings) {
                watched.warnings += 1;
                warnings.push(format!(
                    "worker {} has been in {} for {} s, and the run waits for it",
                    activity.worker,
                    activity.what.lock().unwrap(),
                    waited.as_secs()
                ));
            }
            true
        });
        warnings
    }
}
