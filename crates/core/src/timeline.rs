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
    /// One moment, and how long after 1970 it was.
    clock: (Instant, Duration),
    threads: AtomicU64,
    /// Each event follows a comma.
    events: Mutex<Events>,
}

struct Events {
    text: String,
    bytes_left: usize,
}

#[derive(Clone)]
pub struct Track {
    timeline: Arc<Timeline>,
    worker: usize,
    thread: u64,
}

/// Lasts until it is dropped.
#[must_use]
pub struct Span<'a>(Option<(&'a str, Instant)>);

impl Timeline {
    /// It records nothing after `most_bytes`.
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

    /// The events since the last call, and whether no more will be recorded.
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
    /// One for a new thread of the calling thread's worker.
    pub fn beside_current(thread: &str) -> Option<Self> {
        TRACK.with_borrow(|track| track.as_ref().map(|track| track.timeline.track(track.worker, thread)))
    }

    /// Puts the calling thread on it.
    pub fn enter(self) {
        TRACK.set(Some(self));
    }

    pub fn record(&self, name: &str, start: Instant, end: Instant) {
        let Self { timeline, worker, thread } = self;
        let [start, end] =
            [start, end].map(|time| (timeline.clock.1 + (time - timeline.clock.0)).as_micros());
        let (name, length) = (json!(name), end - start);
        timeline.add(format_args!(
            r#"{{"ph":"X","name":{name},"pid":{worker},"tid":{thread},"ts":{start},"dur":{length}}}"#
        ));
    }
}

pub fn span(name: &str) -> Span<'_> {
    Span(TRACK.with_borrow(Option::is_some).then(|| (name, Instant::now())))
}

impl Drop for Span<'_> {
    fn drop(&mut self) {
        if let Some((name, start)) = self.0 {
            TRACK.with_borrow(|track| {
                track.iter().for_each(|track| track.record(name, start, Instant::now()))
            });
        }
    }
}
