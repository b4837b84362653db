//! The model's state that no optimizer updates, such as BatchNorm's means. Each replica has a copy.

use std::sync::RwLock;

use bytes::Bytes;
use tch::{Kind, Tensor};

use crate::Result;
use crate::device::{bytes_of, overwrite, tensor_from_bytes, upload};

/// A buffer of this size is compared on its GPU. Reading a smaller one costs less than the kernels for that.
const LARGE_BYTES: usize = 64 << 10;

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

/// One replica's tensors for the buffers.
pub(in crate::nn) struct ReplicaBuffers {
    tensors: Vec<Tensor>,
    /// On a GPU, the value that each was last restored to, and a copy of that there. A buffer that stays the same
    /// then never crosses the bus. Version counters would not do, since libtorch's BatchNorm bypasses them.
    uploaded: Vec<Option<(Bytes, Tensor)>>,
}

impl ReplicaBuffers {
    pub(super) fn new(tensors: Vec<Tensor>) -> Self {
        Self { uploaded: tensors.iter().map(|_| None).collect(), tensors }
    }

    pub(in crate::nn) fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// Overwrites the tensors with the values of `buffers`.
    pub(super) fn restore(&mut self, buffers: &[Buffer]) -> Result<()> {
        if self.is_on_gpu() {
            return self
                .restore_on_gpu(buffers)
                .map_err(|error| error.within("a buffer must keep its shape"));
        }
        for (tensor, buffer) in self.tensors.iter_mut().zip(buffers) {
            overwrite(tensor, &buffer.value.read().unwrap())
                .map_err(|error| error.within(format!("the buffer {:?} must keep its shape", buffer.name)))?;
        }
        Ok(())
    }

    /// Returns the index and the bytes of each tensor that differs from its buffer.
    pub(super) fn changed(&self, buffers: &[Buffer]) -> Result<Vec<(usize, Bytes)>> {
        let on_host =
            || self.tensors.iter().enumerate().map(|(at, one)| Ok((at, bytes_of(one)?.into()))).collect();
        let mut values = if self.is_on_gpu() { self.read_from_gpu() } else { on_host() }?;
        values.retain(|(index, value)| *value != *buffers[*index].value.read().unwrap());
        Ok(values)
    }

    fn is_on_gpu(&self) -> bool {
        self.tensors.first().is_some_and(|tensor| tensor.device().is_cuda())
    }

    /// The small values that are new go up in one transfer.
    fn restore_on_gpu(&mut self, buffers: &[Buffer]) -> Result<()> {
        let mut new: Vec<_> = buffers.iter().map(Buffer::get).enumerate().collect();
        new.retain(|(at, value)| {
            self.uploaded[*at].as_ref().is_none_or(|(old, _)| old.as_ptr() != value.as_ptr())
        });
        new.sort_by_key(|(_, value)| value.len());
        for together in new.chunk_by(|_, (_, next)| next.len() < LARGE_BYTES) {
            let values: Vec<_> = together.iter().map(|(_, value)| &value[..]).collect();
            let lengths: Vec<_> = values.iter().map(|value| value.len() as i64).collect();
            let joined = tensor_from_bytes(&values.concat(), &[lengths.iter().sum()], Kind::Uint8)?;
            let copies = upload(joined, self.tensors[0].device())?.f_split_with_sizes(lengths, 0)?;
            for ((at, value), copy) in together.iter().zip(copies) {
                self.uploaded[*at] = Some((value.clone(), copy));
            }
        }
        for (tensor, (_, copy)) in self.tensors.iter().zip(self.uploaded.iter().flatten()) {
            as_bytes(tensor)?.f_copy_(copy)?;
        }
        Ok(())
    }

    /// One transfer brings the small tensors, and for each large one whether it has changed and must follow.
    fn read_from_gpu(&self) -> Result<Vec<(usize, Bytes)>> {
        let mut parts = Vec::new();
        for (tensor, (value, copy)) in self.tensors.iter().zip(self.uploaded.iter().flatten()) {
            let bytes = as_bytes(tensor)?;
            let is_large = value.len() >= LARGE_BYTES;
            parts.push((
                is_large,
                if is_large { as_bytes(&bytes.f_ne_tensor(copy)?.f_any()?)? } else { bytes },
            ));
        }
        let tensors: Vec<_> = parts.iter().map(|(_, part)| part).collect();
        let mut joined = Bytes::from(bytes_of(&Tensor::f_cat(&tensors, 0)?)?);
        let mut values = Vec::new();
        for (at, (is_large, part)) in parts.iter().enumerate() {
            match (is_large, joined.split_to(part.numel())) {
                (false, value) => values.push((at, value)),
                (true, flag) if flag[0] != 0 => values.push((at, bytes_of(&self.tensors[at])?.into())),
                (true, _) => {}
            }
        }
        Ok(values)
    }
}

fn as_bytes(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_view([-1])?.f_view_dtype(Kind::Uint8)?)
}
