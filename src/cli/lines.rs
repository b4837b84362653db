//! Reads a log of JSON lines that may still be growing.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Hands one line at a time to `take`, which may say what is wrong with it.
///
/// True if the last line was cut short, by a kill or because it is being written. It is left out.
pub(super) fn each_line<T: DeserializeOwned>(
    path: &Path,
    mut take: impl FnMut(T) -> Result<(), String>,
) -> Result<bool> {
    let unreadable = |cause| Error::file("read", path, cause);
    let (mut reader, mut line) = (BufReader::new(File::open(path).map_err(unreadable)?), Vec::new());
    for number in 1_u64.. {
        line.clear();
        reader.read_until(b'\n', &mut line).map_err(unreadable)?;
        let Some(whole) = line.strip_suffix(b"\n") else { break };
        serde_json::from_slice(whole)
            .map_err(|cause| cause.to_string().replace(" at line 1 column ", " at column "))
            .and_then(&mut take)
            .map_err(|cause| damaged(format!("{path:?}, line {number}"), cause))?;
    }
    Ok(!line.is_empty())
}

pub(super) fn damaged(place: String, cause: impl Display) -> Error {
    Error::data(format!("{place}: it is damaged ({cause}); restore the file"))
}
