//! Objects in S3, Google Cloud Storage and Azure, and files behind HTTP, through `object_store`.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::Error::{NotFound, NotSupported, PermissionDenied};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use super::blob::{Backend, Blob, changed};
use super::client::{Client, LONGEST_BACKOFF, RUNTIME, failure};
use super::download::download;
use super::spill::Spill;
use crate::{Error, Result};

const REQUESTS_AT_ONCE: usize = 8;
/// Ranges with less than this between them are fetched as one.
const GAP_BYTES: u64 = 128 << 10;
/// A request has 30 seconds unless an option says otherwise, so a longer range is fetched in parts.
pub(super) const REQUEST_BYTES: u64 = 8 << 20;

/// The clients of one listing.
pub(crate) struct Stores<'a> {
    options: &'a BTreeMap<String, String>,
    spill: &'a Spill,
    clients: HashMap<String, Client>,
}

/// A file's key, its bytes, and a text that changes when they do.
type FoundObject = (String, Blob, String);

struct Object {
    store: Arc<dyn ObjectStore>,
    metadata: ObjectMeta,
    held: Mutex<Option<Bytes>>,
}

impl<'a> Stores<'a> {
    pub(crate) fn new(options: &'a BTreeMap<String, String>, spill: &'a Spill) -> Self {
        Self { options, spill, clients: HashMap::new() }
    }

    /// Looks up one object. `origin` is a scheme and a bucket or host, and `key` the rest of the URL.
    ///
    /// A key that `may_be_folder` is taken for one if access is denied, since a policy for a folder covers only
    /// the keys below it.
    pub(crate) fn file(
        &mut self,
        origin: &str,
        key: &str,
        may_be_folder: bool,
    ) -> Result<Option<FoundObject>> {
        let url = format!("{origin}/{key}");
        let is_web = origin.starts_with("http");
        // Only a client's own URL keeps a query, such as a signature, and escapes such as `%2F`.
        let (client, path) = match is_web && key.contains(['?', '%']) {
            true => (self.client(&url)?, Path::default()),
            false => (self.client(origin)?, Path::parse(key).map_err(Error::settings)?),
        };
        // A signed URL allows no HEAD.
        let first_byte = || GetOptions::new().with_range(Some(0..1));
        let found = client.look_up(async |store| match is_web {
            true => store.get_opts(&path, first_byte()).await.map(|first| first.meta),
            false => store.head(&path).await,
        });
        let (blob, stamp) = match found {
            Ok(metadata) => Object::open(&client.store, metadata),
            Err(NotFound { .. }) => return Ok(None),
            Err(PermissionDenied { .. }) if may_be_folder => return Ok(None),
            Err(NotSupported { .. }) if is_web => download(&url, self.options, self.spill)?,
            Err(cause) => return Err(failure(cause)),
        };
        Ok(Some((key.to_owned(), blob, stamp)))
    }

    /// Lists all objects below the folder `key`, from however many pages.
    pub(crate) fn list(&mut self, origin: &str, key: &str) -> Result<Vec<FoundObject>> {
        let client = self.client(origin)?;
        let path = Path::parse(key).map_err(Error::settings)?;
        let listed: Vec<_> =
            client.look_up(async |store| store.list(Some(&path)).try_collect().await).map_err(failure)?;
        let found = |metadata: ObjectMeta| {
            let key = metadata.location.to_string();
            let (blob, stamp) = Object::open(&client.store, metadata);
            (key, blob, stamp)
        };
        Ok(listed.into_iter().map(found).collect())
    }

    /// Whether anything is below the folder `key` whose name ends with `ending`.
    pub(crate) fn has(&mut self, origin: &str, key: &str, ending: &str) -> bool {
        let Ok(client) = self.client(origin) else { return false };
        let Ok(path) = Path::parse(key) else { return false };
        let first: Vec<_> =
            RUNTIME.block_on(client.store.list(Some(&path)).take(1000).try_collect()).unwrap_or_default();
        first.iter().any(|metadata: &ObjectMeta| metadata.location.as_ref().ends_with(ending))
    }

    /// Makes a client with no connections yet, for a library that has a runtime of its own.
    #[cfg(feature = "delta")]
    pub(crate) fn new_store(&self, origin: &str) -> Result<Arc<dyn ObjectStore>> {
        Ok(Client::new(origin, self.options)?.store)
    }

    fn client(&mut self, url: &str) -> Result<&Client> {
        if !self.clients.contains_key(url) {
            self.clients.insert(url.to_owned(), Client::new(url, self.options)?);
        }
        Ok(&self.clients[url])
    }
}

fn stamp(metadata: &ObjectMeta) -> String {
    // A listing and a GET may quote the tag differently, and only a listing has fractions of a second.
    let tag = metadata.e_tag.as_deref().map(|tag| tag.trim_start_matches("W/").trim_matches('"').to_owned());
    format!("{} {}", metadata.size, tag.unwrap_or_else(|| metadata.last_modified.timestamp().to_string()))
}

impl Object {
    fn open(store: &Arc<dyn ObjectStore>, metadata: ObjectMeta) -> (Blob, String) {
        let len = metadata.size;
        let stamp = stamp(&metadata);
        (Blob::new(Self { store: store.clone(), metadata, held: Mutex::default() }, len), stamp)
    }

    async fn get(&self, range: Range<u64>) -> Result<Bytes> {
        let path = &self.metadata.location;
        let response = match self.store.get_opts(path, GetOptions::new().with_range(Some(range))).await {
            Ok(response) => response,
            // A range past the end of a shorter object has no error of its own.
            Err(cause) => {
                // After an outage, this request must not begin another long wait.
                let now = tokio::time::timeout(LONGEST_BACKOFF, self.store.head(path)).await;
                let other = matches!(now, Ok(Ok(now)) if now.size != self.metadata.size);
                return Err(if other { changed() } else { failure(cause) });
            }
        };
        if stamp(&response.meta) != stamp(&self.metadata) {
            return Err(changed());
        }
        response.bytes().await.map_err(failure)
    }

    async fn fetch(&self, range: Range<u64>) -> Result<Bytes> {
        let parts = range
            .clone()
            .step_by(REQUEST_BYTES as usize)
            .map(|start| self.get(start..range.end.min(start + REQUEST_BYTES)));
        let mut parts: Vec<_> = stream::iter(parts).buffered(REQUESTS_AT_ONCE).try_collect().await?;
        Ok(if parts.len() == 1 { parts.remove(0) } else { parts.concat().into() })
    }
}

impl Backend for Object {
    fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        if let Some(held) = &*self.held.lock().unwrap() {
            return Ok(ranges
                .iter()
                .map(|range| held.slice(range.start as usize..range.end as usize))
                .collect());
        }
        RUNTIME.block_on(object_store::coalesce_ranges(ranges, |range| self.fetch(range), GAP_BYTES))
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn hold(&self, bytes: Option<Bytes>) {
        *self.held.lock().unwrap() = bytes;
    }
}
