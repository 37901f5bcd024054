//! The bucket's credentials, from the one source that the config names.
//!
//! The library's providers fetch and renew them. Its builder would fall back on the instance's
//! metadata, so the bucket's own builder is always handed a provider from here.

mod file;
mod token;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use object_store::CredentialProvider;
use object_store::aws::AmazonS3ConfigKey as Key;
use object_store::aws::{AmazonS3Builder, AwsCredential, AwsCredentialProvider};
use object_store::client::HttpClient;
use reqwest::Url;

use self::file::FollowedFile;
use self::token::{Place, WithToken};
use super::causes::{Cause, describe};
use super::client::{self, Connector};
use crate::config::{ColdSettings, CredentialSource};

const TIMEOUT: Duration = Duration::from_secs(10);
/// What the library reads in place of a token file, since [`WithToken`] adds the token.
const NO_TOKEN: &str = "/dev/null";
const SESSION_NAME: &str = "kvdock";

/// Sends nothing yet. `builder` has the bucket and the region.
pub(super) fn provider(
    settings: &ColdSettings,
    builder: AmazonS3Builder,
) -> anyhow::Result<AwsCredentialProvider> {
    let connect = |url: &Url| client::for_service(url, settings.ca_file.as_deref(), TIMEOUT);
    let with_token = |url: &Url, path: &Path, place| {
        anyhow::Ok(HttpClient::new(WithToken::new(connect(url)?, path, place)?))
    };
    let (builder, client, url) = match settings.credential_source()? {
        CredentialSource::File(path) => {
            let file = FollowedFile::open(path);
            return Ok(Arc::new(file.with_context(|| format!("credentials file {path:?}"))?));
        }
        CredentialSource::WebIdentity { sts, role_arn, token_file } => {
            let builder = builder
                .with_config(Key::StsEndpoint, sts.as_str())
                .with_config(Key::RoleArn, role_arn)
                .with_config(Key::RoleSessionName, SESSION_NAME)
                .with_config(Key::WebIdentityTokenFile, NO_TOKEN);
            (builder, with_token(&sts, token_file, Place::Form)?, sts)
        }
        CredentialSource::Container { url, token_file } => {
            let builder = builder
                .with_config(Key::ContainerCredentialsFullUri, url.as_str())
                .with_config(Key::ContainerAuthorizationTokenFile, NO_TOKEN);
            (builder, with_token(&url, token_file, Place::Header)?, url)
        }
        CredentialSource::InstanceMetadata(url) => {
            let builder = builder.with_metadata_endpoint(url.as_str().trim_end_matches('/'));
            (builder, HttpClient::new(connect(&url)?), url)
        }
    };
    let provider = builder.with_http_connector(Connector(client)).build()?.credentials().clone();
    Ok(Arc::new(Checked { provider, service: url.origin().ascii_serialization() }))
}

/// The library's signer panics on a credential that cannot be a header's value.
#[derive(Debug)]
struct Checked {
    provider: AwsCredentialProvider,
    service: String,
}

#[async_trait::async_trait]
impl CredentialProvider for Checked {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let failed = |why: &str| Cause(format!("no credentials from {}: {why}", self.service));
        let found = self.provider.get_credential().await.map_err(|e| failed(&describe(&e)))?;
        if !found.token.iter().chain([&found.key_id]).all(|value| is_plain(value)) {
            return Err(failed("they have a space or a character outside ASCII").into());
        }
        Ok(found)
    }
}

fn is_plain(value: &str) -> bool {
    value.bytes().all(|byte| byte.is_ascii_graphic())
}
