//! Objects in S3, Google Cloud Storage and Azure, and files behind HTTP, through `object_store`.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use bytes::Bytes;
use epochflow_core::ErrorKind;
use epochflow_core::error::without_secrets;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::http::HttpBuilder;
use object_store::path::Path;
use object_store::{BackoffConfig, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::runtime::{Builder, Runtime};

use super::blob::{Backend, Blob, changed};
use super::spill::Spill;
use crate::{Error, Result};

const REQUESTS_AT_ONCE: usize = 8;
/// Ranges with less than this between them are fetched as one.
const GAP_BYTES: u64 = 128 << 10;
/// A request has 30 seconds unless an option says otherwise, so a longer range is fetched in parts.
pub(super) const REQUEST_BYTES: u64 = 8 << 20;

pub(super) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    // It fails only if the program has chosen a provider already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, and builds minutes sooner")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Builder::new_multi_thread()
        .worker_threads(2)
        .thread_name("objects")
        .enable_all()
        .build()
        .expect("threads can start")
});

/// The clients of one listing.
pub(crate) struct Stores<'a> {
    options: &'a BTreeMap<String, String>,
    spill: &'a Spill,
    by_origin: HashMap<String, Arc<dyn ObjectStore>>,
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
        Self { options, spill, by_origin: HashMap::new() }
    }

    /// Looks up one object. `origin` is a scheme and a bucket or host, and `key` the rest of the URL.
    pub(crate) fn file(&mut self, origin: &str, key: &str) -> Result<Option<FoundObject>> {
        let found = if origin.starts_with("http") {
            // Only the store's own URL keeps a query, such as a signature.
            let (store, path) = match key.contains('?') {
                true => (self.store(&format!("{origin}/{key}"))?, Path::default()),
                false => (self.store(origin)?, Path::from_url_path(key).map_err(Error::settings)?),
            };
            self.probe(store, &path)
        } else {
            let store = self.store(origin)?;
            let path = Path::parse(key).map_err(Error::settings)?;
            RUNTIME.block_on(store.head(&path)).map(|metadata| Ok(Object::found(&store, metadata)))
        };
        match found {
            Ok(found) => found.map(|(_, blob, stamp)| Some((key.to_owned(), blob, stamp))),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(cause) => Err(failure(cause)),
        }
    }

    /// Lists all objects below the folder `key`, from however many pages.
    pub(crate) fn list(&mut self, origin: &str, key: &str) -> Result<Vec<FoundObject>> {
        let store = self.store(origin)?;
        let path = Path::parse(key).map_err(Error::settings)?;
        let listed: Vec<_> = RUNTIME.block_on(store.list(Some(&path)).try_collect()).map_err(failure)?;
        Ok(listed.into_iter().map(|metadata| Object::found(&store, metadata)).collect())
    }

    /// Whether anything is below the folder `key` whose name ends with `ending`.
    pub(crate) fn has(&mut self, origin: &str, key: &str, ending: &str) -> bool {
        let Ok(store) = self.store(origin) else { return false };
        let Ok(path) = Path::parse(key) else { return false };
        let first: Vec<_> =
            RUNTIME.block_on(store.list(Some(&path)).take(1000).try_collect()).unwrap_or_default();
        first.iter().any(|metadata: &ObjectMeta| metadata.location.as_ref().ends_with(ending))
    }

    /// Looks up a file with a ranged GET, since a signed URL allows no HEAD. From a server without ranges,
    /// the file is downloaded once.
    fn probe(&self, store: Arc<dyn ObjectStore>, path: &Path) -> object_store::Result<Result<FoundObject>> {
        match RUNTIME.block_on(store.get_opts(path, GetOptions::new().with_range(Some(0..1)))) {
            Ok(first) => Ok(Ok(Object::found(&store, first.meta))),
            Err(object_store::Error::NotSupported { .. }) => {
                let whole = RUNTIME.block_on(store.get(path))?;
                let stamp = stamp(&whole.meta);
                let download = Download { parts: whole.into_stream(), part: Bytes::new() };
                Ok(self.spill.keep(download).map(|blob| (String::new(), blob, stamp)))
            }
            Err(cause) => Err(cause),
        }
    }

    fn store(&mut self, url: &str) -> Result<Arc<dyn ObjectStore>> {
        if !self.by_origin.contains_key(url) {
            self.by_origin.insert(url.to_owned(), connect(url, self.options)?);
        }
        Ok(self.by_origin[url].clone())
    }
}

pub(super) fn connect(url: &str, options: &BTreeMap<String, String>) -> Result<Arc<dyn ObjectStore>> {
    LazyLock::force(&RUNTIME);
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(5), ..BackoffConfig::default() };
    let retry = RetryConfig { backoff, max_retries: 10, retry_timeout: Duration::from_secs(120) };
    let unusable = |cause| Error::settings(format!("{cause}; check the URL and the store's settings"));
    // Only an address that the user has spelled with `http://` is reached without TLS.
    let options =
        [("allow_http", "true")].into_iter().chain(options.iter().map(|(key, value)| (&key[..], &value[..])));
    macro_rules! build {
        ($builder:expr) => {{
            let mut builder = $builder.with_url(url).with_retry(retry);
            for (key, value) in options {
                builder = builder.with_config(key.parse().map_err(unusable)?, value);
            }
            Arc::new(builder.build().map_err(unusable)?)
        }};
    }
    Ok(match url.split_once("://").map_or("", |(scheme, _)| scheme) {
        "s3" | "s3a" => build!(AmazonS3Builder::from_env()),
        "gs" => build!(GoogleCloudStorageBuilder::from_env()),
        "az" | "azure" | "abfs" | "abfss" | "adl" => build!(MicrosoftAzureBuilder::from_env()),
        "http" | "https" => build!(HttpBuilder::new()),
        other => {
            return Err(Error::settings(format!(
                "{other}:// cannot be read; use s3://, gs://, az://, https:// or a mounted path"
            )));
        }
    })
}

fn stamp(metadata: &ObjectMeta) -> String {
    // A listing and a GET may quote the tag differently, and only a listing has fractions of a second.
    let tag = metadata.e_tag.as_deref().map(|tag| tag.trim_start_matches("W/").trim_matches('"').to_owned());
    format!("{} {}", metadata.size, tag.unwrap_or_else(|| metadata.last_modified.timestamp().to_string()))
}

pub(super) fn failure(cause: object_store::Error) -> Error {
    use object_store::Error::*;
    let text = without_secrets(&cause.to_string());
    match cause {
        NotFound { .. } => Error::data(format!("it is not there ({text}); check the path")),
        Precondition { .. } => changed(),
        _ if matches!(cause, PermissionDenied { .. } | Unauthenticated { .. })
            || text.contains("403 Forbidden")
            || text.contains("401 Unauthorized") =>
        {
            Error::settings(format!("access is denied ({text}); check the credentials in the environment"))
        }
        _ if text.contains("404 Not Found") => {
            Error::data(format!("it is not there ({text}); check the bucket"))
        }
        _ => Error::new(
            ErrorKind::Io,
            format!("the store failed ({text}); check its address, its region and the network"),
        ),
    }
}

impl Object {
    fn found(store: &Arc<dyn ObjectStore>, metadata: ObjectMeta) -> FoundObject {
        let key = metadata.location.to_string();
        let len = metadata.size;
        let stamp = stamp(&metadata);
        (key, Blob::new(Self { store: store.clone(), metadata, held: Mutex::default() }, len), stamp)
    }

    async fn get(&self, range: Range<u64>) -> Result<Bytes> {
        let path = &self.metadata.location;
        let response = match self.store.get_opts(path, GetOptions::new().with_range(Some(range))).await {
            Ok(response) => response,
            // A range past the end of a shorter object has no error of its own.
            Err(cause) => {
                let other = self.store.head(path).await.is_ok_and(|now| now.size != self.metadata.size);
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

struct Download {
    parts: stream::BoxStream<'static, object_store::Result<Bytes>>,
    part: Bytes,
}

impl std::io::Read for Download {
    fn read(&mut self, target: &mut [u8]) -> std::io::Result<usize> {
        while self.part.is_empty() {
            let Some(part) = RUNTIME.block_on(self.parts.next()) else { return Ok(0) };
            self.part = part.map_err(|cause| std::io::Error::other(failure(cause)))?;
        }
        let len = self.part.len().min(target.len());
        target[..len].copy_from_slice(&self.part.split_to(len));
        Ok(len)
    }
}
