//! Helpers for the errors about a file's content.

use std::fmt::Display;

use epochflow_core::panics::catch;

use crate::{Error, Result};

pub(crate) fn damaged(format: &str, cause: impl Display) -> Error {
    Error::data(format!("cannot be read as {format} ({cause}); replace the file or leave it out"))
}

/// Quotes the start of a value, for a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Turns a panic into an error, because decoders may panic on a damaged file.
pub fn catch_decoder_panic<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    catch(|| Ok(decode()))
        .map_err(|panic| Error::data(format!("it is damaged ({panic}); replace the file or leave it out")))?
}

/// Refuses a format whose reader is not in this build.
#[allow(dead_code, reason = "a build may have all formats")]
pub(crate) fn needs_feature(what: &str, feature: &str) -> Error {
    Error::settings(format!(
        "is {what}, which this build cannot read; build with epochflow's feature {feature:?}"
    ))
}
