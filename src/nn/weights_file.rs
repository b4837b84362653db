//! Weights as safetensors, under the names and shapes that PyTorch's `state_dict` has.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;

use std::path::Path;

use bytes::Bytes;
use glob::Pattern;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use tch::Kind;

use super::Weights;
use crate::data::Fitted;
use crate::device::tensor_from_bytes;
use crate::whole_file::{self, Synced};
use crate::{Error, Result};

const TYPES: [(Kind, Dtype); 10] = [
    (Kind::Float, Dtype::F32),
    (Kind::Double, Dtype::F64),
    (Kind::Half, Dtype::F16),
    (Kind::BFloat16, Dtype::BF16),
    (Kind::Int64, Dtype::I64),
    (Kind::Int, Dtype::I32),
    (Kind::Int16, Dtype::I16),
    (Kind::Int8, Dtype::I8),
    (Kind::Uint8, Dtype::U8),
    (Kind::Bool, Dtype::BOOL),
];

impl Weights {
    /// Writes a safetensors file, whole or not at all. Equal weights give equal bytes.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_finished()?;
        whole_file::write(path.as_ref(), &self.encode()?.concat(), Synced::Now)
    }

    /// A copy as a safetensors file, in pieces. No step may be under way.
    pub(crate) fn encode(&self) -> Result<Vec<Bytes>> {
        to_safetensors(self.entries()?, self.fitted())
    }

    /// Takes every tensor from a safetensors file, but those whose names match one of `new`.
    pub(crate) fn load(&self, path: &Path, new: &[String]) -> Result<()> {
        let advice = "to start it afresh, name it in --new-weights";
        let refuse = |problem| Error::data(format!("{problem}; {advice}"));
        self.load_file(path, |bytes| self.load_safetensors(bytes, new, refuse))
    }

    /// Like [`load_safetensors`](Self::load_safetensors), but a tensor that the model lacks does not fit either.
    pub(crate) fn load_whole(&self, bytes: &[u8], refuse: impl Fn(String) -> Error) -> Result<()> {
        let file = parse(bytes)?;
        self.take_from(&file, &[], &refuse)?;
        match file.names().into_iter().filter(|name| !self.has(name)).min() {
            Some(name) => Err(refuse(format!("{name:?} is not part of the model"))),
            None => Ok(()),
        }
    }

    /// The model that a run has saved.
    pub(crate) fn load_trained(&self, path: &Path) -> Result<()> {
        let refuse = |problem| {
            Error::settings(format!("{problem}; give the flags and columns that it was trained with"))
        };
        self.load_file(path, |bytes| self.load_whole(bytes, refuse))
    }

    /// `refuse` makes the error for a tensor that does not fit.
    pub(crate) fn load_safetensors(
        &self,
        bytes: &[u8],
        new: &[String],
        refuse: impl Fn(String) -> Error,
    ) -> Result<()> {
        self.take_from(&parse(bytes)?, new, refuse)
    }

    fn load_file(&self, path: &Path, load: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let bytes = fs::read(path).map_err(|cause| Error::file("read", path, cause))?;
        load(&bytes).and_then(|()| self.check_finite()).map_err(|error| error.within(format!("{path:?}")))
    }

    fn take_from(&self, file: &SafeTensors, new: &[String], refuse: impl Fn(String) -> Error) -> Result<()> {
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
            let found = TYPES.iter().find(|(_, dtype)| *dtype == stored.dtype());
            let (kind, _) = found.ok_or_else(|| refuse(format!("is stored as {:?}", stored.dtype())))?;
            self.set(name, &tensor_from_bytes(stored.data(), shape, *kind)?)?;
        }
        Ok(())
    }
}

fn parse(bytes: &[u8]) -> Result<SafeTensors<'_>> {
    SafeTensors::deserialize(bytes).map_err(|cause| {
        Error::data(format!(
            "is not a whole safetensors file ({cause}); save it with safetensors.torch.save_file"
        ))
    })
}

/// A tensor for a safetensors file. Its bytes are in pieces, so that saving need not copy them again.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) kind: Kind,
    pub(crate) shape: Vec<i64>,
    pub(crate) pieces: Vec<Bytes>,
}

/// The pieces of the file, in order.
pub(crate) fn to_safetensors(entries: BTreeMap<String, Entry>, fitted: &Fitted) -> Result<Vec<Bytes>> {
    // The widest types come first, which aligns them all.
    let mut entries: Vec<_> = entries.into_iter().collect();
    entries.sort_by_key(|(_, entry)| Reverse(entry.kind.elt_size_in_bytes()));
    let (mut infos, mut pieces, mut end) = (Vec::new(), Vec::new(), 0);
    for (name, Entry { kind, shape, pieces: own }) in entries {
        let found = TYPES.iter().find(|(known, _)| *known == kind);
        let (_, dtype) = *found.ok_or_else(|| Error::user(format!("cannot save {name:?}, a {kind:?}")))?;
        let start = end;
        end += own.iter().map(Bytes::len).sum::<usize>();
        infos.push((
            name,
            TensorInfo {
                dtype,
                shape: shape.into_iter().map(|len| len as usize).collect(),
                data_offsets: (start, end),
            },
        ));
        pieces.extend(own);
    }
    let metadata = Metadata::new(fitted.metadata()?, infos).map_err(Error::user)?;
    let mut header = serde_json::to_vec(&metadata).map_err(Error::user)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    pieces.insert(0, [&(header.len() as u64).to_le_bytes()[..], &header].concat().into());
    Ok(pieces)
}

/// Whether `pattern` is a tensor's name, or a glob pattern that covers it.
pub(crate) fn name_matches(pattern: &str, name: &str) -> bool {
    pattern == name || Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(name))
}
