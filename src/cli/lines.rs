//! What `audit` and `report` share: reading logs that may still be growing, and an epoch's verdict.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::run::directory::LogChecksums;
use crate::run::directory::RUN;
use crate::{Error, Result};

pub(super) const WHICH_DIRECTORY: &str = "give the directory that was the run's --out";

/// The `audit` of an epoch's line.
#[derive(Deserialize)]
pub(super) struct Balance {
    pub(super) planned: u64,
    pub(super) added: u64,
    pub(super) dropped: u64,
    pub(super) bad: u64,
    /// The same balance for packed tokens.
    pub(super) tokens: Option<Box<Balance>>,
}

impl Balance {
    /// Returns whether the balance comes to the rows that the epoch's line has `claimed`, and that its steps have `trained`.
    pub(super) fn passes(&self, claimed: u64, trained: u64) -> bool {
        let expected = self.planned.checked_add(self.added).and_then(|rows| rows.checked_sub(self.dropped));
        expected == Some(trained) && claimed == trained
    }
}

impl Display for Balance {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { planned, added, dropped, bad, .. } = self;
        write!(formatter, "{planned} planned + {added} added - {dropped} dropped ({bad} bad)")
    }
}

/// Returns whether the error that a run ended with is its own audit's.
pub(super) fn is_audit_error(error: &str) -> bool {
    error.starts_with("the audit of") || error.contains(": the audit of epoch ")
}

/// Returns the logs that differ from what the run wrote, or that a resume has found so.
pub(super) fn damaged_logs(run: &Path, checksums: &LogChecksums) -> Result<Vec<String>> {
    let mut damaged = Vec::new();
    for (name, log) in checksums {
        if log.was_damaged || !log.checksum.matches(&run.join(name))? {
            damaged.push(name.clone());
        }
    }
    Ok(damaged)
}

/// Hands one line of the log `name` at a time to `take`, which may say what is wrong with it. In a log that is
/// `known_damaged`, such lines are passed over.
///
/// Returns true if the last line was cut short, by a kill or because it is being written. It is left out.
pub(super) fn each_line<T: DeserializeOwned>(
    run: &Path,
    name: &str,
    known_damaged: &[String],
    mut take: impl FnMut(T) -> Result<(), String>,
) -> Result<bool> {
    let path = &run.join(name);
    let is_damaged = known_damaged.iter().any(|known| known == name);
    if is_damaged && !path.exists() {
        return Ok(false);
    }
    let unreadable = |cause| Error::file("read", path, cause);
    let mut reader = BufReader::new(File::open(path).map_err(unreadable)?);
    let mut line = Vec::new();
    for number in 1_u64.. {
        line.clear();
        reader.read_until(b'\n', &mut line).map_err(unreadable)?;
        let Some(whole) = line.strip_suffix(b"\n") else { break };
        serde_json::from_slice(whole)
            .map_err(|cause| cause.to_string().replace(" at line 1 column ", " at column "))
            .and_then(&mut take)
            .or_else(|cause| {
                if is_damaged { Ok(()) } else { Err(damaged(format!("{path:?}, line {number}"), cause)) }
            })?;
    }
    Ok(!line.is_empty())
}

pub(super) fn damaged(place: String, cause: impl Display) -> Error {
    Error::data(format!("{place}: it is damaged ({cause}); restore the file"))
}

pub(super) fn no_run(directory: &Path) -> Error {
    Error::settings(format!("{directory:?} holds no {RUN}; {WHICH_DIRECTORY}"))
}
