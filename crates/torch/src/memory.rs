//! CPU tensors as Rust slices, with the lengths checked that tch leaves unchecked.

use std::arch::asm;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::slice;

use tch::{Device, Kind, Tensor};

use epochflow_core::{Error, Result};

/// An immutable, contiguous `f32` tensor that any thread may read.
pub struct Floats {
    start: NonNull<f32>,
    len: usize,
    _owner: Tensor,
}

// SAFETY: the tensor is only kept alive, and nothing writes to its memory.
unsafe impl Send for Floats {}
// SAFETY: as above.
unsafe impl Sync for Floats {}

impl Floats {
    /// Takes over a tensor, and copies it only if its layout differs.
    ///
    /// This relies on the [step protocol](crate#the-step-protocol): nothing may write or resize the tensor
    /// through another handle while the result is read.
    pub fn new(tensor: Tensor) -> Result<Self> {
        // Each conversion is a call of the dispatcher even if it changes nothing, which small layers would notice.
        let owner = if is_plain_float(&tensor)? { tensor } else { plain(&tensor)?.f_to_kind(Kind::Float)? };
        let start = start_of::<f32>(&owner);
        crate::read_hook::before_read(start.as_ptr().cast());
        Ok(Self { start, len: owner.numel(), _owner: owner })
    }

    /// The same for a borrowed tensor, unseen by autograd.
    pub(crate) fn of(tensor: &Tensor) -> Result<Self> {
        Self::new(if tensor.requires_grad() { tensor.f_detach()? } else { tensor.shallow_clone() })
    }

    /// Returns the memory from a tensor's first element to its last, and its strides within that.
    pub(crate) fn strided(tensor: &Tensor) -> Result<(Self, Vec<usize>)> {
        let tensor = tensor.f_detach()?.f_resolve_neg()?;
        let tensor = if tensor.data_ptr().is_null() { plain(&tensor)? } else { tensor };
        let strides = tensor.stride();
        let last: i64 = tensor.size().iter().zip(&strides).map(|(size, stride)| (size - 1) * stride).sum();
        let span = Self::new(tensor.f_as_strided([last + 1], [1], None)?)?;
        Ok((span, strides.into_iter().map(|stride| stride as usize).collect()))
    }
}

impl Deref for Floats {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        // SAFETY: the owner is a contiguous CPU tensor of `len` floats.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

/// A new `f32` tensor for a kernel to fill, in the order of its memory. It starts with arbitrary values.
pub(crate) struct FloatsMut {
    start: NonNull<f32>,
    len: usize,
    owner: Tensor,
}

// SAFETY: nothing else has the tensor, and shared references reach only its floats.
unsafe impl Send for FloatsMut {}
// SAFETY: as above.
unsafe impl Sync for FloatsMut {}

impl FloatsMut {
    pub(crate) fn empty(shape: &[i64]) -> Result<Self> {
        Ok(Self::new(Tensor::f_empty(shape, (Kind::Float, Device::Cpu))?))
    }

    /// `layout` lists the dimensions from the outermost in memory.
    pub(crate) fn permuted(shape: &[i64], layout: &[i64]) -> Result<Self> {
        Ok(Self::new(Tensor::f_empty_permuted(shape, layout, (Kind::Float, Device::Cpu))?))
    }

    pub(crate) fn scratch(len: usize) -> Result<Self> {
        Self::empty(&[len as i64])
    }

    fn new(owner: Tensor) -> Self {
        let start = start_of::<f32>(&owner);
        // SAFETY: this has no instruction. The compiler must assume that it has written the memory, which so counts as
        // initialised, and any bits are a float.
        unsafe { asm!("/* {} */", in(reg) start.as_ptr(), options(nostack, preserves_flags)) };
        Self { start, len: owner.numel(), owner }
    }

    pub(crate) fn into_tensor(self) -> Tensor {
        self.owner
    }
}

impl Deref for FloatsMut {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        // SAFETY: the owner has `len` floats with no gap between them.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for FloatsMut {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as above, and nothing else has the tensor.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

/// Returns whether a tensor's values are contiguous floats in the CPU's memory.
fn is_plain_float(tensor: &Tensor) -> Result<bool> {
    Ok(tensor.f_kind()? == Kind::Float
        && tensor.device() == Device::Cpu
        && !(tensor.is_sparse() || tensor.is_mkldnn() || tensor.f_is_neg()?)
        && tensor.is_contiguous()
        && !tensor.data_ptr().is_null())
}

/// Returns the same values, contiguous in the CPU's memory.
fn plain(tensor: &Tensor) -> Result<Tensor> {
    let dense = if tensor.is_sparse() { tensor.f_to_dense(None, false)? } else { tensor.shallow_clone() };
    let plain = dense.f_to_device(Device::Cpu)?.f_resolve_neg()?.f_contiguous()?;
    // Autograd has zeros that take no memory, such as the gradient of `sgn`.
    if plain.data_ptr().is_null() {
        return Ok(Tensor::f_zeros(plain.size(), (plain.f_kind()?, Device::Cpu))?);
    }
    Ok(plain)
}

/// Returns a pointer for a slice, which must not be null as an empty tensor's is.
pub(crate) fn start_of<T>(tensor: &Tensor) -> NonNull<T> {
    NonNull::new(tensor.data_ptr().cast()).unwrap_or_else(|| {
        assert_eq!(tensor.numel(), 0, "a tensor with elements has no memory");
        NonNull::dangling()
    })
}

/// Returns a new tensor that holds a copy of `bytes`.
pub fn tensor_from_bytes(bytes: &[u8], shape: &[i64], kind: Kind) -> Result<Tensor> {
    let mut tensor = Tensor::f_empty(shape, (kind, Device::Cpu))?;
    overwrite(&mut tensor, bytes)?;
    Ok(tensor)
}

/// Returns a new `Int64` tensor of zeros that `fill` has written into. That spares the copy of `Tensor::from_slice`.
pub fn long_tensor(shape: &[i64], fill: impl FnOnce(&mut [i64]) -> Result<()>) -> Result<Tensor> {
    let tensor = Tensor::f_empty(shape, (Kind::Int64, Device::Cpu))?;
    let start = start_of::<i64>(&tensor).as_ptr();
    // SAFETY: the tensor is contiguous, no one else has it yet, and its elements are set before they are lent out.
    fill(unsafe {
        start.write_bytes(0, tensor.numel());
        slice::from_raw_parts_mut(start, tensor.numel())
    })?;
    Ok(tensor)
}

/// Replaces the contents of a contiguous CPU tensor, unseen by autograd.
///
/// This relies on the [step protocol](crate#the-step-protocol): no other thread may be using the tensor.
pub fn overwrite(tensor: &mut Tensor, bytes: &[u8]) -> Result<()> {
    let expected = byte_len(tensor)?;
    if !tensor.is_contiguous() || tensor.device() != Device::Cpu || bytes.len() != expected {
        return Err(Error::user(format!(
            "{} bytes do not fit a contiguous {:?} tensor of shape {:?}",
            bytes.len(),
            tensor.kind(),
            tensor.size()
        )));
    }
    // SAFETY: the tensor owns `expected` contiguous bytes on the CPU.
    unsafe { start_of::<u8>(tensor).as_ptr().copy_from(bytes.as_ptr(), expected) };
    Ok(())
}

/// Returns a copy of a tensor's elements in row-major order.
pub fn bytes_of(tensor: &Tensor) -> Result<Vec<u8>> {
    let plain = plain(tensor)?;
    // SAFETY: `plain` is contiguous on the CPU, and lives until the copy is made.
    Ok(unsafe { slice::from_raw_parts(start_of::<u8>(&plain).as_ptr(), byte_len(&plain)?) }.to_vec())
}

fn byte_len(tensor: &Tensor) -> Result<usize> {
    Ok(tensor.numel() * tensor.f_kind()?.elt_size_in_bytes())
}
