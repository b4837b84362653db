//! Spans of time on each thread, as events of a Chrome trace. A thread that is on no track records nothing.
//!
//! A worker is a `pid`, and each of its threads a `tid`. Times are microseconds of the host's clock.

use std::cell::RefCell;
use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;

thread_local! {
    static TRACK: RefCell<Option<Track>> = const { RefCell::new(None) };
}

/// One process's events that have not been written yet.
pub struct Timeline {
    /// An instant and its Unix time, by which other instants are converted.
    clock: (Instant, Duration),
    /// The number of tracks so far.
    threads: AtomicU64,
    events: Mutex<Events>,
}

struct Events {
    /// The events as JSON, each after a comma.
    text: String,
    bytes_left: usize,
}

/// One thread's row in the trace.
#[derive(Clone)]
pub struct Track {
    timeline: Arc<Timeline>,
    worker: usize,
    thread: u64,
}

/// A span of time, which is recorded when this is dropped.
#[must_use]
pub struct Span<'a>(Option<(&'a str, Instant)>);

impl Timeline {
    /// Creates a timeline that stops recording after `most_bytes`.
    pub fn new(most_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            clock: (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            threads: AtomicU64::new(0),
            events: Mutex::new(Events { text: String::new(), bytes_left: most_bytes }),
        })
    }

    pub fn track(self: &Arc<Self>, worker: usize, thread: &str) -> Track {
        // Some viewers take a thread whose number is its process's for the main one.
        let thread_id = (1 << 22) + (worker as u64) * 10_000 + self.threads.fetch_add(1, Relaxed);
        for (what, name) in [("process_name", &format!("worker {worker}")[..]), ("thread_name", thread)] {
            self.add(
                json!({"ph": "M", "name": what, "pid": worker, "tid": thread_id, "args": {"name": name}}),
            );
        }
        Track { timeline: self.clone(), worker, thread: thread_id }
    }

    /// Returns the events since the last call, and whether no more will be recorded.
    pub fn take(&self) -> (String, bool) {
        let mut events = self.events.lock().unwrap();
        (std::mem::take(&mut events.text), events.bytes_left == 0)
    }

    fn add(&self, event: impl std::fmt::Display) {
        let Events { text, bytes_left } = &mut *self.events.lock().unwrap();
        if *bytes_left > 0 {
            let before = text.len();
            let _ = write!(text, ",\n{event}");
            *bytes_left = bytes_left.saturating_sub(text.len() - before);
        }
    }
}

impl Track {
    /// Returns a track for a new thread of the calling thread's worker, or `None` if the caller has no track.
    pub fn beside_current(thread: &str) -> Option<Self> {
        TRACK.with_borrow(|track| track.as_ref().map(|track| track.timeline.track(track.worker, thread)))
    }

    /// Records the calling thread's spans on this track.
    pub fn enter(self) {
        TRACK.set(Some(self));
    }

    pub fn record(&self, name: &str, start: Instant, end: Instant) {
        let Self { timeline, worker, thread } = self;
        let [start, end] =
            [start, end].map(|time| (timeline.clock.1 + (time - timeline.clock.0)).as_micros());
        let name = json!(name);
        let length = end - start;
        timeline.add(format_args!(
            r#"{{"ph":"X","name":{name},"pid":{worker},"tid":{thread},"ts":{start},"dur":{length}}}"#
        ));
    }
}

/// Starts a span on the calling thread's track.
pub fn span(name: &str) -> Span<'_> {
    Span(TRACK.with_borrow(Option::is_some).then(|| (name, Instant::now())))
}

impl Drop for Span<'_> {
    fn drop(&mut self) {
        if let Some((name, start)) = self.0 {
            TRACK.with_borrow(|track| {
                if let Some(track) = track {
                    track.record(name, start, Instant::now());
                }
            });
        }
    }
}
