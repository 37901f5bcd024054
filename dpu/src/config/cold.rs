//! The settings of the cold tier.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use kvdock_cold::ColdConfig;
use reqwest::Url;
use serde::Deserialize;

use super::values::{Keep, Time};

const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const DEFAULT_MAX_BLOCKS: u32 = 1_000_000;
const PACK_BYTES: u64 = 32 << 20;
const LINGER_MS: u64 = 5000;
const BEAT_MS: u64 = 5000;
const NAME_PLACEHOLDER: &str = "{name}";
const EC2_METADATA: &str = "http://169.254.169.254";

/// The `[cold]` table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ColdSettings {
    pub url: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub addressing: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub credentials_file: Option<PathBuf>,
    pub web_identity_token_file: Option<PathBuf>,
    pub role_arn: Option<String>,
    pub sts_endpoint: Option<String>,
    pub container_token_file: Option<PathBuf>,
    pub container_credentials_url: Option<String>,
    #[serde(default)]
    pub instance_metadata: bool,
    pub metadata_endpoint: Option<String>,
    pub keep: Option<Keep>,
    pub retention: Option<Time>,
    pub max_blocks: Option<u32>,
}

#[derive(Debug)]
pub(crate) enum CredentialSource<'a> {
    File(&'a Path),
    WebIdentity { sts: Url, role_arn: &'a str, token_file: &'a Path },
    Container { url: Url, token_file: &'a Path },
    InstanceMetadata(Url),
}

impl ColdSettings {
    pub(super) fn files(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let Self {
            ca_file, credentials_file, web_identity_token_file, container_token_file, ..
        } = self;
        [ca_file, credentials_file, web_identity_token_file, container_token_file]
            .into_iter()
            .flatten()
    }

    /// Puts the node's name into the URL, so that nodes can share a config file.
    pub(super) fn for_node(mut self, name: Option<&str>) -> anyhow::Result<Self> {
        if self.url.contains(NAME_PLACEHOLDER) {
            let name = name.context("cold.url has {name} in it, so the node needs --name")?;
            self.url = self.url.replace(NAME_PLACEHOLDER, name);
        }
        Ok(self)
    }

    pub(crate) fn bucket_and_prefix(&self) -> anyhow::Result<(&str, &str)> {
        let form = "cold.url must look like s3://bucket/prefix";
        let (scheme, path) = self.url.trim().split_once("://").context(form)?;
        let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
        ensure!(scheme.eq_ignore_ascii_case("s3") && is_plain(bucket), form);
        Ok((bucket, prefix.trim_matches('/')))
    }

    /// Where requests go, and whether its host names the bucket. If not, their paths do.
    pub(crate) fn service(&self) -> anyhow::Result<(Url, bool)> {
        let aws = format!("https://s3.{}.amazonaws.com", self.region()?);
        let mut url = web_url("endpoint", self.endpoint.as_ref().unwrap_or(&aws))?;
        match self.addressing.as_ref().map(|style| style.trim().to_ascii_lowercase()).as_deref() {
            None | Some("path") => Ok((url, false)),
            Some("virtual") => {
                let domain =
                    url.domain().context("virtual addressing needs a name in cold.endpoint")?;
                let host = format!("{}.{domain}", self.bucket_and_prefix()?.0);
                let is_kept = url.set_host(Some(&host)).is_ok() && url.domain() == Some(&host);
                ensure!(is_kept, "this bucket's name cannot be a host's; use path addressing");
                Ok((url, true))
            }
            Some(_) => bail!("cold.addressing must be path or virtual"),
        }
    }

    pub(crate) fn region(&self) -> anyhow::Result<&str> {
        let region = self.region.as_deref().unwrap_or("us-east-1").trim();
        ensure!(is_plain(region), "cold.region must look like us-east-1");
        Ok(region)
    }

    pub(crate) fn credential_source(&self) -> anyhow::Result<CredentialSource<'_>> {
        let (web, container) = (&self.web_identity_token_file, &self.container_token_file);
        for (key, is_set, needed, has_it) in [
            ("role_arn", self.role_arn.is_some(), "web_identity_token_file", web.is_some()),
            ("sts_endpoint", self.sts_endpoint.is_some(), "web_identity_token_file", web.is_some()),
            (
                "container_credentials_url",
                self.container_credentials_url.is_some(),
                "container_token_file",
                container.is_some(),
            ),
            (
                "metadata_endpoint",
                self.metadata_endpoint.is_some(),
                "instance_metadata = true",
                self.instance_metadata,
            ),
        ] {
            ensure!(has_it || !is_set, "cold.{key} needs cold.{needed}");
        }
        Ok(match (&self.credentials_file, web, container, self.instance_metadata) {
            (Some(file), None, None, false) => CredentialSource::File(file),
            (None, Some(token_file), None, false) => {
                let role_arn = self.role_arn.as_deref().unwrap_or("").trim();
                CredentialSource::WebIdentity { sts: self.sts(role_arn)?, role_arn, token_file }
            }
            (None, None, Some(token_file), false) => {
                let url = self.container_credentials_url.as_ref();
                let url =
                    url.context("cold.container_token_file needs cold.container_credentials_url")?;
                CredentialSource::Container {
                    url: private_url("container_credentials_url", url)?,
                    token_file,
                }
            }
            (None, None, None, true) => {
                let url = self.metadata_endpoint.as_deref().unwrap_or(EC2_METADATA);
                CredentialSource::InstanceMetadata(private_url("metadata_endpoint", url)?)
            }
            _ => bail!(
                "[cold] needs exactly one of credentials_file, web_identity_token_file, \
                 container_token_file and instance_metadata = true"
            ),
        })
    }

    fn sts(&self, role_arn: &str) -> anyhow::Result<Url> {
        if let Some(url) = &self.sts_endpoint {
            return private_url("sts_endpoint", url);
        }
        // A token that is meant for another service must not go to AWS.
        ensure!(
            self.endpoint.is_none(),
            "with cold.endpoint, a web identity needs cold.sts_endpoint"
        );
        ensure!(!role_arn.is_empty(), "on AWS, a web identity needs cold.role_arn");
        web_url("region", &format!("https://sts.{}.amazonaws.com", self.region()?))
    }

    /// The same name at another endpoint may be another bucket.
    pub(crate) fn device_history_name(&self) -> anyhow::Result<String> {
        let (bucket, prefix) = self.bucket_and_prefix()?;
        let endpoint = self.endpoint.as_deref().map(|url| url.trim().trim_end_matches('/'));
        Ok(format!("s3://{bucket}/{prefix} at {}", endpoint.unwrap_or("AWS")))
    }

    /// The most that the tier takes: its catalogue, and blocks on their way.
    pub(crate) fn memory(&self) -> u64 {
        200 * u64::from(self.max_blocks.unwrap_or(DEFAULT_MAX_BLOCKS)) + (200 << 20)
    }

    pub(crate) fn config(
        &self,
        tenants: Vec<String>,
        shards: u16,
        warm_bytes: u64,
    ) -> anyhow::Result<ColdConfig> {
        let retention_ms =
            crate::common::milliseconds(self.retention.map_or(DEFAULT_RETENTION, |time| time.0));
        let max_blocks = self.max_blocks.unwrap_or(DEFAULT_MAX_BLOCKS) as usize;
        ensure!(retention_ms >= 1000, "cold.retention must be 1s or more");
        ensure!(max_blocks > 0, "cold.max_blocks is 0, so nothing could be kept");
        let (pack_bytes, linger_ms) = (PACK_BYTES, LINGER_MS);
        Ok(ColdConfig {
            tenants,
            shards,
            retention_ms,
            max_blocks,
            pack_bytes,
            linger_ms,
            beat_ms: BEAT_MS,
            warm_bytes,
        })
    }
}

fn is_plain(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b))
}

/// No error quotes it, since it may have a password.
fn web_url(key: &str, text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url
        .with_context(|| format!("cold.{key} must start with https:// or http://, and be a URL"))?;
    let has_no_user = url.username().is_empty() && url.password().is_none();
    ensure!(has_no_user, "cold.{key} has a user in it; use credentials_file");
    // The S3 library panics on some characters that a URL may have.
    let is_usable = url.as_str().parse::<hyper::Uri>().is_ok() && url.fragment().is_none();
    ensure!(is_usable, "cold.{key} has a character that must be percent-encoded");
    Ok(url)
}

/// A URL that secrets may go to and come from. Clouds serve them in the clear on addresses that
/// end on the machine itself.
fn private_url(key: &str, text: &str) -> anyhow::Result<Url> {
    let url = web_url(key, text)?;
    let host = url.host_str().unwrap_or("").trim_matches(['[', ']']);
    let is_local = match host.parse() {
        Ok(IpAddr::V4(ip)) => ip.is_loopback() || ip.is_link_local(),
        Ok(IpAddr::V6(ip)) => ip.is_loopback() || matches!(ip.segments(), [0xfd00, 0xec2, ..]),
        Err(_) => host == "localhost",
    };
    ensure!(
        is_local || url.scheme() == "https",
        "credentials would cross the network in the clear; use https in cold.{key}"
    );
    Ok(url)
}
