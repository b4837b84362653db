//! A client of one store, how long it retries, and what its errors mean.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use epochflow_core::ErrorKind;
use epochflow_core::error::without_secrets;
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::http::HttpBuilder;
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};
use tokio::runtime::{Builder, Runtime};

use super::blob::changed;
use crate::{Error, Result};

/// A store that has answered once is waited for this long.
pub(super) const LONGEST_OUTAGE: Duration = Duration::from_secs(120);
/// One that has never answered more likely has a wrong address.
const FIRST_CONTACT: Duration = Duration::from_secs(3);
pub(super) const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// The paths at which the hosts of AWS, Google and Azure hand out credentials.
const METADATA_SERVICES: [&str; 3] = ["/latest/api/token", "/computeMetadata/", "/metadata/identity/"];

/// The schemes and hosts that have answered this process.
static ANSWERED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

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

pub(super) struct Client {
    pub(super) store: Arc<dyn ObjectStore>,
    url: String,
    options: BTreeMap<String, String>,
}

impl Client {
    pub(super) fn new(url: &str, options: &BTreeMap<String, String>) -> Result<Self> {
        let store = build(url, options, LONGEST_OUTAGE)?;
        Ok(Self { store, url: url.to_owned(), options: options.clone() })
    }

    /// Makes a request that may be the first to this store, and so may give up sooner than a later one.
    pub(super) fn look_up<T>(
        &self,
        request: impl AsyncFnOnce(&dyn ObjectStore) -> object_store::Result<T>,
    ) -> object_store::Result<T> {
        let origin: String = self.url.split_inclusive('/').take(3).collect();
        let origin = origin.trim_end_matches('/');
        if ANSWERED.lock().unwrap().contains(origin) {
            return RUNTIME.block_on(request(&*self.store));
        }
        let store = build(&self.url, &self.options, FIRST_CONTACT).expect("these settings have worked once");
        let response = RUNTIME.block_on(request(&*store));
        if !matches!(response, Err(object_store::Error::Generic { .. })) {
            ANSWERED.lock().unwrap().insert(origin.to_owned());
        }
        response
    }
}

/// Returns the user's options after our own, which they may override.
pub(super) fn with_defaults(options: &BTreeMap<String, String>) -> impl Iterator<Item = (&str, &str)> {
    // Only an address that the user has spelled with `http://` is reached without TLS.
    [("allow_http", "true")].into_iter().chain(options.iter().map(|(key, value)| (&key[..], &value[..])))
}

pub(super) fn unusable(cause: impl std::fmt::Display) -> Error {
    Error::settings(format!(
        "{}; check the URL and the store's settings",
        without_secrets(&cause.to_string())
    ))
}

fn build(url: &str, options: &BTreeMap<String, String>, patience: Duration) -> Result<Arc<dyn ObjectStore>> {
    LazyLock::force(&RUNTIME);
    // Each wait is drawn from below `base` times the last, so with the default of 2 waits hardly grow.
    let backoff = BackoffConfig {
        base: 3.0,
        max_backoff: LONGEST_BACKOFF.min(patience / 4),
        ..BackoffConfig::default()
    };
    let retry = RetryConfig { backoff, max_retries: usize::MAX, retry_timeout: patience };
    macro_rules! build {
        ($builder:expr) => {{
            let mut builder = $builder.with_url(url).with_retry(retry).with_http_connector(Connector);
            for (key, value) in with_defaults(options) {
                builder = builder.with_config(key.parse().map_err(unusable)?, value);
            }
            Arc::new(builder.build().map_err(unusable)?)
        }};
    }
    Ok(match url.split_once("://").map_or("", |(scheme, _)| scheme) {
        // A bulk delete is a POST, which is not retried after a broken connection, and which some stores lack.
        "s3" | "s3a" => build!(AmazonS3Builder::from_env().with_disable_bulk_delete(true)),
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

/// `object_store` does not retry a transport error of an unknown kind, which is what it may get when a store goes
/// away during an upload. This has it retry those requests that are safe to repeat.
#[derive(Debug)]
struct Connector;

#[derive(Debug)]
struct Connection(HttpClient);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Connection(ReqwestConnector::default().connect(options)?)))
    }
}

#[async_trait::async_trait]
impl HttpService for Connection {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        self.0.execute(request).await.map_err(|cause| match cause.kind() {
            HttpErrorKind::Unknown => HttpError::new(HttpErrorKind::Interrupted, cause),
            _ => cause,
        })
    }
}

pub(super) fn failure(cause: object_store::Error) -> Error {
    use object_store::Error::*;
    let text = without_secrets(&cause.to_string());
    match cause {
        NotFound { .. } => Error::data(format!("it is not there ({text}); check the path")),
        Precondition { .. } => changed(),
        InvalidPath { .. } => {
            Error::data(format!("an object has a name that cannot be read ({text}); rename it"))
        }
        _ if METADATA_SERVICES.iter().any(|path| text.contains(path))
            && ANSWERED.lock().unwrap().is_empty() =>
        {
            Error::settings(format!(
                "there are no credentials in the environment, and the host has none ({text}); set them, since a \
                 profile is not read, or for a public bucket on S3 set AWS_SKIP_SIGNATURE=true"
            ))
        }
        _ if matches!(cause, PermissionDenied { .. } | Unauthenticated { .. })
            || text.contains("403 Forbidden")
            || text.contains("401 Unauthorized") =>
        {
            Error::settings(format!("access is denied ({text}); check the credentials in the environment"))
        }
        _ if text.contains("404 Not Found") => {
            Error::data(format!("it is not there ({text}); check the bucket"))
        }
        _ => unavailable(text),
    }
}

pub(super) fn unavailable(cause: impl std::fmt::Display) -> Error {
    let text = without_secrets(&cause.to_string());
    Error::new(
        ErrorKind::Io,
        format!("the store failed ({text}); check its address, its region and the network"),
    )
}
