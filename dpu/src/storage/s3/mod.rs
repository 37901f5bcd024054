//! A bucket that speaks S3.
//!
//! It touches only the credentials file and the objects below the configured prefix. What those
//! objects hold is for `kvdock-cold` to decide.

mod credentials;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::TryStreamExt;
use kvdock_cold::{Bucket, BucketError, Bytes, Tag};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{HttpClient, HttpConnector};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    ClientOptions, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, StaticCredentialProvider,
    UpdateVersion,
};

use crate::config::ColdSettings;

const LONGEST_READ: u64 = 256 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Enough for the largest pack at 1 MB/s.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct S3(Arc<PrefixStore<AmazonS3>>);

/// The library's own client would follow a proxy from the environment.
#[derive(Debug)]
struct WithoutProxy(reqwest::Client);

impl HttpConnector for WithoutProxy {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

impl S3 {
    /// Sends nothing yet.
    pub fn new(settings: &ColdSettings) -> anyhow::Result<Self> {
        let (bucket, prefix) = settings.bucket_and_prefix()?;
        let file = &settings.credentials_file;
        let credential = credentials::read(file);
        let credential = credential.with_context(|| format!("credentials file {file:?}"))?;
        // This fails only if there is a provider already.
        let _ = kvdock_links::tls::provider().install_default();
        let mut client = reqwest::Client::builder().no_proxy().http1_only();
        client = client.redirect(reqwest::redirect::Policy::none());
        client = client.connect_timeout(CONNECT_TIMEOUT).timeout(REQUEST_TIMEOUT);
        // The archive tries again by itself, and puts what matters most first.
        let retry = RetryConfig { max_retries: 2, ..RetryConfig::default() };
        let mut builder = AmazonS3Builder::new().with_bucket_name(bucket).with_retry(retry);
        if let Some(endpoint) = settings.endpoint()? {
            let url = reqwest::Url::parse(endpoint).context("cold.endpoint is not a URL")?;
            let has_no_user = url.username().is_empty() && url.password().is_none();
            anyhow::ensure!(has_no_user, "cold.endpoint has a user in it; use credentials_file");
            if url.scheme() == "http" {
                // Such a machine need have no certificates.
                client = client.tls_certs_only([]);
            }
            builder = builder.with_endpoint(url.as_str());
        }
        let store = builder
            .with_region(settings.region()?)
            .with_credentials(Arc::new(StaticCredentialProvider::new(credential)))
            .with_disable_bulk_delete(true)
            .with_http_connector(WithoutProxy(client.build().context("install ca-certificates")?))
            .build()?;
        let prefix = Path::parse(prefix).context("cold.url has an unusable prefix")?;
        Ok(Self(Arc::new(PrefixStore::new(store, prefix))))
    }
}

impl Bucket for S3 {
    async fn list(&self) -> Result<Vec<(String, u64)>, BucketError> {
        let objects = self.0.list(None).map_ok(|object| (object.location.into(), object.size));
        objects.try_collect().await.map_err(|error| other(&error))
    }

    async fn get(&self, name: &str, range: Range<u64>) -> Result<Bytes, BucketError> {
        self.0.get_range(&name.into(), range).await.map_err(|error| match error {
            object_store::Error::NotFound { .. } => BucketError::NotFound,
            error => other(&error),
        })
    }

    async fn put(&self, name: &str, bytes: Bytes) -> Result<(), BucketError> {
        self.0.put(&name.into(), bytes.into()).await.map(drop).map_err(|error| other(&error))
    }

    async fn read(&self, name: &str) -> Result<Option<(Bytes, Tag)>, BucketError> {
        let found = match self.0.get(&name.into()).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            found => found.map_err(|error| other(&error))?,
        };
        if found.meta.size > LONGEST_READ {
            return Err(BucketError::Other("it is too long to be kvdock's".into()));
        }
        let tag = found.meta.e_tag.clone().ok_or_else(no_tag)?;
        Ok(Some((found.bytes().await.map_err(|error| other(&error))?, tag)))
    }

    async fn swap(&self, name: &str, bytes: Bytes, tag: Option<Tag>) -> Result<Tag, BucketError> {
        let update = |tag| PutMode::Update(UpdateVersion { e_tag: Some(tag), version: None });
        let mode = tag.map_or(PutMode::Create, update);
        let put = self.0.put_opts(&name.into(), bytes.into(), mode.into()).await;
        put.map_err(|error| other(&error))?.e_tag.ok_or_else(no_tag)
    }

    async fn delete(&self, name: &str) -> Result<(), BucketError> {
        match self.0.delete(&name.into()).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(other(&error)),
        }
    }
}

fn no_tag() -> BucketError {
    BucketError::Other("the server gives no ETag".into())
}

/// A server's answer can echo the request's credentials, so only its error code is kept.
fn other(error: &object_store::Error) -> BucketError {
    let text = error.to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<'));
    let mut root: &dyn std::error::Error = error;
    while let Some(source) = root.source() {
        root = source;
    }
    let cause = code.map_or_else(|| root.to_string(), |(code, _)| code.into());
    let before_markup = cause.split('<').next().unwrap_or("").chars().take(300);
    BucketError::Other(before_markup.map(|c| if c.is_control() { ' ' } else { c }).collect())
}
