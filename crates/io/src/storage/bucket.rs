//! A folder in an object store that files are copied to and from.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::sync::Arc;

use futures_util::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

use super::remote::{REQUEST_BYTES, RUNTIME, connect, failure};
use crate::{Error, Result};

pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    folder: Path,
}

impl Bucket {
    /// Opens the folder at `url`, with the credentials in the environment.
    pub fn open(url: &str) -> Result<Self> {
        let wrong = || {
            Error::settings(
                "write it as s3://BUCKET/FOLDER, gs://… or az://…; for a shared disk, put --out there",
            )
        };
        let (scheme, rest) =
            url.split_once("://").filter(|(scheme, _)| !scheme.starts_with("http")).ok_or_else(wrong)?;
        let (bucket, folder) = rest.split_once('/').unwrap_or((rest, ""));
        Ok(Self {
            store: connect(&format!("{scheme}://{bucket}"), &BTreeMap::new())?,
            folder: Path::parse(folder).map_err(Error::settings)?,
        })
    }

    /// Returns each object's name below the folder, and its size.
    pub fn list(&self) -> Result<BTreeMap<String, u64>> {
        let all: Vec<_> =
            RUNTIME.block_on(self.store.list(Some(&self.folder)).try_collect()).map_err(failure)?;
        let named = all.iter().filter_map(|object| {
            let parts: Vec<_> =
                object.location.prefix_match(&self.folder)?.map(|part| part.as_ref().to_owned()).collect();
            Some((parts.join("/"), object.size))
        });
        Ok(named.collect())
    }

    /// Uploads an object, which appears whole or not at all.
    pub fn put(&self, name: &str, mut content: impl Read) -> Result<()> {
        let mut next = || {
            let mut part = Vec::new();
            content.by_ref().take(2 * REQUEST_BYTES).read_to_end(&mut part).map(|_| part)
        };
        let mut part = next()?;
        let path = self.path(name);
        if (part.len() as u64) < 2 * REQUEST_BYTES {
            return RUNTIME.block_on(self.store.put(&path, part.into())).map(drop).map_err(failure);
        }
        RUNTIME.block_on(async {
            let mut upload = self.store.put_multipart(&path).await.map_err(failure)?;
            while !part.is_empty() {
                if let Err(cause) = upload.put_part(std::mem::replace(&mut part, next()?).into()).await {
                    let _ = upload.abort().await;
                    return Err(failure(cause));
                }
            }
            upload.complete().await.map(drop).map_err(failure)
        })
    }

    pub fn get(&self, name: &str, len: u64, mut target: impl Write) -> Result<()> {
        for start in (0..len).step_by(REQUEST_BYTES as usize) {
            let part = RUNTIME
                .block_on(self.store.get_range(&self.path(name), start..len.min(start + REQUEST_BYTES)));
            target.write_all(&part.map_err(failure)?)?;
        }
        Ok(())
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        match RUNTIME.block_on(self.store.delete(&self.path(name))) {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(cause) => Err(failure(cause)),
        }
    }

    fn path(&self, name: &str) -> Path {
        self.folder.parts().chain(name.split('/').map(Into::into)).collect()
    }
}
