//! A whole file from a web server that serves no ranges.
//!
//! `object_store` would limit the time of the whole response, and needs its length beforehand.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpRequestBody, ReqwestConnector,
};
use reqwest::Url;
use reqwest::header::{ETAG, LAST_MODIFIED};

use super::blob::Blob;
use super::client::{LONGEST_BACKOFF, LONGEST_OUTAGE, RUNTIME, unavailable, unusable, with_defaults};
use super::spill::Spill;
use crate::{Error, Result};

const LONGEST_SILENCE: Duration = Duration::from_secs(30);

/// Returns the file's bytes, and a text that changes when they do. A download that breaks off starts again.
pub(super) fn download(
    url: &str,
    options: &BTreeMap<String, String>,
    spill: &Spill,
) -> Result<(Blob, String)> {
    let mut settings = ClientOptions::new().with_timeout_disabled().with_read_timeout(LONGEST_SILENCE);
    for (key, value) in with_defaults(options) {
        settings = settings.with_config(key.parse().map_err(unusable)?, value);
    }
    let client = ReqwestConnector::default().connect(&settings).map_err(unusable)?;
    let mut request = HttpRequest::new(HttpRequestBody::empty());
    *request.uri_mut() = Url::parse(url).map_err(unusable)?.as_str().parse().map_err(unusable)?;

    let mut first_failure = None;
    let mut furthest = 0;
    loop {
        let mut received = 0;
        let cause = match attempt(&client, request.clone(), spill, &mut received) {
            Ok(downloaded) => return downloaded,
            Err(cause) => cause,
        };
        // An attempt that gets further than all before shows that the last outage is over.
        if received > furthest {
            furthest = received;
            first_failure = None;
        }
        let outage = first_failure.get_or_insert_with(Instant::now).elapsed();
        if outage > LONGEST_OUTAGE {
            return Err(unavailable(cause));
        }
        std::thread::sleep(outage.clamp(Duration::from_millis(100), LONGEST_BACKOFF));
    }
}

/// The outer error is the server's or the network's, which may pass.
fn attempt(
    client: &HttpClient,
    request: HttpRequest,
    spill: &Spill,
    received: &mut u64,
) -> Result<Result<(Blob, String)>, String> {
    let response = RUNTIME.block_on(client.execute(request)).map_err(|cause| cause.to_string())?;
    match response.status() {
        status if status.is_success() => {}
        status if status.is_server_error() || [408, 429].contains(&status.as_u16()) => {
            return Err(status.to_string());
        }
        status => return Ok(Err(Error::data(format!("the server answers {status}; check the URL")))),
    }
    let version = response.headers().get(ETAG).or(response.headers().get(LAST_MODIFIED)).cloned();
    let mut body =
        Body { parts: response.into_body().bytes_stream(), part: Bytes::new(), received: 0, failure: None };
    let kept = spill.keep(&mut body).map(|blob| {
        let stamp = format!("{} {version:?}", blob.len());
        (blob, stamp)
    });
    *received = body.received;
    body.failure.map_or(Ok(kept), |cause| Err(cause.to_string()))
}

/// A response's body, which ends at the first failure.
struct Body {
    parts: BoxStream<'static, Result<Bytes, HttpError>>,
    part: Bytes,
    received: u64,
    failure: Option<HttpError>,
}

impl Read for Body {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        while self.part.is_empty() && self.failure.is_none() {
            match RUNTIME.block_on(self.parts.next()) {
                Some(Ok(part)) => self.part = part,
                Some(Err(cause)) => self.failure = Some(cause),
                None => break,
            }
        }
        let len = self.part.len().min(target.len());
        self.received += len as u64;
        target[..len].copy_from_slice(&self.part.split_to(len));
        Ok(len)
    }
}
