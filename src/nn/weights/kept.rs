//! Weights that a callback has set aside, for its phase to end with.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::handle::Weights;
use super::piece::Piece;
use crate::{Error, Result};

/// A safetensors file of the whole model.
#[derive(Clone)]
pub(crate) enum KeptWeights {
    InMemory(Bytes),
    /// That of a checkpoint, or a file with no name if the tables are sharded.
    OnDisk(Arc<File>),
}

impl KeptWeights {
    /// Copies the weights. If the tables are sharded, the copy takes space in `directory`.
    pub(crate) fn copy_of(weights: &Weights, directory: &Path) -> Result<Self> {
        if weights.sharded_tables().is_none() {
            return weights.encode_replicated(BTreeMap::new()).map(Self::InMemory);
        }
        let pieces = weights.encode()?;
        let written = tempfile::tempfile_in(directory)
            .and_then(|mut file| Piece::write_all(&pieces, &mut file).map(|()| file));
        written
            .map(Arc::new)
            .map(Self::OnDisk)
            .map_err(|cause| Error::file("keep the weights in", directory, cause))
    }

    pub(crate) fn pieces(&self) -> Result<Vec<Piece>> {
        match self {
            Self::InMemory(bytes) => Ok(vec![Piece::Bytes(bytes.clone())]),
            Self::OnDisk(file) => Piece::of_file(file),
        }
    }

    /// Gives any sharded tables their rows back. Returns the file of the other tensors, which every process must
    /// then [load](Weights::load_replicated).
    pub(crate) fn restore(&self, weights: &Weights) -> Result<Bytes> {
        match self {
            Self::InMemory(bytes) => Ok(bytes.clone()),
            Self::OnDisk(file) => {
                weights.load_whole(file, Error::data)?;
                weights.encode_replicated(BTreeMap::new())
            }
        }
    }
}
