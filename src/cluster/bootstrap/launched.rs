//! What `epochflow launch` and its processes tell each other, beyond indices and addresses.
//!
//! The launcher sets an environment variable. A process writes marked lines to standard error, which
//! the launcher filters out, since that is the only way back through ssh.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender};
use serde::{Deserialize, Serialize};

use crate::Result;

pub(crate) const LAUNCH: &str = "EPOCHFLOW_LAUNCH";
/// The launcher's script sets this to the pipe or socket that leads back to it, as `/proc` names that.
const STDERR: &str = "EPOCHFLOW_LAUNCH_STDERR";
const MARK: &str = "epochflow-launch: ";
const BETWEEN_HEARTBEATS: Duration = Duration::from_millis(250);

/// What the launcher knows from the earlier starts of the run.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Launch {
    /// The steps of the newest checkpoint, once a start has taken the run directory for its own.
    pub(crate) saved: Option<u64>,
    /// True if process 0 has changed hosts.
    pub(crate) has_moved: bool,
    /// True if process 0 has begun elsewhere than on the hostfile's first host, where an earlier launch would have saved.
    pub(crate) is_displaced: bool,
}

/// A message from a process to the launcher.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The program's own pid, since a wrapper script would not pass signals on.
    Pid(u32),
    /// The steps of the newest checkpoint.
    Saved(u64),
    /// The shell that starts the program is running, so the login is over.
    LoggedIn,
    /// The process is frozen if it sends nothing for so many milliseconds.
    Alive(u64),
    /// No more heartbeats will come, though the program or a script around it may go on.
    Left,
}

/// Shows the launcher that this process is alive, until it is dropped. A lone process has no peer to watch it.
pub(crate) struct Heartbeat(Option<(Sender<()>, JoinHandle<()>)>);

impl Heartbeat {
    /// Returns the process's one heartbeat.
    pub(crate) fn shared(timeout: Duration) -> Result<Arc<Self>> {
        static CURRENT: Mutex<Weak<Heartbeat>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock().unwrap();
        let heartbeat = current.upgrade().map_or_else(|| Self::start(timeout).map(Arc::new), Ok)?;
        *current = Arc::downgrade(&heartbeat);
        Ok(heartbeat)
    }

    fn start(timeout: Duration) -> Result<Self> {
        Notice::Pid(std::process::id()).send();
        // A filter in between may hold lines back, and a file would fill up with them.
        let stderr = fs::read_link("/proc/self/fd/2").ok();
        if stderr.is_none() || stderr != std::env::var_os(STDERR).map(Into::into) {
            return Ok(Self(None));
        }
        // The program may hold the lock on standard error for long.
        let mut stderr = File::from(std::io::stderr().as_fd().try_clone_to_owned()?);
        let alive = Notice::Alive(timeout.as_millis() as u64).line();
        let (running, ended) = crossbeam_channel::bounded(0);
        let thread = thread::Builder::new().name("heartbeat".to_owned()).spawn(move || {
            while stderr.write_all(alive.as_bytes()).is_ok()
                && ended.recv_timeout(BETWEEN_HEARTBEATS.min(timeout / 4)) == Err(RecvTimeoutError::Timeout)
            {
            }
            let _ = stderr.write_all(Notice::Left.line().as_bytes());
        })?;
        Ok(Self(Some((running, thread))))
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.0.take() {
            drop(running);
            let _ = thread.join();
        }
    }
}

impl Notice {
    pub(crate) fn line(&self) -> String {
        format!("{MARK}{}\n", serde_json::json!(self))
    }

    pub(crate) fn send(&self) {
        let _ = std::io::stderr().write_all(self.line().as_bytes());
    }

    /// Finds a notice and its offset in a line, where it may follow unfinished output of the program.
    pub(crate) fn find(line: &[u8]) -> Option<(usize, Self)> {
        let at = memchr::memmem::rfind(line, MARK.as_bytes())?;
        Some((at, serde_json::from_slice(&line[at + MARK.len()..]).ok()?))
    }
}
