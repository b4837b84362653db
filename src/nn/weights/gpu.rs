//! One worker's copy of the parameters on its GPU.

use std::collections::BTreeMap;

use tch::{Device, Tensor};

use super::parameter::Parameter;
use crate::Result;
use crate::device::Flat;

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
