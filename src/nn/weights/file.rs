//! Saves and loads weights, under the names and shapes that PyTorch's `state_dict` has.

use std::fs;
use std::path::Path;

use bytes::Bytes;
use glob::Pattern;
use safetensors::SafeTensors;

use super::handle::Weights;
use super::safetensors::{kind_of, parse, to_safetensors};
use crate::device::tensor_from_bytes;
use crate::whole_file::{self, Synced};
use crate::{Error, Result};

impl Weights {
    /// Writes a safetensors file, whole or not at all. Equal weights give equal bytes.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_finished()?;
        whole_file::write(path.as_ref(), &self.encode()?.concat(), Synced::Now)
    }

    /// Returns a copy of the weights as the pieces of a safetensors file. No step may be under way.
    pub(crate) fn encode(&self) -> Result<Vec<Bytes>> {
        to_safetensors(self.entries()?, self.fitted())
    }

    /// Loads every tensor from a safetensors file, except those whose names match one of `new`.
    pub(crate) fn load(&self, path: &Path, new: &[String]) -> Result<()> {
        let advice = "to start it afresh, name it in --new-weights";
        let refuse = |problem| Error::data(format!("{problem}; {advice}"));
        self.load_file(path, |bytes| self.load_safetensors(bytes, new, refuse))
    }

    /// Like [`load_safetensors`](Self::load_safetensors), but also refuses a tensor that the model lacks.
    pub(crate) fn load_whole(&self, bytes: &[u8], refuse: impl Fn(String) -> Error) -> Result<()> {
        let file = parse(bytes)?;
        self.load_tensors(&file, &[], &refuse)?;
        match file.names().into_iter().filter(|name| !self.has(name)).min() {
            Some(name) => Err(refuse(format!("{name:?} is not part of the model"))),
            None => Ok(()),
        }
    }

    /// Loads the model that a run has saved.
    pub(crate) fn load_trained(&self, path: &Path) -> Result<()> {
        let refuse = |problem| {
            Error::settings(format!("{problem}; give the flags and columns that it was trained with"))
        };
        self.load_file(path, |bytes| self.load_whole(bytes, refuse))
    }

    /// Like [`load`](Self::load), but from bytes. `refuse` makes the error for a tensor that does not fit.
    pub(crate) fn load_safetensors(
        &self,
        bytes: &[u8],
        new: &[String],
        refuse: impl Fn(String) -> Error,
    ) -> Result<()> {
        self.load_tensors(&parse(bytes)?, new, refuse)
    }

    fn load_file(&self, path: &Path, load: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let bytes = fs::read(path).map_err(|cause| Error::file("read", path, cause))?;
        load(&bytes).and_then(|()| self.check_finite()).map_err(|error| error.within(format!("{path:?}")))
    }

    fn load_tensors(
        &self,
        file: &SafeTensors,
        new: &[String],
        refuse: impl Fn(String) -> Error,
    ) -> Result<()> {
        if let Some(unused) = new.iter().find(|one| !self.shapes().any(|(name, _)| name_matches(one, name))) {
            return Err(Error::settings(format!(
                "no tensor of the model matches {unused:?}; check --new-weights"
            )));
        }
        for (name, shape) in self.shapes().filter(|(name, _)| !new.iter().any(|one| name_matches(one, name)))
        {
            let refuse = |problem: String| refuse(format!("{name:?} {problem}"));
            let stored = file.tensor(name).map_err(|_| refuse("is missing".to_owned()))?;
            if !stored.shape().iter().map(|&len| len as i64).eq(shape.iter().copied()) {
                return Err(refuse(format!("has the shape {:?}, and the model {shape:?}", stored.shape())));
            }
            let kind = kind_of(stored.dtype())
                .ok_or_else(|| refuse(format!("is stored as {:?}", stored.dtype())))?;
            self.set(name, &tensor_from_bytes(stored.data(), shape, kind)?)?;
        }
        Ok(())
    }
}

/// Returns whether `pattern` is a tensor's name, or a glob pattern that covers it.
pub(crate) fn name_matches(pattern: &str, name: &str) -> bool {
    pattern == name || Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(name))
}
