//! The tensors of a checkpoint, which stay on the disk until they are needed.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use safetensors::tensor::Metadata;

use crate::{Error, Result};

/// Two safetensors files that have passed their checksums.
pub(crate) struct TensorFiles {
    weights: File,
    /// Each tensor of optimizer state is named `parameter.entry`.
    optimizer: File,
    optimizer_header: Metadata,
    /// Where the optimizer's tensors begin.
    optimizer_start: u64,
}

fn read(file: &File, start: u64, len: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len as usize];
    file.read_exact_at(&mut bytes, start)?;
    Ok(bytes)
}

/// Returns the start of a safetensors file: the length of its header, and that header.
fn read_header(file: &File) -> Result<Vec<u8>> {
    let len = u64::from_le_bytes(read(file, 0, 8)?.try_into().expect("eight bytes were read"));
    read(file, 0, len.saturating_add(8).min(file.metadata()?.len()))
}

impl TensorFiles {
    pub(crate) fn new(weights: File, optimizer: File) -> Result<Self> {
        let header = read_header(&optimizer)?;
        let optimizer_header = serde_json::from_slice(&header[8..]).map_err(Error::data)?;
        Ok(Self { weights, optimizer, optimizer_header, optimizer_start: header.len() as u64 })
    }

    pub(crate) fn weights_header(&self) -> Result<Vec<u8>> {
        read_header(&self.weights)
    }

    pub(crate) fn weights(&self) -> &File {
        &self.weights
    }

    /// Returns a whole tensor of the optimizer's file, or `None` if there is none of this name.
    pub(super) fn tensor_bytes(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let offsets = self.optimizer_header.info(name).map(|info| info.data_offsets);
        offsets
            .map(|(start, end)| {
                read(&self.optimizer, self.optimizer_start + start as u64, (end - start) as u64)
            })
            .transpose()
    }

    /// Returns a range of the floats of one entry of a parameter's state, or `None` if there is no such entry.
    pub(crate) fn optimizer_state(
        &self,
        parameter: &str,
        entry: &str,
        floats: Range<usize>,
    ) -> Result<Option<Bytes>> {
        let offsets =
            self.optimizer_header.info(&format!("{parameter}.{entry}")).map(|info| info.data_offsets);
        let Some((start, _)) = offsets.filter(|(start, end)| start + 4 * floats.end <= *end) else {
            return Ok(None);
        };
        let start = self.optimizer_start + (start + 4 * floats.start) as u64;
        read(&self.optimizer, start, 4 * floats.len() as u64).map(|bytes| Some(bytes.into()))
    }
}
