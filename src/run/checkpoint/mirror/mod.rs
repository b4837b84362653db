//! A copy of the run's checkpoints and logs in an object store, so that the run outlives process 0's disk.
//!
//! A checkpoint there is whole once its checksums are, and those go last. Its other objects have their hashes in
//! their names, so no upload, not even that of a start which has been taken over, spoils one. The logs go first, so they always
//! reach at least as far. In both directions, a file replaces another only if it matches its checksum.

mod download;
mod objects;
mod upload;

pub(in crate::run) use objects::Mirror;
pub(super) use upload::Newest;
