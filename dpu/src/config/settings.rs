//! What the operator asked for, in flags or in the config file.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::cold::ColdSettings;
use super::values::{Address, Cores, Io, LinkName, LogLevel, Size, Time, one_or_many};

const MAX_FILE_LEN: u64 = 1 << 20;

/// Each field is both a flag and a key of the config file.
#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where hosts connect; port 0 picks a free one [default: 127.0.0.1:7460]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Take traffic that is not encrypted, from other machines too
    #[arg(long)]
    pub trusted_fabric: bool,
    /// Serve /metrics, /healthz and /readyz here; a port alone is on loopback [default: off]
    #[arg(long, value_name = "ADDR")]
    pub admin: Option<Address>,
    /// Holds tokens and node state [default: ~/.local/state/kvdock]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Memory for blocks and their index, taken at start [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Size>,
    /// Threads, each with its own part of the memory [default: the flash's, or one per core and 144MiB]
    #[arg(long, value_name = "N")]
    pub shards: Option<u16>,
    /// A file or block device to keep blocks on, across restarts too. Repeat it for several
    #[arg(long, value_name = "PATH")]
    #[serde(deserialize_with = "one_or_many")]
    pub flash: Vec<PathBuf>,
    /// How much of each to use. A missing file is made this large [default: all of it]
    #[arg(long, value_name = "SIZE")]
    pub flash_size: Option<Size>,
    /// Erase flash that holds something else, or was formatted for another size or shard count
    #[arg(long)]
    #[serde(skip)]
    pub flash_overwrite: bool,
    /// The most of --memory for the flash index, at 64 bytes a block [default: by the size of flash, and at most a third]
    #[arg(long, value_name = "SIZE")]
    pub flash_index: Option<Size>,
    /// The most to write to flash in a day, over all devices [default: no limit]
    #[arg(long, value_name = "SIZE")]
    pub flash_write_budget: Option<Size>,
    /// SPDK's JSON config. --flash then names its bdevs
    #[arg(long, value_name = "FILE")]
    pub spdk_config: Option<PathBuf>,
    /// Remove this tenant's blocks from flash and the cold tier, then serve
    #[arg(long, value_name = "NAME")]
    #[serde(skip)]
    pub purge_tenant: Vec<String>,
    /// The cores for the shards' threads, such as 2-15 [default: any]
    #[arg(long, value_name = "LIST")]
    pub cores: Option<Cores>,
    /// Offer exactly these of shm, rdma and doca, besides tcp [default: those that are there]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub links: Option<Vec<LinkName>>,
    /// The socket for shared memory, for hosts in another network namespace [default: abstract]
    #[arg(long, value_name = "PATH")]
    pub shm_socket: Option<PathBuf>,
    /// The RDMA ports to use [default: each active one, unless --listen is loopback]
    #[arg(long, value_name = "DEVICE[:PORT[:GID]]", value_delimiter = ',')]
    pub rdma: Vec<String>,
    /// The traffic class of RoCE packets, both ways [default: 0]
    #[arg(long, value_name = "N")]
    pub rdma_traffic_class: Option<u8>,
    /// The PCI address of the DOCA device on the DPU
    #[arg(long, value_name = "PCI")]
    pub doca_device: Option<String>,
    /// The PCI address that the DPU has on its host
    #[arg(long, value_name = "PCI")]
    pub doca_representor: Option<String>,
    /// How to reach flash: auto, io_uring, or epoll, which uses threads [default: auto]
    #[arg(long, value_name = "DRIVER")]
    pub io: Option<Io>,
    /// Connections to each shard [default: 1024]
    #[arg(long, value_name = "N")]
    pub max_connections: Option<u16>,
    /// How long a host may move nothing in the middle of a message [default: 10s]
    #[arg(long, value_name = "TIME")]
    pub stall_timeout: Option<Time>,
    /// How long requests in progress get to finish after SIGTERM [default: 5s]
    #[arg(long, value_name = "TIME")]
    pub drain_timeout: Option<Time>,
    /// error, warn, info or debug [default: info]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<LogLevel>,
    /// The node's certificate chain, in PEM form. It is read again when it changes
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    pub tls_key: Option<PathBuf>,
    /// Mutual TLS: hosts must show a certificate of this CA
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    pub tls_client_ca: Option<PathBuf>,
    /// Take the fleet's route table from this file, and follow its changes
    #[arg(long, value_name = "FILE", help_heading = "Fleet")]
    pub routes: Option<PathBuf>,
    /// Keep the fleet's state in etcd, at these endpoints
    #[arg(long, value_name = "URLS", value_delimiter = ',', help_heading = "Fleet")]
    #[serde(deserialize_with = "one_or_many")]
    pub etcd: Vec<String>,
    /// What the fleet's keys in etcd start with [default: /kvdock]
    #[arg(long, value_name = "PREFIX", help_heading = "Fleet")]
    pub etcd_prefix: Option<String>,
    /// The CA of an https endpoint
    #[arg(long, value_name = "FILE", help_heading = "Fleet")]
    pub etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd
    #[arg(long, value_name = "FILE", help_heading = "Fleet")]
    pub etcd_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", help_heading = "Fleet")]
    pub etcd_key: Option<PathBuf>,
    /// A file with USER:PASSWORD for etcd
    #[arg(long, value_name = "FILE", help_heading = "Fleet")]
    pub etcd_user_file: Option<PathBuf>,
    /// Add this node to etcd's route table at the start, unless it is in it
    #[arg(long, help_heading = "Fleet")]
    pub join: bool,
    /// The node's name, which decides its blocks [default: the advertised address]
    #[arg(long, value_name = "NAME", help_heading = "Fleet")]
    pub name: Option<String>,
    /// Where hosts are told to connect [default: --listen, with the host name for 0.0.0.0]
    #[arg(long, value_name = "HOST:PORT", help_heading = "Fleet")]
    pub advertise: Option<String>,
    /// Its share of the blocks, with etcd [default: 1 for each 64MiB of memory and flash]
    #[arg(long, value_name = "N", help_heading = "Fleet")]
    pub weight: Option<NonZeroU32>,
    /// How long after a change hosts also look where blocks were before [default: 1h]
    #[arg(long, value_name = "TIME", help_heading = "Fleet")]
    pub look_back: Option<Time>,
    #[arg(skip)]
    #[serde(rename = "tenant")]
    pub tenants: Vec<TenantSettings>,
    #[arg(skip)]
    pub cold: Option<ColdSettings>,
}

/// A `[[tenant]]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TenantSettings {
    pub name: String,
    pub guaranteed: Option<Size>,
    pub cap: Option<Size>,
}

impl Settings {
    /// Reads a config file. A relative path in it starts from the file's directory.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut settings =
            read_toml::<Self>(path).with_context(|| format!("config file {path:?}"))?;
        let base = path.parent().unwrap_or(path);
        // With SPDK, flash devices are names and not paths.
        let files = if settings.spdk_config.is_none() { &mut settings.flash[..] } else { &mut [] };
        let cold = settings.cold.iter_mut().flat_map(ColdSettings::files);
        let others = [
            settings.data_dir.as_mut(),
            settings.spdk_config.as_mut(),
            settings.shm_socket.as_mut(),
            settings.tls_cert.as_mut(),
            settings.tls_key.as_mut(),
            settings.tls_client_ca.as_mut(),
            settings.routes.as_mut(),
            settings.etcd_ca.as_mut(),
            settings.etcd_cert.as_mut(),
            settings.etcd_key.as_mut(),
            settings.etcd_user_file.as_mut(),
        ];
        for path in files.iter_mut().chain(cold).chain(others.into_iter().flatten()) {
            *path = base.join(expand_home(std::mem::take(path)));
        }
        Ok(settings)
    }

    /// Replaces each setting that has a flag on the command line.
    pub fn override_with(&mut self, flags: &ArgMatches) -> anyhow::Result<()> {
        // clap reads an absent switch as false, which must not undo the file's `true`.
        let is_absent = |id: &&str| flags.value_source(id) == Some(ValueSource::DefaultValue);
        let mut given = flags.clone();
        for id in flags.ids().map(clap::Id::as_str).filter(is_absent) {
            given.try_clear_id(id)?;
        }
        Ok(self.update_from_arg_matches_mut(&mut given)?)
    }
}

pub(crate) fn read_toml<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let text = kvdock_text::read(path, MAX_FILE_LEN)?;
    // The library's own message quotes the line, which is a secret if this is a token file.
    toml::from_str(&text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or("");
        let hint = match error.message() {
            message if !message.contains("expected a sequence") => "",
            message if message.contains("map,") => {
                "; write [[tenant]] and [[node]] with two brackets"
            }
            _ => "; put the value in brackets, as a list",
        };
        anyhow!("line {}: {}{hint}", before.split('\n').count(), error.message())
    })
}

/// No shell has seen a path in a file, or one written as `--flag=~/path`.
pub(super) fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}
