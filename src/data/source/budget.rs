//! The memory that the caches of decoded blocks may take.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The bytes that are left. Several caches may share it.
#[derive(Debug)]
pub(crate) struct Budget(AtomicU64);

impl Budget {
    pub(super) fn new(bytes: u64) -> Arc<Self> {
        Arc::new(Self(AtomicU64::new(bytes)))
    }

    /// Takes `bytes`, or returns false if fewer are left.
    pub(in crate::data) fn try_reserve(&self, bytes: u64) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    pub(in crate::data) fn release(&self, bytes: u64) {
        self.0.fetch_add(bytes, Relaxed);
    }
}
