//! The model's state that no optimizer updates, such as BatchNorm's means. Each replica has a copy.

use std::sync::RwLock;

use bytes::Bytes;
use tch::{Kind, Tensor};

use super::gpu::{read_buffers, write_buffers};
use crate::Result;
use crate::device::{bytes_of, overwrite};

/// The process's value of one buffer, which replicas copy before each forward pass.
pub(super) struct Buffer {
    pub(super) name: String,
    pub(super) shape: Vec<i64>,
    pub(super) kind: Kind,
    value: RwLock<Bytes>,
}

impl Buffer {
    pub(super) fn new(name: &str, tensor: &Tensor) -> Result<Self> {
        let value = RwLock::new(bytes_of(tensor)?.into());
        Ok(Self { name: name.to_owned(), shape: tensor.size(), kind: tensor.f_kind()?, value })
    }

    pub(super) fn get(&self) -> Bytes {
        self.value.read().unwrap().clone()
    }

    pub(super) fn set(&self, value: Bytes) {
        *self.value.write().unwrap() = value;
    }
}

/// Overwrites a replica's `tensors` with the values of `buffers`.
pub(super) fn restore(buffers: &[Buffer], tensors: &mut [Tensor]) -> Result<()> {
    if on_gpu(tensors) {
        let values: Vec<_> = buffers.iter().map(Buffer::get).collect();
        return write_buffers(tensors, &values).map_err(|error| error.within("a buffer must keep its shape"));
    }
    for (tensor, buffer) in tensors.iter_mut().zip(buffers) {
        overwrite(tensor, &buffer.value.read().unwrap())
            .map_err(|error| error.within(format!("the buffer {:?} must keep its shape", buffer.name)))?;
    }
    Ok(())
}

/// Returns the index and the bytes of each of a replica's `tensors` that differs from its buffer.
pub(super) fn changed(buffers: &[Buffer], tensors: &[Tensor]) -> Result<Vec<(usize, Bytes)>> {
    let on_host = || tensors.iter().map(|tensor| bytes_of(tensor).map(Bytes::from)).collect();
    let values = if on_gpu(tensors) { read_buffers(tensors) } else { on_host() }?;
    let is_new = |(index, value): &(usize, Bytes)| *value != *buffers[*index].value.read().unwrap();
    Ok(values.into_iter().enumerate().filter(is_new).collect())
}

fn on_gpu(tensors: &[Tensor]) -> bool {
    tensors.first().is_some_and(|tensor| tensor.device().is_cuda())
}
