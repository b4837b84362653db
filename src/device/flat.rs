//! One buffer of floats that tensors view and that several threads write, a piece at a time.

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::{Mutex, PoisonError, RwLock};

use tch::{Device, Kind, Tensor};

use super::memory::start_of;
use crate::Result;

/// Floats per cache line. Pieces start on one, and so should views: kernels may round differently
/// at another alignment.
pub(crate) const ALIGNMENT: usize = 16;

/// A zeroed buffer, cut into pieces of nearly equal size.
///
/// Locks order the uses of a piece's slice. They do not cover views, so the caller must not let
/// a kernel read a view while a piece is written.
pub(crate) struct Flat {
    owner: Mutex<Tensor>,
    start: NonNull<f32>,
    pieces: Vec<(Range<usize>, RwLock<()>)>,
}

// SAFETY: `start` is only used under the lock of the piece that it reaches into.
unsafe impl Send for Flat {}
// SAFETY: as above.
unsafe impl Sync for Flat {}

impl Flat {
    /// Each piece starts at a multiple of `unit`.
    pub(crate) fn new(len: usize, pieces: usize, unit: usize) -> Result<Self> {
        let owner = Tensor::f_zeros([len as i64], (Kind::Float, Device::Cpu))?;
        let edge = |piece: usize| (len.div_ceil(unit) * piece / pieces * unit).min(len);
        Ok(Self {
            start: start_of(&owner),
            owner: Mutex::new(owner),
            pieces: (0..pieces).map(|at| (edge(at)..edge(at + 1), RwLock::new(()))).collect(),
        })
    }

    pub(crate) fn pieces(&self) -> usize {
        self.pieces.len()
    }

    pub(crate) fn len(&self) -> usize {
        self.pieces.last().map_or(0, |(range, _)| range.end)
    }

    pub(crate) fn range(&self, piece: usize) -> Range<usize> {
        self.pieces[piece].0.clone()
    }

    /// A tensor of `shape` over the floats from `offset` on.
    pub(crate) fn view(&self, offset: usize, shape: &[i64]) -> Result<Tensor> {
        let owner = self.owner.lock().unwrap();
        Ok(owner.f_narrow(0, offset as i64, shape.iter().product())?.f_view(shape)?)
    }

    pub(crate) fn read<R>(&self, piece: usize, reader: impl FnOnce(&[f32]) -> R) -> R {
        let (range, lock) = &self.pieces[piece];
        let _guard = lock.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the range lies in the buffer, and the lock keeps its writer out.
        reader(unsafe { slice::from_raw_parts(self.start.as_ptr().add(range.start), range.len()) })
    }

    pub(crate) fn read_all<R>(&self, reader: impl FnOnce(&[f32]) -> R) -> R {
        let _guards: Vec<_> =
            self.pieces.iter().map(|(_, lock)| lock.read().unwrap_or_else(PoisonError::into_inner)).collect();

        // SAFETY: the pieces make up the buffer, and the locks keep their writers out.
        reader(unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len()) })
    }

    pub(crate) fn write<R>(&self, piece: usize, writer: impl FnOnce(&mut [f32]) -> R) -> R {
        let (range, lock) = &self.pieces[piece];
        let _guard = lock.write().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the range lies in the buffer, no other piece overlaps it, and the lock is held.
        writer(unsafe { slice::from_raw_parts_mut(self.start.as_ptr().add(range.start), range.len()) })
    }
}
