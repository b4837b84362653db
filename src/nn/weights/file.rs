//! Saves and loads weights, under the names and shapes that PyTorch's `state_dict` has.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use bytes::Bytes;
use glob::Pattern;
use safetensors::SafeTensors;
use serde::Deserialize;

use super::handle::Weights;
use super::safetensors::{kind_of, parse, to_safetensors};
use crate::device::tensor_from_bytes;
use crate::whole_file::{self, Synced};
use crate::{Error, Result};

impl Weights {
    /// Writes a safetensors file, whole or not at all. Equal weights give equal bytes.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_finished()?;
        let pieces = self.encode()?;
        whole_file::write_with(path.as_ref(), Synced::Now, |file| {
            pieces.iter().try_for_each(|piece| file.write_all(piece))
        })
    }

    /// Returns a copy of the weights as the pieces of a safetensors file. No step may be under way.
    pub(crate) fn encode(&self) -> Result<Vec<Bytes>> {
        to_safetensors(self.entries()?, self.fitted())
    }

    /// Loads every tensor from a safetensors file, or from the shards of an index, except those whose names match one of `new`.
    pub(crate) fn load(&self, path: &Path, new: &[String]) -> Result<()> {
        let advice = "to start it afresh, name it in --new-weights";
        let refuse = |problem| Error::data(format!("{problem}; {advice}"));
        if !path.as_os_str().as_encoded_bytes().ends_with(b".index.json") {
            return self.load_file(path, |bytes| self.load_safetensors(bytes, new, refuse));
        }
        self.load_file(path, |bytes| {
            let mut missing = self.wanted(new)?;
            for shard in shards(bytes)? {
                let shard = path.with_file_name(shard);
                let bytes = fs::read(&shard).map_err(|cause| Error::file("read", &shard, cause))?;
                let loaded = parse(&bytes).and_then(|file| self.load_present(&file, missing, refuse));
                missing = loaded.map_err(|error| error.within(format!("{shard:?}")))?;
            }
            none_missing(&missing, refuse)
        })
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
        none_missing(&self.load_present(file, self.wanted(new)?, &refuse)?, &refuse)
    }

    fn wanted(&self, new: &[String]) -> Result<Vec<Named<'_>>> {
        if let Some(unused) = new.iter().find(|one| !self.shapes().any(|(name, _)| name_matches(one, name))) {
            return Err(Error::settings(format!(
                "no tensor of the model matches {unused:?}; check --new-weights"
            )));
        }
        Ok(self.shapes().filter(|(name, _)| !new.iter().any(|one| name_matches(one, name))).collect())
    }

    /// Loads those of the `wanted` tensors that are in the file, and returns the others.
    fn load_present<'a>(
        &self,
        file: &SafeTensors,
        wanted: Vec<Named<'a>>,
        refuse: impl Fn(String) -> Error,
    ) -> Result<Vec<Named<'a>>> {
        let mut missing = Vec::new();
        for (name, shape) in wanted {
            let refuse = |problem: String| refuse(format!("{name:?} {problem}"));
            // safetensors' `save_model` keeps only one name of a tied tensor.
            let aliases = self.0.declared.aliases.iter().filter(|(_, original)| original == name);
            let mut names = [name].into_iter().chain(aliases.map(|(alias, _)| &alias[..]));
            let Some(stored) = names.find_map(|name| file.tensor(name).ok()) else {
                missing.push((name, shape));
                continue;
            };
            if !stored.shape().iter().map(|&len| len as i64).eq(shape.iter().copied()) {
                return Err(refuse(format!("has the shape {:?}, and the model {shape:?}", stored.shape())));
            }
            let kind = kind_of(stored.dtype())
                .ok_or_else(|| refuse(format!("is stored as {:?}", stored.dtype())))?;
            self.set(name, &tensor_from_bytes(stored.data(), shape, kind)?)?;
        }
        Ok(missing)
    }
}

/// A tensor's name and shape.
type Named<'a> = (&'a str, &'a [i64]);

fn none_missing(missing: &[Named], refuse: impl Fn(String) -> Error) -> Result<()> {
    missing.first().map_or(Ok(()), |(name, _)| Err(refuse(format!("{name:?} is missing"))))
}

/// Returns the files that the index of a sharded checkpoint names. They lie beside it.
fn shards(index: &[u8]) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Index { weight_map } = serde_json::from_slice(index).map_err(|cause| {
        Error::data(format!(
            "is not the index of a sharded checkpoint ({cause}); give model.safetensors.index.json"
        ))
    })?;
    match weight_map.values().find(|shard| shard.contains('/')) {
        Some(shard) => {
            Err(Error::data(format!("names {shard:?}, which is in another folder; put the shards beside it")))
        }
        None => Ok(weight_map.into_values().collect()),
    }
}

/// Returns whether `pattern` is a tensor's name, or a glob pattern that covers it.
pub(crate) fn name_matches(pattern: &str, name: &str) -> bool {
    pattern == name || Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(name))
}
