//! The safetensors format, read and written without a second copy of all tensors.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::fs::File;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tch::{Kind, Tensor};

use super::piece::Piece;
use crate::device::{bytes_of, tensor_from_bytes};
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

/// The format allows no longer header.
const HEADER_BYTES: u64 = 100_000_000;

/// A safetensors file whose tensors are read one at a time, so that loading holds no second copy of a model.
pub(in crate::nn) struct Reader<R> {
    source: R,
    header: Metadata,
    /// Where the tensors begin.
    start: u64,
}

impl Reader<File> {
    pub(in crate::nn) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|cause| Error::file("read", path, cause))?;
        Self::new(file).map_err(|error| error.within(format!("{path:?}")))
    }
}

impl<R: Read + Seek> Reader<R> {
    pub(super) fn new(mut source: R) -> Result<Self> {
        let refuse = |cause: &dyn Display| {
            Error::data(format!(
                "is not a whole safetensors file ({cause}); save it with safetensors.torch.save_file"
            ))
        };
        let len = source.seek(SeekFrom::End(0))?;
        source.rewind()?;
        let mut prefix = [0; 8];
        source.read_exact(&mut prefix).map_err(|cause| refuse(&cause))?;
        let header_len = u64::from_le_bytes(prefix);
        if header_len > HEADER_BYTES.min(len - 8) {
            return Err(refuse(&"its header is too long"));
        }
        let mut header = vec![0; header_len as usize];
        source.read_exact(&mut header)?;
        let header: Metadata = serde_json::from_slice(&header).map_err(|cause| refuse(&cause))?;
        let start = 8 + header_len;
        if header.data_len() as u64 != len - start {
            return Err(refuse(&format!(
                "its tensors need {} bytes, and have {}",
                header.data_len(),
                len - start
            )));
        }
        Ok(Self { source, header, start })
    }

    pub(super) fn metadata(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub(in crate::nn) fn shape(&self, name: &str) -> Option<Vec<i64>> {
        Some(self.header.info(name)?.shape.iter().map(|&len| len as i64).collect())
    }

    pub(in crate::nn) fn read(&mut self, name: &str) -> Result<Tensor> {
        self.read_part(name, None)
    }

    /// Reads a tensor, or as a vector only some of its `elements`.
    pub(super) fn read_part(&mut self, name: &str, elements: Option<Range<usize>>) -> Result<Tensor> {
        let (info, mut shape) = self
            .header
            .info(name)
            .zip(self.shape(name))
            .ok_or_else(|| Error::data(format!("{name:?} is missing")))?;
        let (kind, _) = TYPES.iter().find(|(_, known)| *known == info.dtype).ok_or_else(|| {
            Error::data(format!("{name:?} is stored as {:?}; convert it to float32", info.dtype))
        })?;
        let (mut first, mut end) = info.data_offsets;
        if let Some(elements) = elements {
            end = first + elements.end * kind.elt_size_in_bytes();
            first += elements.start * kind.elt_size_in_bytes();
            shape = vec![elements.len() as i64];
        }
        let mut bytes = vec![0; end - first];
        self.source.seek(SeekFrom::Start(self.start + first as u64))?;
        self.source.read_exact(&mut bytes)?;
        tensor_from_bytes(&bytes, &shape, *kind)
    }
}

/// A tensor for a safetensors file. Its bytes are in pieces, so that saving need not copy them again.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) kind: Kind,
    pub(crate) shape: Vec<i64>,
    pub(crate) pieces: Vec<Piece>,
}

impl Entry {
    /// Copies a tensor from any device. It refuses a type that the format lacks.
    pub(crate) fn copy_of(tensor: &Tensor) -> Result<Self> {
        let kind = tensor.f_kind()?;
        if !TYPES.iter().any(|(known, _)| *known == kind) {
            return Err(Error::user(format!(
                "a tensor of {kind:?} cannot be saved; convert it to a real type"
            )));
        }
        Ok(Self { kind, shape: tensor.size(), pieces: vec![bytes_of(&tensor.f_detach()?)?.into()] })
    }

    /// Returns a copy on the CPU.
    pub(crate) fn to_tensor(&self) -> Result<Tensor> {
        tensor_from_bytes(&Piece::concat(&self.pieces)?, &self.shape, self.kind)
    }
}

/// Returns all of a file's tensors, each in one piece.
pub(crate) fn from_safetensors(file: &[u8]) -> Result<BTreeMap<String, Entry>> {
    let mut reader = Reader::new(Cursor::new(file))?;
    let names = reader.names();
    let entry = |name: String| Entry::copy_of(&reader.read(&name)?).map(|entry| (name, entry));
    names.into_iter().map(entry).collect()
}

/// Returns the pieces of the file, in order.
pub(crate) fn to_safetensors(
    entries: BTreeMap<String, Entry>,
    metadata: Option<HashMap<String, String>>,
) -> Result<Vec<Piece>> {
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
        end += own.iter().map(Piece::len).sum::<usize>();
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
    let metadata = Metadata::new(metadata, infos).map_err(Error::user)?;
    let mut header = serde_json::to_value(metadata).map_err(Error::user)?;
    // The metadata is a hash map, and equal weights must give equal bytes.
    header.get_mut("__metadata__").into_iter().for_each(serde_json::Value::sort_all_objects);
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    pieces.insert(0, [&(header.len() as u64).to_le_bytes()[..], &header].concat().into());
    Ok(pieces)
}
