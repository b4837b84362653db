//! New `f32` tensors whose elements Rust code writes, without ever seeing uninitialised memory as floats.

use std::mem::MaybeUninit;
use std::slice;

use epochflow_core::Result;
use tch::{Device, Kind, Tensor};

use crate::memory::start_of;

/// Writes a new tensor from its first element on, so that no pass is spent on zeroing it.
pub struct FloatWriter<'a> {
    floats: &'a mut [MaybeUninit<f32>],
    /// How many floats at the start are initialised.
    written: usize,
}

impl FloatWriter<'_> {
    /// Appends as many of `values` as there is room for.
    #[inline(always)]
    pub fn extend(&mut self, values: impl Iterator<Item = f32>) {
        let mut count = 0;
        for (slot, value) in self.floats[self.written..].iter_mut().zip(values) {
            slot.write(value);
            count += 1;
        }
        self.written += count;
    }

    /// Zeroes the elements that have not been written yet, and returns all of them.
    #[inline]
    pub fn zero_rest(&mut self) -> &mut [f32] {
        self.floats[self.written..].fill(MaybeUninit::new(0.0));
        self.written = self.floats.len();
        // SAFETY: every element is initialised now, and `MaybeUninit<f32>` has the layout of `f32`.
        unsafe { slice::from_raw_parts_mut(self.floats.as_mut_ptr().cast(), self.floats.len()) }
    }
}

/// Returns a new tensor of the floats that `write` appends. Any that it leaves out are zero.
pub fn write_floats(shape: &[i64], write: impl FnOnce(&mut FloatWriter) -> Result<()>) -> Result<Tensor> {
    let initialise = |floats: &mut [MaybeUninit<f32>]| {
        let mut writer = FloatWriter { floats, written: 0 };
        write(&mut writer)?;
        writer.zero_rest();
        Ok(())
    };
    // SAFETY: `zero_rest` initialises whatever `write` has not.
    unsafe { initialise_floats(shape, initialise) }
}

/// Returns a new tensor that starts as zeros, which `fill` may change in any order.
pub fn fill_floats(shape: &[i64], fill: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<Tensor> {
    write_floats(shape, |writer| fill(writer.zero_rest()))
}

/// Returns a new tensor whose memory `initialise` has written.
///
/// # Safety
/// `initialise` must write every element, unless it fails.
unsafe fn initialise_floats(
    shape: &[i64],
    initialise: impl FnOnce(&mut [MaybeUninit<f32>]) -> Result<()>,
) -> Result<Tensor> {
    let tensor = Tensor::f_empty(shape, (Kind::Float, Device::Cpu))?;
    // SAFETY: the tensor is new and contiguous, so nothing else sees these floats.
    initialise(unsafe { slice::from_raw_parts_mut(start_of(&tensor).as_ptr(), tensor.numel()) })?;
    Ok(tensor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_that_are_not_written_are_zero_and_a_surplus_is_dropped() {
        for (count, expected) in [(0, [0.0, 0.0, 0.0]), (1, [7.0, 7.0, 0.0]), (9, [7.0, 7.0, 7.0])] {
            drop(Tensor::from_slice(&[f32::NAN; 3]));
            let tensor = write_floats(&[3], |writer| {
                writer.extend(std::iter::repeat_n(7.0, count));
                writer.extend(std::iter::repeat_n(7.0, count));
                Ok(())
            });
            assert_eq!(Vec::<f32>::try_from(tensor.unwrap()).unwrap(), expected);
        }
    }
}
