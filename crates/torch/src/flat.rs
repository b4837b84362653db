//! One buffer of floats that tensors view and that several threads write, a shard at a time.

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::{Mutex, PoisonError, RwLock};

use tch::{Device, Kind, Tensor};

use crate::memory::start_of;
use epochflow_core::Result;

/// The floats in a cache line. Shards start on one, and so should views: kernels may round differently
/// at another alignment.
pub const ALIGNMENT: usize = 16;

/// A zeroed buffer, cut into shards of nearly equal size. It may hold only some of them.
///
/// Each shard has a lock, which covers its slices but not the tensors from [`view`](Self::view).
pub struct Flat {
    owner: Mutex<Tensor>,
    /// The address of the first float that is held.
    start: NonNull<f32>,
    held: Range<usize>,
    shards: Vec<(Range<usize>, RwLock<()>)>,
}

// SAFETY: `start` is only used under the lock of the shard that it reaches into.
unsafe impl Send for Flat {}
// SAFETY: as above.
unsafe impl Sync for Flat {}

impl Flat {
    /// Makes a buffer whose shards each start at a multiple of `unit`. Only the `held` shards get memory.
    pub fn new(len: usize, shards: usize, unit: usize, held: Range<usize>) -> Result<Self> {
        let edge = |shard: usize| (len.div_ceil(unit) * shard / shards.max(1) * unit).min(len);
        let held = edge(held.start)..edge(held.end);
        let owner = Tensor::f_zeros([held.len() as i64], (Kind::Float, Device::Cpu))?;
        Ok(Self {
            start: start_of(&owner),
            owner: Mutex::new(owner),
            held,
            shards: (0..shards).map(|at| (edge(at)..edge(at + 1), RwLock::new(()))).collect(),
        })
    }

    /// Returns the floats that have memory. Using any other is a panic.
    #[inline]
    pub fn held(&self) -> Range<usize> {
        self.held.clone()
    }

    /// Returns the addresses of those floats.
    pub fn addresses(&self) -> Range<usize> {
        let start = self.start.addr().get();
        start..start + self.held.len() * size_of::<f32>()
    }

    /// Returns the shard that a float lies in.
    #[inline]
    pub fn shard_of(&self, float: usize) -> usize {
        self.shards.partition_point(|(range, _)| range.end <= float)
    }

    /// Returns the number of shards.
    #[inline]
    pub fn shards(&self) -> usize {
        self.shards.len()
    }

    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "no caller treats an empty buffer differently")]
    pub fn len(&self) -> usize {
        self.shards.last().map_or(0, |(range, _)| range.end)
    }

    #[inline]
    pub fn range(&self, shard: usize) -> Range<usize> {
        self.shards[shard].0.clone()
    }

    /// Returns a tensor of `shape` over the floats from `offset` on.
    ///
    /// This relies on the [step protocol](crate#the-step-protocol): the tensor takes no lock, so nothing may
    /// read it while a shard is written, or write it while anything else uses those floats.
    pub fn view(&self, offset: usize, shape: &[i64]) -> Result<Tensor> {
        let len = shape.iter().product();
        let offset = self.offset_of(&(offset..offset + len as usize));
        Ok(self.owner.lock().unwrap().f_narrow(0, offset as i64, len)?.f_view(shape)?)
    }

    pub fn read<R>(&self, shard: usize, reader: impl FnOnce(&[f32]) -> R) -> R {
        let (range, lock) = &self.shards[shard];
        let _guard = lock.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the range lies in the buffer, and the lock keeps its writer out.
        reader(unsafe { slice::from_raw_parts(self.start.as_ptr().add(self.offset_of(range)), range.len()) })
    }

    /// Reads all floats that are [held](Self::held).
    pub fn read_all<R>(&self, reader: impl FnOnce(&[f32]) -> R) -> R {
        let _guards: Vec<_> =
            self.shards.iter().map(|(_, lock)| lock.read().unwrap_or_else(PoisonError::into_inner)).collect();

        // SAFETY: the shards make up the buffer, and the locks keep their writers out.
        reader(unsafe { slice::from_raw_parts(self.start.as_ptr(), self.held.len()) })
    }

    /// Returns a copy of any range of floats.
    pub fn copy_of(&self, floats: Range<usize>) -> Vec<f32> {
        let mut copy = Vec::with_capacity(floats.len());
        for (shard, part) in self.parts(floats) {
            self.read(shard, |values| copy.extend_from_slice(&values[part]));
        }
        copy
    }

    /// Overwrites the floats from `offset` on.
    pub fn copy_in(&self, offset: usize, mut values: &[f32]) {
        for (shard, part) in self.parts(offset..offset + values.len()) {
            let next = values.split_off(..part.len()).expect("the parts make up the range");
            self.write(shard, |floats| floats[part].copy_from_slice(next));
        }
    }

    /// Returns the shards that a range lies in, each with its own floats of that range.
    pub fn parts(&self, floats: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let shards = (self.shard_of(floats.start)..self.shards()).map(|shard| (shard, self.range(shard)));
        shards.take_while(move |(_, range)| range.start < floats.end).map(move |(shard, range)| {
            (shard, floats.start.max(range.start) - range.start..floats.end.min(range.end) - range.start)
        })
    }

    /// Returns where a range starts in the memory.
    fn offset_of(&self, floats: &Range<usize>) -> usize {
        assert!(
            self.held.start <= floats.start && floats.end <= self.held.end,
            "another process holds {floats:?}"
        );
        floats.start - self.held.start
    }

    pub fn write<R>(&self, shard: usize, writer: impl FnOnce(&mut [f32]) -> R) -> R {
        let (range, lock) = &self.shards[shard];
        let _guard = lock.write().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the range lies in the buffer, no other shard overlaps it, and the lock is held.
        writer(unsafe {
            slice::from_raw_parts_mut(self.start.as_ptr().add(self.offset_of(range)), range.len())
        })
    }
}
