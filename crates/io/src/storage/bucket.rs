//! A folder in an object store that files are copied to and from.

use std::collections::BTreeMap;
use std::io::{Read, Write};

use futures_util::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::client::{Client, LONGEST_BACKOFF, RUNTIME, failure};
use super::remote::REQUEST_BYTES;
use crate::{Error, Result};

pub struct Bucket {
    client: Client,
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
            client: Client::new(&format!("{scheme}://{bucket}"), &BTreeMap::new())?,
            folder: Path::parse(folder).map_err(Error::settings)?,
        })
    }

    /// Returns each object's name below the folder, and its size.
    pub fn list(&self) -> Result<BTreeMap<String, u64>> {
        let all =
            self.client.look_up(async |store| store.list(Some(&self.folder)).try_collect::<Vec<_>>().await);
        let all = all.map_err(failure)?;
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
            return RUNTIME.block_on(self.client.store.put(&path, part.into())).map(drop).map_err(failure);
        }
        RUNTIME.block_on(async {
            let mut upload = self.client.store.put_multipart(&path).await.map_err(failure)?;
            let mut send = async || {
                while !part.is_empty() {
                    upload.put_part(std::mem::replace(&mut part, next()?).into()).await.map_err(failure)?;
                }
                upload.complete().await.map(drop).map_err(failure)
            };
            let sent = send().await;
            if sent.is_err() {
                // The store would keep the parts, but may be away.
                let _ = tokio::time::timeout(LONGEST_BACKOFF, upload.abort()).await;
            }
            sent
        })
    }

    pub fn get(&self, name: &str, len: u64, mut target: impl Write) -> Result<()> {
        for start in (0..len).step_by(REQUEST_BYTES as usize) {
            let part = RUNTIME.block_on(
                self.client.store.get_range(&self.path(name), start..len.min(start + REQUEST_BYTES)),
            );
            target.write_all(&part.map_err(failure)?)?;
        }
        Ok(())
    }

    /// Returns a small object, or `None` if it is not there.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match RUNTIME.block_on(async { self.client.store.get(&self.path(name)).await?.bytes().await }) {
            Ok(bytes) => Ok(Some(bytes.into())),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(cause) => Err(failure(cause)),
        }
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        match RUNTIME.block_on(self.client.store.delete(&self.path(name))) {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(cause) => Err(failure(cause)),
        }
    }

    fn path(&self, name: &str) -> Path {
        self.folder.parts().chain(name.split('/').map(Into::into)).collect()
    }
}
