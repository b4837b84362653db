//! What the exit statuses of one start mean for the launch.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use signal_hook::consts::SIGTERM;

use super::hosts::Slot;
use crate::device::interrupted;
use crate::{Error, ErrorKind};

pub(super) enum Outcome {
    Done,
    /// The processes have stopped on request, to move to other hosts.
    Moving,
    /// A process was killed, crashed or hung.
    Lost(Error),
    Failed(Error),
}

impl Outcome {
    pub(super) fn of(ended: &[(usize, ExitStatus)], slots: &[Slot], is_moving: bool) -> Self {
        // Status 1 is also that of the survivors, so any other tells more.
        let failures = ended.iter().filter(|(_, status)| !status.success());
        let Some((index, status)) =
            failures.min_by_key(|(_, status)| (!is_final(*status), status.code() == Some(1)))
        else {
            return Self::Done;
        };
        let what = format!("process {index} on {} ended with {status}", slots[*index].login);
        match (is_final(*status), interrupted()) {
            (true, _) => Self::Failed(Error::user(format!(
                "{what}, which a restart would not cure; see its message above"
            ))),
            (_, true) => Self::Failed(interruption()),
            // A process that was still starting dies of the request to stop.
            _ if is_moving && (status.code() == Some(1) || status.signal() == Some(SIGTERM)) => Self::Moving,
            _ if status.code() == Some(1) => Self::Failed(Error::cluster(what)),
            _ => Self::Lost(Error::cluster(what)),
        }
    }
}

pub(super) fn interruption() -> Error {
    Error::new(ErrorKind::Interrupted, "stopped by a signal")
}

/// Returns whether a restart is futile: the status is epochflow's for a user's error, or the shell's
/// for a program that cannot be run.
pub(super) fn is_final(status: ExitStatus) -> bool {
    matches!(status.code(), Some(2 | 126 | 127))
}
