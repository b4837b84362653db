//! The limit on a process's open files and sockets.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Error, Result};

/// The descriptors that a process may need for its data, its logs and its libraries.
const OTHER_USES: u64 = 64;

/// Raises the limit as far as the process may, and returns it.
pub fn raise_limit() -> u64 {
    let limit = getrlimit(Resource::Nofile);
    let is_raised = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).is_ok();
    if is_raised { limit.maximum } else { limit.current }.unwrap_or(u64::MAX)
}

/// Raises the limit, and fails unless it allows `each` descriptors for each of so many `processes`.
pub fn make_room_for(processes: usize, each: u64) -> Result<()> {
    let needed = processes as u64 * each + OTHER_USES;
    match raise_limit() {
        limit if limit < needed => Err(Error::settings(format!(
            "{processes} processes need {needed} open files here, and the limit is {limit}; raise it with ulimit -Hn"
        ))),
        _ => Ok(()),
    }
}
