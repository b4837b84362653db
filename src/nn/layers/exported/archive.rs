//! The zip file that `torch.export.save` writes. Its pickled parts are never read.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::Path;

use epochflow_io::storage::open_zip;
use tch::{Kind, Tensor};
use zip::{CompressionMethod, ZipArchive};

use super::schema::{Payload, Payloads, STRIDED, Size, damaged, from_json};
use crate::device::{LIBTORCH_VERSION, tensor_from_bytes};
use crate::{Error, Result};

const GRAPH: &str = "models/model.json";
/// A view may repeat its storage's elements, as `expand` does, up to this size.
const MOST_EXPANDED: i64 = 1 << 28;

pub(super) struct Archive<R> {
    zip: ZipArchive<R>,
    /// The one folder that holds everything, with its slash.
    root: String,
}

/// The two folders of tensors.
#[derive(Clone, Copy)]
pub(super) enum Store {
    Weights,
    Constants,
}

/// Where a tensor's values are in an archive. Tied tensors have equal places.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct StoredTensor {
    entry: String,
    pub(super) kind: Kind,
    pub(super) shape: Vec<i64>,
    strides: Vec<i64>,
    offset: i64,
    pub(super) requires_grad: bool,
}

/// Returns whether `path` is a file from `torch.export.save`.
pub(in crate::nn) fn is_exported(path: &Path) -> bool {
    Archive::open(path).is_ok()
}

impl Archive<BufReader<File>> {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|cause| Error::file("read", path, cause))?;
        Self::new(BufReader::new(file)).map_err(|error| error.within(format!("{path:?}")))
    }
}

impl<R: Read + Seek> Archive<R> {
    pub(super) fn new(source: R) -> Result<Self> {
        let zip = open_zip(source).map_err(damaged)?;
        let names: Vec<_> = zip.file_names().flatten().map(String::from).collect();
        let has = |end: &str| names.iter().any(|name| name.ends_with(end));
        let advice = match names.iter().find_map(|name| name.strip_suffix(GRAPH)) {
            Some(root) => return Ok(Self { root: root.to_owned(), zip }),
            None if has("/constants.pkl") => "it is TorchScript; load it with nn::TorchScript".to_owned(),
            None if has("/data.pkl") => {
                "it is a pickle from torch.save; save a program with torch.export.save, or use `epochflow import`".to_owned()
            }
            None => format!("it has no {GRAPH}; save it with torch.export.save of torch {LIBTORCH_VERSION}"),
        };
        Err(Error::data(advice))
    }

    pub(super) fn graph(&mut self) -> Result<Vec<u8>> {
        if self.read("byteorder")? != b"little" {
            return Err(Error::data("it comes from a big-endian machine; export it on this one"));
        }
        self.read(GRAPH)
    }

    pub(super) fn payloads(&mut self, store: Store) -> Result<Payloads> {
        from_json(&self.read(&format!("data/{0}/model_{0}_config.json", store.folder()))?)
    }

    pub(super) fn has(&self, stored: &StoredTensor) -> bool {
        self.zip.index_for_name(&format!("{}{}", self.root, stored.entry)).is_some()
    }

    /// Returns a contiguous tensor that has memory of its own.
    pub(super) fn tensor(&mut self, stored: &StoredTensor) -> Result<Tensor> {
        let StoredTensor { entry, kind, shape, strides, offset, .. } = stored;
        let bytes = self.read(entry)?;
        let len = (bytes.len() / kind.elt_size_in_bytes()) as i64;
        let elements = shape.iter().try_fold(1_i64, |product, &size| product.checked_mul(size));
        if elements.is_none_or(|elements| elements > len.max(MOST_EXPANDED)) {
            return Err(damaged(format!("{entry} is too short for {shape:?}")));
        }
        let view = tensor_from_bytes(&bytes, &[len], *kind)
            .and_then(|storage| Ok(storage.f_as_strided(&shape[..], &strides[..], *offset)?))
            .map_err(|cause| damaged(cause.within(entry)))?;
        if view.is_contiguous() && elements == Some(len) {
            return Ok(view.f_detach()?);
        }
        let mut own = Tensor::f_empty(&shape[..], (*kind, view.device()))?;
        own.f_copy_(&view)?;
        Ok(own)
    }

    /// Reads an entry and checks its CRC. A compressed one is refused, so that no entry is larger than the file.
    fn read(&mut self, name: &str) -> Result<Vec<u8>> {
        let in_entry = |cause: &dyn std::fmt::Display| damaged(format!("{name}: {cause}"));
        let mut entry =
            self.zip.by_name(&format!("{}{name}", self.root)).map_err(|cause| in_entry(&cause))?;
        if entry.compression() != CompressionMethod::Stored {
            return Err(in_entry(&"it is compressed"));
        }
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).map_err(|cause| in_entry(&cause))?;
        Ok(bytes)
    }
}

impl Store {
    fn folder(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::Constants => "constants",
        }
    }

    pub(super) fn stored_tensor(self, payloads: &Payloads, name: &str) -> Result<StoredTensor> {
        let Payload { path_name, use_pickle, tensor_meta } =
            payloads.config.get(name).ok_or_else(|| damaged(format!("it lacks the tensor {name:?}")))?;
        let Some(meta) = tensor_meta.as_ref().filter(|meta| !use_pickle && meta.layout == STRIDED) else {
            return Err(Error::data(format!(
                "{name:?} is pickled or sparse, as quantised tensors and other subclasses are; export plain tensors"
            )));
        };
        let fixed = |size: &Size| match size {
            Size::Fixed(size @ 0..) => Ok(*size),
            _ => Err(damaged(format!("{name:?} has no fixed shape"))),
        };
        Ok(StoredTensor {
            entry: format!("data/{}/{path_name}", self.folder()),
            kind: meta.dtype.kind()?,
            shape: meta.sizes.iter().map(fixed).collect::<Result<_>>()?,
            strides: meta.strides.iter().map(fixed).collect::<Result<_>>()?,
            offset: fixed(&meta.storage_offset)?,
            requires_grad: meta.requires_grad,
        })
    }
}
