//! Stall warnings and timeline events, which all processes send to process 0.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender};

use super::frame::{Frame, Outboxes};
use super::stalls::Activities;
use super::tracing::{MOST_BYTES, Tracing};
use crate::Result;
use crate::error::print_warning;

const POLL: Duration = Duration::from_millis(250);

pub(in crate::cluster) struct Diagnostics {
    pub(in crate::cluster) tracing: Option<Tracing>,
    process: usize,
    quiet: bool,
    outboxes: Outboxes,
    timeline_is_full: AtomicBool,
}

impl Diagnostics {
    pub(in crate::cluster) fn new(
        process: usize,
        quiet: bool,
        tracing: Option<Tracing>,
        outboxes: Outboxes,
    ) -> Self {
        Self { tracing, process, quiet, outboxes, timeline_is_full: AtomicBool::new(false) }
    }

    /// Starts a thread that warns of activities which last `stall`, and that flushes the timeline.
    /// The thread ends when the result is dropped.
    pub(in crate::cluster) fn start_watchdog(
        self: Arc<Self>,
        activities: Arc<Activities>,
        stall: Duration,
    ) -> Result<Sender<()>> {
        let (alive, ended) = crossbeam_channel::bounded(0);
        thread::Builder::new().name("watchdog".to_owned()).spawn(move || {
            while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                for warning in activities.overdue(stall) {
                    self.print_warning(&warning);
                    if self.process > 0 {
                        self.outboxes.send_to_process_0(Frame::Warning(warning));
                    }
                }
                self.flush_events();
            }
        })?;
        Ok(alive)
    }

    /// Passes the timeline's new events on to process 0.
    pub(in crate::cluster) fn flush_events(&self) {
        let Some(tracing) = &self.tracing else { return };
        let (events, is_full) = tracing.timeline.take();
        if self.process == 0 {
            self.write_events(&events);
        } else if !events.is_empty() {
            self.outboxes.send_to_process_0(Frame::Events(events));
        }
        if is_full && !self.timeline_is_full.swap(true, Relaxed) {
            self.print_warning(&format!(
                "the timeline ends here, at {} MiB, and the run goes on",
                MOST_BYTES >> 20
            ));
        }
    }

    pub(super) fn write_events(&self, events: &str) {
        if let Some(tracing) = &self.tracing
            && let Err(error) = tracing.write(events)
        {
            self.print_warning(&format!("{error}; the run goes on without it"));
        }
    }

    pub(super) fn print_warning(&self, warning: &str) {
        if !self.quiet {
            print_warning(warning);
        }
    }
}
