//! Writes and finds checkpoints. When one is taken is decided in `driver::coordinator`.

mod format;
mod listing;
mod mirror;
mod resume_config;
mod saver;
mod store;

pub(super) use format::Saved;
pub(super) use listing::Listing;
pub(super) use mirror::Mirror;
pub(super) use resume_config::ResumeConfig;
pub(super) use saver::{SaveJob, Saver};
pub(super) use store::Store;
pub(crate) use store::newest_log_checksums;
