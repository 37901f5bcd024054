//! A bucket that speaks S3.
//!
//! It touches only the source of its credentials and the objects below the configured prefix. What
//! those objects hold is for `kvdock-cold` to decide.

mod causes;
mod client;
mod credentials;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::TryStreamExt;
use kvdock_cold::{Bucket, BucketError, Bytes, Tag};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::HttpClient;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion};

use self::client::Connector;
use crate::config::ColdSettings;

const LONGEST_READ: u64 = 256 << 20;
/// Enough for the largest pack at 1 MB/s.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct S3(Arc<PrefixStore<AmazonS3>>);

impl S3 {
    /// Sends nothing yet.
    pub fn new(settings: &ColdSettings) -> anyhow::Result<Self> {
        let ((bucket, prefix), (url, is_virtual)) =
            (settings.bucket_and_prefix()?, settings.service()?);
        // The archive tries again by itself, and puts what matters most first.
        let retry = RetryConfig { max_retries: 2, ..RetryConfig::default() };
        let builder = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_region(settings.region()?)
            .with_retry(retry);
        let credentials = credentials::provider(settings, builder.clone())?;
        let client = client::for_service(&url, settings.ca_file.as_deref(), REQUEST_TIMEOUT)?;
        let store = builder
            .with_endpoint(url.as_str().trim_end_matches('/'))
            .with_virtual_hosted_style_request(is_virtual)
            .with_credentials(credentials)
            .with_disable_bulk_delete(true)
            .with_http_connector(Connector(HttpClient::new(client)))
            .build()?;
        let prefix = Path::parse(prefix).context("cold.url has an unusable prefix")?;
        Ok(Self(Arc::new(PrefixStore::new(store, prefix))))
    }
}

impl Bucket for S3 {
    /// Servers have ended listings early, with `IsTruncated` and without, and the library goes only
    /// by the continuation token. So this asks for what follows the last name until nothing does.
    async fn list(&self) -> Result<Vec<(String, u64)>, BucketError> {
        let mut sizes = BTreeMap::<Path, u64>::new();
        loop {
            let (known, mut objects) = match sizes.last_key_value() {
                None => (0, self.0.list(None)),
                Some((last, _)) => (sizes.len(), self.0.list_with_offset(None, last)),
            };
            // A server that repeats itself might never end.
            while let Some(object) = objects.try_next().await.map_err(|error| other(&error))?
                && sizes.insert(object.location, object.size).is_none()
            {}
            if sizes.len() == known {
                return Ok(sizes.into_iter().map(|(name, size)| (name.into(), size)).collect());
            }
        }
    }

    async fn get(&self, name: &str, range: Range<u64>) -> Result<Bytes, BucketError> {
        self.0.get_range(&path(name), range).await.map_err(|error| match error {
            object_store::Error::NotFound { .. } => BucketError::NotFound,
            error => other(&error),
        })
    }

    async fn put(&self, name: &str, bytes: Bytes) -> Result<(), BucketError> {
        self.0.put(&path(name), bytes.into()).await.map(drop).map_err(|error| other(&error))
    }

    async fn read(&self, name: &str) -> Result<Option<(Bytes, Tag)>, BucketError> {
        let found = match self.0.get(&path(name)).await {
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
        let put = self.0.put_opts(&path(name), bytes.into(), mode.into()).await;
        put.map_err(|error| other(&error))?.e_tag.ok_or_else(no_tag)
    }

    async fn delete(&self, name: &str) -> Result<(), BucketError> {
        match self.0.delete(&path(name)).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(other(&error)),
        }
    }
}

fn no_tag() -> BucketError {
    BucketError::Other("the server gives no ETag".into())
}

/// The library's usual conversion would escape a `~`, which changes a name's place in a listing.
fn path(name: &str) -> Path {
    Path::parse(name).unwrap_or_else(|_| name.into())
}

fn other(error: &object_store::Error) -> BucketError {
    BucketError::Other(causes::describe(error))
}
