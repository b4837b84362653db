//! The run directory: the names of its files, their checksums, and the lock that every write goes through.

mod checksum;
mod files;
mod lock;

pub(crate) use checksum::{Checksum, Hasher, LogChecksum, LogChecksums, SampleFile};
pub(crate) use files::*;
pub(super) use lock::RunDirectory;
