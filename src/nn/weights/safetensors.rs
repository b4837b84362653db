//! The safetensors format, written without copying the tensors again.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bytes::Bytes;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use tch::Kind;

use crate::data::Fitted;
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

/// Returns libtorch's name for a stored type, if it is one that we read.
pub(super) fn kind_of(dtype: Dtype) -> Option<Kind> {
    TYPES.iter().find(|(_, known)| *known == dtype).map(|(kind, _)| *kind)
}

pub(super) fn parse(bytes: &[u8]) -> Result<SafeTensors<'_>> {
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

/// Returns the pieces of the file, in order.
pub(crate) fn to_safetensors(entries: BTreeMap<String, Entry>, fitted: &Fitted) -> Result<Vec<Bytes>> {
    // The widest types come first, which aligns them all.
    let mut entries: Vec<_> = entries.into_iter().collect();
    entries.sort_by_key(|(_, entry)| Reverse(entry.kind.elt_size_in_bytes()));
    let mut infos = Vec::new();
    let mut pieces = Vec::new();
    let mut end = 0;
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
