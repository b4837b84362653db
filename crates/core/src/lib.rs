//! The parts of epochflow that need neither libtorch nor Timely: errors, the order of samples, and a few utilities.
//!
//! This crate is internal. Only what `epochflow` re-exports and documents is stable.

#![forbid(unsafe_code)]

pub mod error;
pub mod exit;
pub mod fuzz;
pub mod open_files;
pub mod order;
pub mod panics;
pub mod timeline;
pub mod whole_file;
pub mod wording;

pub use error::{Error, ErrorKind, Result};
