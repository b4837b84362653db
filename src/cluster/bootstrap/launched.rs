//! What `epochflow launch` and its processes tell each other, beyond indices and addresses.
//!
//! The launcher sets an environment variable. A process writes marked lines to standard error, which
//! the launcher filters out, since that is the only way back through ssh.

use std::io::Write;

use serde::{Deserialize, Serialize};

pub(crate) const LAUNCH: &str = "EPOCHFLOW_LAUNCH";
const MARK: &str = "epochflow-launch: ";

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
}

impl Notice {
    pub(crate) fn send(&self) {
        let line = format!("{MARK}{}\n", serde_json::json!(self));
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    /// Finds a notice and its offset in a line, where it may follow unfinished output of the program.
    pub(crate) fn find(line: &[u8]) -> Option<(usize, Self)> {
        let at = memchr::memmem::rfind(line, MARK.as_bytes())?;
        Some((at, serde_json::from_slice(&line[at + MARK.len()..]).ok()?))
    }
}
