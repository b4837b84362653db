//! Weights that a callback has set aside, for its phase to end with.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::handle::Weights;
use super::piece::Piece;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct KeptWeights {
    model: ModelFile,
    /// The moving average of the same moment, as a safetensors file without any sharded table.
    pub(crate) averages: Option<Bytes>,
}

/// A safetensors file of the whole model.
#[derive(Clone)]
enum ModelFile {
    InMemory(Bytes),
    /// That of a checkpoint, or a file with no name if the tables are sharded.
    OnDisk(Arc<File>),
}

impl KeptWeights {
    pub(crate) fn in_file(file: File, averages: Option<Bytes>) -> Self {
        Self { model: ModelFile::OnDisk(file.into()), averages }
    }

    /// Copies the weights. If the tables are sharded, the copy takes space in `directory`.
    pub(crate) fn copy_of(weights: &Weights, directory: &Path) -> Result<Self> {
        if weights.sharded_tables().is_none() {
            return Ok(Self {
                model: ModelFile::InMemory(weights.encode_replicated(BTreeMap::new())?),
                averages: None,
            });
        }
        let pieces = weights.encode()?;
        let written = tempfile::tempfile_in(directory)
            .and_then(|mut file| Piece::write_all(&pieces, &mut file).map(|()| file));
        written
            .map(|file| Self::in_file(file, None))
            .map_err(|cause| Error::file("keep the weights in", directory, cause))
    }

    pub(crate) fn pieces(&self) -> Result<Vec<Piece>> {
        match &self.model {
            ModelFile::InMemory(bytes) => Ok(vec![Piece::Bytes(bytes.clone())]),
            ModelFile::OnDisk(file) => Piece::of_file(file),
        }
    }

    /// Gives any sharded tables their rows back. Returns the file of the other tensors, which every process must
    /// then [load](Weights::load_replicated).
    pub(crate) fn restore(&self, weights: &Weights) -> Result<Bytes> {
        match &self.model {
            ModelFile::InMemory(bytes) => Ok(bytes.clone()),
            ModelFile::OnDisk(file) => {
                weights.load_whole(file, Error::data)?;
                weights.encode_replicated(BTreeMap::new())
            }
        }
    }
}
