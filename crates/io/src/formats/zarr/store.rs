//! A store's listed files, as the storage that zarrs reads from.

use std::collections::BTreeMap;
use std::sync::Mutex;

use epochflow_core::order::Key;
use zarrs::storage::byte_range::ByteRangeIterator;
use zarrs::storage::{MaybeBytesIterator, ReadableStorageTraits, StorageError, StoreKey};

use crate::errors::damaged;
use crate::listing::FileGroup;
use crate::storage::Blob;
use crate::{Error, Result};

/// The fingerprint has the content of about so many chunks.
const SAMPLED_FILES: usize = 16;

pub(super) struct Store {
    files: BTreeMap<String, Blob>,
    /// The last failure to read a file, whose kind zarrs would lose.
    failure: Mutex<Option<Error>>,
}

fn name_of(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or_default()
}

impl Store {
    pub(super) fn new(group: &FileGroup) -> Self {
        let root = group.companions().iter().map(|file| file.directory().len()).min().unwrap_or(0);
        let files = group.companions().iter().map(|file| (file.path[root..].to_owned(), file.blob.clone()));
        Self { files: files.collect(), failure: Mutex::default() }
    }

    /// Returns the path of each array. That of a store which is an array itself is empty.
    pub(super) fn arrays(&self) -> Result<Vec<&str>> {
        let mut arrays = Vec::new();
        for (key, blob) in &self.files {
            let is_array = || -> Result<bool> {
                let metadata: serde_json::Value = serde_json::from_slice(&blob.read(0..blob.len())?)
                    .map_err(|cause| damaged("Zarr", format!("{key:?}: {cause}")))?;
                Ok(metadata["node_type"] != "group")
            };
            if name_of(key) == ".zarray" || (name_of(key) == "zarr.json" && is_array()?) {
                arrays.push(key.rsplit_once('/').map_or("", |(folder, _)| folder));
            }
        }
        arrays.dedup();
        Ok(arrays)
    }

    /// Hashes each file's name and size, and the content of the metadata and of some chunks.
    pub(super) fn fingerprint(&self) -> Result<u64> {
        let own = || {
            self.files
                .iter()
                .filter(|(key, _)| !name_of(key).starts_with('.') || name_of(key).starts_with(".z"))
        };
        let step = own().count().div_ceil(SAMPLED_FILES);
        let mut hash = Key::new(0);
        for (at, (key, blob)) in own().enumerate() {
            let is_sampled = at % step == 0 || [".zarray", ".zattrs", "zarr.json"].contains(&name_of(key));
            hash = hash.named(key).with(if is_sampled { blob.fingerprint()? } else { blob.len() });
        }
        Ok(hash.bits())
    }

    pub(super) fn explain(&self, cause: impl std::fmt::Display) -> Error {
        self.failure.lock().unwrap().take().unwrap_or_else(|| damaged("Zarr", cause))
    }
}

impl ReadableStorageTraits for Store {
    fn get_partial_many<'a>(
        &'a self,
        key: &StoreKey,
        ranges: ByteRangeIterator<'a>,
    ) -> Result<MaybeBytesIterator<'a>, StorageError> {
        let Some(blob) = self.files.get(key.as_str()) else { return Ok(None) };
        match blob.read_many(&ranges.map(|range| range.to_range(blob.len())).collect::<Vec<_>>()) {
            Ok(parts) => Ok(Some(Box::new(parts.into_iter().map(Ok)))),
            Err(error) => Err(StorageError::Other(self.failure.lock().unwrap().insert(error).to_string())),
        }
    }

    fn size_key(&self, key: &StoreKey) -> Result<Option<u64>, StorageError> {
        Ok(self.files.get(key.as_str()).map(Blob::len))
    }

    fn supports_get_partial(&self) -> bool {
        true
    }
}
