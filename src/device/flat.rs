//! One buffer of floats that tensors view and that several threads write, a shard each.

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::{Mutex, PoisonError, RwLock};

use tch::{Device, Kind, Tensor};

use super::memory::start_of;
use crate::Result;

/// Floats per cache line. Shards start on one, and so should views: kernels may round differently
/// at another alignment.
pub(crate) const ALIGNMENT: usize = 16;

/// A zeroed buffer, cut into shards of nearly equal size.
///
/// Locks order the uses of a shard's slice. They do not cover views, so the caller must not let
/// a kernel read a view while a shard is written.
pub(crate) struct Flat {
    owner: Mutex<Tensor>,
    start: NonNull<f32>,
    shards: Vec<(Range<usize>, RwLock<()>)>,
}

// SAFETY: `start` is only used under the lock of the shard that it reaches into.
unsafe impl Send for Flat {}
// SAFETY: as above.
unsafe impl Sync for Flat {}

impl Flat {
    /// Each shard starts at a multiple of `unit`.
    pub(crate) fn new(len: usize, shards: usize, unit: usize) -> Result<Self> {
        let owner = Tensor::f_zeros([len as i64], (Kind::Float, Device::Cpu))?;
        let edge = |shard: usize| (len.div_ceil(unit) * shard / shards * unit).min(len);
        Ok(Self {
            start: start_of(&owner),
            owner: Mutex::new(owner),
            shards: (0..shards).map(|at| (edge(at)..edge(at + 1), RwLock::new(()))).collect(),
        })
    }

    pub(crate) fn shards(&self) -> usize {
        self.shards.len()
    }

    pub(crate) fn range(&self, shard: usize) -> Range<usize> {
        self.shards[shard].0.clone()
    }

    /// A tensor of `shape` over the floats from `offset` on.
    pub(crate) fn view(&self, offset: usize, shape: &[i64]) -> Result<Tensor> {
        let owner = self.owner.lock().unwrap();
        Ok(owner.f_narrow(0, offset as i64, shape.iter().product())?.f_view(shape)?)
    }

    pub(crate) fn read<R>(&self, shard: usize, reader: impl FnOnce(&[f32]) -> R) -> R {
        let (range, lock) = &self.shards[shard];
        let _guard = lock.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the range lies in the buffer, and the lock keeps its writer out.
        reader(unsafe { slice::from_raw_parts(self.start.as_ptr().add(range.start), range.len()) })
    }

    pub(crate) fn read_all<R>(&self, reader: impl FnOnce(&[f32]) -> R) -> R {
        let _guards: Vec<_> =
            self.shards.iter().map(|(_, lock)| lock.read().unwrap_or_else(PoisonError::into_inner)).collect();
        let len = self.shards.last().map_or(0, |(range, _)| range.end);
        // SAFETY: the shards make up the buffer, and the locks keep their writers out.
        reader(unsafe { slice::from_raw_parts(self.start.as_ptr(), len) })
    }

    pub(crate) fn write<R>(&self, shard: usize, writer: impl FnOnce(&mut [f32]) -> R) -> R {
        let (range, lock) = &self.shards[shard];
        let _guard = lock.write().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the range lies in the buffer, no other shard overlaps it, and the lock is held.
        writer(unsafe { slice::from_raw_parts_mut(self.start.as_ptr().add(range.start), range.len()) })
    }
}
