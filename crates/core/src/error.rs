//! The one error type. It is plain text and a kind, so that it can reach every process.

use std::fmt::{self, Display};
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// A result whose error is epochflow's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, where, and what to do about it.
///
/// End `main` with [`exit`](Self::exit), so that a launcher knows whether to start the program again.
/// Returning the error prints the message too, but always gives the status 1.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// The id of the sample at fault, until an operator replaces it by a file's name and row.
    row: Option<u64>,
    /// The ids of the samples that are bad rows, if a stage returns this error.
    samples: Vec<u64>,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A flag or setting is wrong, or differs between processes.
    Settings,
    /// An input is missing, damaged or not what the model needs.
    Data,
    /// A stage, operator, model or optimizer returned an error or panicked.
    User,
    /// A loss or a gradient is infinite or not a number.
    NonFinite,
    /// The rows that were trained are not the rows that were planned.
    Audit,
    /// A peer did not join, died or fell silent.
    Cluster,
    /// SIGINT, SIGTERM or SIGUSR1 ended the run after a step.
    Interrupted,
    /// The system failed to read or write, or a GPU failed.
    Io,
}

impl Error {
    /// Creates an error of your own, for a stage or a model to return.
    pub fn user(message: impl Display) -> Self {
        Self::new(ErrorKind::User, message)
    }

    /// Returns the broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Returns 2 if a restart will not cure this error, and 1 if it might.
    #[doc(alias = "exit_code")]
    pub fn exit_status(&self) -> u8 {
        match self.kind {
            ErrorKind::Cluster | ErrorKind::Interrupted | ErrorKind::Io => 1,
            _ => 2,
        }
    }
}

// The other crates of the workspace need these methods, but they are no part of the public API.
impl Error {
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = message.to_string();
        // libtorch appends its C++ stack, which `unwrap` prints with the line breaks escaped.
        let cause = ["Exception raised from ", "frame #0: "]
            .into_iter()
            .fold(&message[..], |text, stack| text.split(stack).next().unwrap_or_default());
        let cause = cause.trim_end().trim_end_matches("\\n");
        let kind = if kind == ErrorKind::User && is_gpu_fault(cause) { ErrorKind::Io } else { kind };
        Self { kind, message: printable(cause), row: None, samples: Vec::new() }
    }

    #[doc(hidden)]
    pub fn settings(message: impl Display) -> Self {
        Self::new(ErrorKind::Settings, message)
    }

    #[doc(hidden)]
    pub fn data(message: impl Display) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    #[doc(hidden)]
    pub fn cluster(message: impl Display) -> Self {
        Self::new(ErrorKind::Cluster, message)
    }

    #[doc(hidden)]
    pub fn non_finite(what: impl Display) -> Self {
        Self::new(
            ErrorKind::NonFinite,
            format!("{what} is not finite; check the data, or lower the learning rate"),
        )
    }

    /// Reports a failure to `action` ("read", "write") a path. A wrong path is a `Settings` error, since no
    /// restart will cure it.
    #[doc(hidden)]
    pub fn file(action: &str, path: &Path, cause: std::io::Error) -> Self {
        let (kind, advice) = Self::diagnose(&cause);
        Self::new(kind, format!("cannot {action} {path:?}: {cause}; {advice}"))
    }

    fn diagnose(cause: &std::io::Error) -> (ErrorKind, &'static str) {
        use std::io::ErrorKind::*;
        match cause.kind() {
            NotFound | NotADirectory | IsADirectory | AlreadyExists | InvalidFilename => {
                (ErrorKind::Settings, "check the path")
            }
            PermissionDenied | ReadOnlyFilesystem => (ErrorKind::Settings, "check its permissions"),
            InvalidData | InvalidInput => (ErrorKind::Data, "check its content"),
            _ => (ErrorKind::Io, "check the disk"),
        }
    }

    /// Puts `place`, where the error happened, in front of the message.
    #[doc(hidden)]
    pub fn within(mut self, place: impl Display) -> Self {
        self.message = format!("{}: {}", printable(&place.to_string()), self.message);
        self
    }

    #[doc(hidden)]
    pub fn at_row(mut self, row: u64) -> Self {
        self.row = Some(row);
        self
    }

    #[doc(hidden)]
    pub fn about_samples(mut self, ids: Vec<u64>) -> Self {
        self.samples = ids;
        self
    }

    /// Returns the ids of the samples at fault, and the message without a row's name.
    #[doc(hidden)]
    pub fn into_rows(self) -> (Vec<u64>, String) {
        (self.samples, self.message)
    }

    /// Names the row at fault, if there is one.
    #[doc(hidden)]
    pub fn name_row(mut self, name: impl FnOnce(u64) -> String) -> Self {
        match self.row.take() {
            Some(row) => self.within(name(row)),
            None => self,
        }
    }
}

/// Returns whether libtorch reports a GPU that has failed, is lost or is busy, which a restart may cure.
///
/// That surfaces in any call, and as a panic where the model unwraps, so only the text tells.
fn is_gpu_fault(message: &str) -> bool {
    message.contains("CUDA error:")
        && !["device-side assert", "out of memory"].iter().any(|own| message.contains(own))
}

/// Escapes what a terminal would obey rather than show. Line breaks stay.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && character != '\n' {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Removes the passwords and the queries from any URLs in `text`. A query may hold a signature.
pub fn without_secrets(text: &str) -> String {
    let word = |word: &str| match word
        .split_once("://")
        .filter(|(scheme, _)| scheme.ends_with("http") || scheme.ends_with("https"))
    {
        Some((scheme, rest)) => {
            let rest = rest.split('?').next().unwrap_or_default();
            let user = rest.split('/').next().and_then(|host| host.rfind('@')).map_or(0, |at| at + 1);
            format!("{scheme}://{}", &rest[user..])
        }
        None => word.to_owned(),
    };
    text.split(' ').map(word).collect::<Vec<_>>().join(" ")
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(row) = self.row {
            write!(formatter, "sample {row}: ")?;
        }
        formatter.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, formatter)
    }
}

impl std::error::Error for Error {}

#[cfg(feature = "tch")]
impl From<tch::TchError> for Error {
    // Only callers compile this, so the tests of crates that do not use tch need no libtorch to start.
    #[inline]
    fn from(cause: tch::TchError) -> Self {
        match cause {
            tch::TchError::Torch(message) => Self::user(message),
            other => Self::user(other),
        }
    }
}

impl From<arrow_schema::ArrowError> for Error {
    fn from(cause: arrow_schema::ArrowError) -> Self {
        Self::data(cause)
    }
}

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        cause.downcast().unwrap_or_else(|cause: std::io::Error| Self::new(Self::diagnose(&cause).0, cause))
    }
}

impl From<Box<dyn std::error::Error + Send + Sync>> for Error {
    fn from(cause: Box<dyn std::error::Error + Send + Sync>) -> Self {
        Self::user(cause)
    }
}

/// Prints a warning on standard error. A closed pipe is no reason to stop training.
pub fn print_warning(text: &str) {
    let _ = writeln!(std::io::stderr(), "warning: {}", printable(text));
}
