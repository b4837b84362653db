//! Weights as safetensors, under the names and shapes that PyTorch's `state_dict` has.

use std::collections::BTreeMap;
use std::fs;

use std::path::Path;

use glob::Pattern;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tch::{Kind, Tensor};

use super::Weights;
use crate::device::{bytes_of, tensor_from_bytes};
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
        whole_file::write(path.as_ref(), &to_safetensors(&self.tensors()?)?, Synced::Now)
    }

    /// Takes every tensor from a safetensors file, but those whose names match one of `new`.
    pub(crate) fn load(&self, path: &Path, new: &[String]) -> Result<()> {
        let bytes = fs::read(path).map_err(|cause| Error::file("read", path, cause))?;
        let advice = "to start it afresh, name it in --new-weights";
        let refuse = |problem| Error::data(format!("{problem}; {advice}"));
        self.load_safetensors(&bytes, new, refuse)
            .and_then(|()| self.check_finite())
            .map_err(|error| error.within(format!("{path:?}")))
    }

    /// `refuse` makes the error for a tensor that does not fit.
    pub(crate) fn load_safetensors(
        &self,
        bytes: &[u8],
        new: &[String],
        refuse: impl Fn(String) -> Error,
    ) -> Result<()> {
        let file = SafeTensors::deserialize(bytes).map_err(|cause| {
            Error::data(format!(
                "is not a whole safetensors file ({cause}); save it with safetensors.torch.save_file"
            ))
        })?;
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

pub(crate) fn to_safetensors(tensors: &BTreeMap<String, Tensor>) -> Result<Vec<u8>> {
    let mut stored = Vec::new();
    for (name, tensor) in tensors {
        let found = TYPES.iter().find(|(kind, _)| *kind == tensor.kind());
        let (_, dtype) =
            found.ok_or_else(|| Error::user(format!("cannot save {name:?}, a {:?}", tensor.kind())))?;
        let shape: Vec<_> = tensor.size().into_iter().map(|len| len as usize).collect();
        stored.push((name, *dtype, shape, bytes_of(tensor)?));
    }
    let views = stored.iter().map(|(name, dtype, shape, bytes)| {
        Ok((name, TensorView::new(*dtype, shape.clone(), bytes).map_err(Error::user)?))
    });
    safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None).map_err(Error::user)
}

/// Whether `pattern` is a tensor's name, or a glob pattern that covers it.
pub(crate) fn name_matches(pattern: &str, name: &str) -> bool {
    pattern == name || Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(name))
}
