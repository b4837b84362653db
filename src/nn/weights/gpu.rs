//! One worker's copy of the parameters on its GPU, and the transfers of buffers to and from it.

use std::collections::BTreeMap;

use bytes::Bytes;
use tch::{Device, Kind, Tensor};

use super::parameter::Parameter;
use crate::Result;
use crate::device::{Flat, bytes_of, tensor_from_bytes, upload};

/// A worker's copy of the parameters on its GPU, laid out as on the host.
pub(crate) struct DeviceWeights {
    pub(crate) flat: Tensor,
    /// The embedding tables, each in its own shape, by their index among the parameters.
    pub(crate) tables: BTreeMap<usize, Tensor>,
}

impl DeviceWeights {
    pub(super) fn new(flat: &Flat, parameters: &[Parameter], device: Device) -> Result<Self> {
        let mut tables = BTreeMap::new();
        for (index, Parameter { shape, table, .. }) in parameters.iter().enumerate() {
            if let Some(table) = table {
                tables.insert(index, table.view(0, shape)?.f_to_device(device)?);
            }
        }
        Ok(Self { flat: flat.view(0, &[flat.len() as i64])?.f_to_device(device)?, tables })
    }

    /// Returns another handle to the same memory.
    pub(super) fn handle(&self) -> Self {
        let tables = self.tables.iter().map(|(&index, table)| (index, table.shallow_clone()));
        Self { flat: self.flat.shallow_clone(), tables: tables.collect() }
    }

    pub(super) fn view(&self, index: usize, Parameter { range, shape, .. }: &Parameter) -> Result<Tensor> {
        Ok(match self.tables.get(&index) {
            Some(table) => table.shallow_clone(),
            None => self.flat.f_narrow(0, range.start as i64, range.len() as i64)?.f_view(&shape[..])?,
        })
    }
}

fn as_bytes(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_view([-1])?.f_view_dtype(Kind::Uint8)?)
}

/// Overwrites buffers on a GPU, in one transfer.
pub(super) fn write_buffers(tensors: &[Tensor], values: &[Bytes]) -> Result<()> {
    let joined = values.concat();
    let joined =
        upload(tensor_from_bytes(&joined, &[joined.len() as i64], Kind::Uint8)?, tensors[0].device())?;
    let lengths: Vec<_> = values.iter().map(|value| value.len() as i64).collect();
    for (tensor, value) in tensors.iter().zip(joined.f_split_with_sizes(lengths, 0)?) {
        as_bytes(tensor)?.f_copy_(&value)?;
    }
    Ok(())
}

/// Reads buffers from a GPU, in one transfer.
pub(super) fn read_buffers(tensors: &[Tensor]) -> Result<Vec<Bytes>> {
    let each = tensors.iter().map(as_bytes).collect::<Result<Vec<_>>>()?;
    let mut joined = Bytes::from(bytes_of(&Tensor::f_cat(&each, 0)?)?);
    Ok(each.iter().map(|one| joined.split_to(one.numel())).collect())
}
