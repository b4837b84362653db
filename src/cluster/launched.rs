//! What `epochflow launch` and its processes tell each other, beyond ranks and addresses.
//!
//! The launcher speaks in a variable. A process speaks in marked lines on standard error, which
//! the launcher takes out, since that is the only way back through ssh.

use std::io::Write;

use serde::{Deserialize, Serialize};

pub(crate) const LAUNCH: &str = "EPOCHFLOW_LAUNCH";
const MARK: &str = "epochflow-launch: ";

/// The launch so far.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Launch {
    /// The steps of the newest checkpoint, once a start has taken the run directory for its own.
    pub(crate) saved: Option<u64>,
    /// Process 0 has changed hosts.
    pub(crate) has_moved: bool,
    /// It has begun elsewhere than on the hostfile's first host, where an earlier launch would have saved.
    pub(crate) is_displaced: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The program's own, which a wrapper script would keep signals from.
    Pid(u32),
    Saved(u64),
}

impl Notice {
    pub(crate) fn send(&self) {
        let line = format!("{MARK}{}\n", serde_json::json!(self));
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    /// It may follow an unfinished line of the program's, whose length comes with it.
    pub(crate) fn find(line: &[u8]) -> Option<(usize, Self)> {
        let at = memchr::memmem::rfind(line, MARK.as_bytes())?;
        Some((at, serde_json::from_slice(&line[at + MARK.len()..]).ok()?))
    }
}

impl super::Cluster {
    /// `None` unless the launcher has started this process.
    pub(crate) fn launch(&self) -> Option<Launch> {
        serde_json::from_str(&self.variable(LAUNCH)?).ok()
    }
}
