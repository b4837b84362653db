//! A tensor as plain data, which any collective can carry and any thread can read.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use crate::device::{bytes_of, tensor_from_bytes};
use crate::{Error, Result};

/// The types that can travel. A tensor names its type by the index here.
const KINDS: [Kind; 10] = [
    Kind::Float,
    Kind::Double,
    Kind::Half,
    Kind::BFloat16,
    Kind::Int64,
    Kind::Int,
    Kind::Int16,
    Kind::Int8,
    Kind::Uint8,
    Kind::Bool,
];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HostTensor {
    kind: u8,
    shape: Vec<i64>,
    bytes: Bytes,
}

impl HostTensor {
    /// Copies a tensor from any device.
    pub(crate) fn copy_of(tensor: &Tensor) -> Result<Self> {
        let kind = tensor.f_kind()?;
        let index = KINDS.iter().position(|&known| known == kind).ok_or_else(|| {
            Error::user(format!("a tensor of {kind:?} cannot go to other workers; convert it to a real type"))
        })?;
        Ok(Self { kind: index as u8, shape: tensor.size(), bytes: bytes_of(tensor)?.into() })
    }

    /// Copies the values into a new tensor on the CPU.
    pub(crate) fn to_tensor(&self) -> Result<Tensor> {
        tensor_from_bytes(&self.bytes, &self.shape, KINDS[usize::from(self.kind)])
    }

    /// Whether the two differ at most in their first dimension.
    pub(crate) fn has_rows_like(&self, other: &Self) -> bool {
        self.kind == other.kind && self.shape.get(1..) == other.shape.get(1..)
    }

    /// Joins tensors that [have like rows](Self::has_rows_like). There must be one.
    pub(crate) fn concat(parts: &[&Self]) -> Self {
        let mut shape = parts[0].shape.clone();
        shape[0] = parts.iter().map(|part| part.shape[0]).sum();
        let bytes: Vec<_> = parts.iter().map(|part| &part.bytes[..]).collect();
        Self { kind: parts[0].kind, shape, bytes: bytes.concat().into() }
    }

    /// Describes the type and the shape.
    pub(crate) fn describe(&self) -> String {
        format!("{:?} of {:?}", KINDS[usize::from(self.kind)], self.shape)
    }

    pub(crate) fn numel(&self) -> i64 {
        self.shape.iter().product()
    }
}
