//! The settings of flash and of the cold tier.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use kvdock_cold::ColdConfig;
use serde::Deserialize;

use super::values::{Keep, Time};

const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const DEFAULT_MAX_BLOCKS: u32 = 1_000_000;
const PACK_BYTES: u64 = 32 << 20;
const LINGER_MS: u64 = 5000;
const BEAT_MS: u64 = 5000;

pub(crate) const NO_SPDK: &str = "this kvdockd was built without SPDK; build it with --features spdk, \
    or leave --spdk-config out and give --flash a file or block device, for io_uring";

#[derive(Clone, Debug)]
pub(crate) struct FlashSettings {
    pub devices: Vec<PathBuf>,
    pub size: Option<u64>,
    pub overwrite: bool,
    pub index: Option<u64>,
    pub write_budget: Option<u64>,
    pub spdk_config: Option<PathBuf>,
}

/// The `[cold]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ColdSettings {
    pub url: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub credentials_file: PathBuf,
    pub keep: Option<Keep>,
    pub retention: Option<Time>,
    pub max_blocks: Option<u32>,
}

impl ColdSettings {
    pub(crate) fn bucket_and_prefix(&self) -> anyhow::Result<(&str, &str)> {
        let form = "cold.url must look like s3://bucket/prefix";
        let (scheme, path) = self.url.trim().split_once("://").context(form)?;
        let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
        ensure!(scheme.eq_ignore_ascii_case("s3") && is_plain(bucket), form);
        Ok((bucket, prefix.trim_matches('/')))
    }

    pub(crate) fn endpoint(&self) -> anyhow::Result<Option<&str>> {
        let endpoint = self.endpoint.as_deref().map(|url| url.trim().trim_end_matches('/'));
        let is_web = |url: &str| {
            ["http://", "https://"]
                .iter()
                .any(|scheme| url.to_ascii_lowercase().starts_with(scheme))
        };
        ensure!(endpoint.is_none_or(is_web), "cold.endpoint must start with https:// or http://");
        Ok(endpoint)
    }

    pub(crate) fn region(&self) -> anyhow::Result<&str> {
        let region = self.region.as_deref().unwrap_or("us-east-1").trim();
        ensure!(is_plain(region), "cold.region must look like us-east-1");
        Ok(region)
    }

    /// The same name at another endpoint may be another bucket.
    pub(crate) fn device_history_name(&self) -> anyhow::Result<String> {
        let (bucket, prefix) = self.bucket_and_prefix()?;
        Ok(format!("s3://{bucket}/{prefix} at {}", self.endpoint()?.unwrap_or("AWS")))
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
