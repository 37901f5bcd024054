//! A node's settings. [`Settings`] is what the operator wrote, in flags or in the config file, and
//! [`Config`] is that checked and completed with defaults.
//!
//! It reads the files that the settings name and what the kernel says of this machine. It starts no
//! thread, and opens no store or listener.

pub(crate) mod budget;
mod cold;
mod fleet;
pub(crate) mod layout;
mod links;
pub(crate) mod machine;
mod security;
mod settings;
mod storage;
mod values;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use kvdock_core::flash::MAX_DEVICES;
pub(crate) use kvdock_fleet::DEFAULT_TENANT;
use kvdock_proto::{Token, defaults, size};
use tracing::level_filters::LevelFilter;

pub use self::cold::ColdSettings;
pub(crate) use self::cold::CredentialSource;
pub(crate) use self::fleet::{EtcdSettings, Fleet, FleetSettings, check_address, check_name};
pub(crate) use self::links::LinkSettings;
pub(crate) use self::security::{Security, TlsFiles};
use self::settings::expand_home;
pub(crate) use self::settings::read_toml;
pub use self::settings::{Settings, TenantSettings};
pub(crate) use self::storage::{FlashSettings, NO_SPDK};
pub use self::values::{Address, Cores, Io, Keep, LinkName, LogLevel, Size, Time};

const DEFAULT_MEMORY: u64 = 1 << 30;
const MAX_TENANTS: usize = 256;

/// What a node runs with.
#[derive(Clone, Debug)]
pub struct Config {
    pub log_level: LevelFilter,
    pub(crate) listen: SocketAddr,
    pub(crate) admin: Option<SocketAddr>,
    pub(crate) security: Security,
    pub(crate) fleet: FleetSettings,
    pub(crate) data_dir: PathBuf,
    pub(crate) memory: u64,
    pub(crate) shards: Option<u16>,
    pub(crate) flash: Option<FlashSettings>,
    pub(crate) cold: Option<ColdSettings>,
    pub(crate) purged: Vec<String>,
    pub(crate) cores: Vec<usize>,
    pub(crate) links: LinkSettings,
    pub(crate) io: Io,
    pub(crate) max_connections: usize,
    pub(crate) stall_timeout: Duration,
    pub(crate) drain_timeout: Duration,
    pub(crate) tenants: Vec<Tenant>,
}

/// A tenant and its share of the whole node.
#[derive(Clone, Debug)]
pub(crate) struct Tenant {
    pub name: String,
    pub guaranteed: u64,
    pub cap: u64,
}

impl Config {
    pub fn new(settings: Settings) -> anyhow::Result<Self> {
        let security = Security::new(&settings)?;
        let listen = security.resolve(settings.listen.as_deref().unwrap_or(defaults::ADDRESS))?;
        let admin = settings.admin.as_ref().map(|admin| security.resolve(&admin.0)).transpose()?;
        let links = LinkSettings::new(&settings, listen, security.takes_plain())?;
        let fleet = FleetSettings::new(&settings)?;
        let cold = settings.cold.clone().map(|cold| cold.for_node(fleet.name.as_deref()));
        let memory = choose_memory(&settings)?;
        let flash = flash(&settings)?;
        let max_connections = settings.max_connections.unwrap_or(1024).into();
        ensure!(max_connections > 0, "max_connections is 0, so no host could connect");
        let time = |set: Option<Time>, default| set.map_or(Duration::from_secs(default), |t| t.0);
        let stall_timeout = time(settings.stall_timeout, 10);
        ensure!(stall_timeout.as_millis() >= 100, "stall_timeout must be 100ms or more");
        Ok(Self {
            log_level: settings.log_level.map_or(LevelFilter::INFO, |level| level.0),
            listen,
            admin,
            security,
            fleet,
            links,
            cores: settings.cores.map_or_else(Vec::new, |cores| cores.0),
            data_dir: settings
                .data_dir
                .map_or_else(|| defaults::data_dir(std::env::var_os), expand_home),
            memory,
            shards: settings.shards,
            flash,
            cold: cold.transpose()?,
            purged: settings
                .purge_tenant
                .iter()
                .map(|name| tenant_name(name))
                .collect::<Result<_, _>>()?,
            io: settings.io.unwrap_or(Io::Auto),
            max_connections,
            stall_timeout,
            drain_timeout: time(settings.drain_timeout, 5),
            tenants: tenants(&settings.tenants)?,
        })
    }
}

fn choose_memory(settings: &Settings) -> anyhow::Result<u64> {
    let available = machine::available_memory().unwrap_or(u64::MAX);
    let shards = settings.shards.map_or(0, u64::from);
    let cold = settings.cold.as_ref().map_or(0, ColdSettings::memory);
    let overhead = |memory| budget::overhead(memory, shards, settings.cold.as_ref());
    let default = DEFAULT_MEMORY.min(available.saturating_sub(cold) / 2);
    let memory = settings.memory.map_or(default, |size| size.0);
    let [asked, more, has] = [memory, overhead(memory), available].map(size::format);
    ensure!(
        memory.saturating_add(overhead(memory)) <= available,
        "memory is set to {asked} and the node needs {more} beside it, but this machine or \
         container has {has} available; lower --memory"
    );
    Ok(memory)
}

fn flash(settings: &Settings) -> anyhow::Result<Option<FlashSettings>> {
    let [size, index, write_budget] =
        [settings.flash_size, settings.flash_index, settings.flash_write_budget]
            .map(|size| size.map(|size| size.0));
    let (overwrite, spdk_config) =
        (settings.flash_overwrite, settings.spdk_config.clone().map(expand_home));
    if settings.flash.is_empty() {
        let is_silent =
            size.or(index).or(write_budget).is_none() && !overwrite && spdk_config.is_none();
        ensure!(is_silent, "there is a setting for flash or SPDK, but no device; add --flash");
        return Ok(None);
    }
    ensure!(
        settings.flash.len() <= MAX_DEVICES,
        "a node takes at most {MAX_DEVICES} flash devices"
    );
    ensure!(cfg!(feature = "spdk") || spdk_config.is_none(), NO_SPDK);
    let devices = settings.flash.iter().cloned().map(expand_home).collect();
    Ok(Some(FlashSettings { devices, size, overwrite, index, write_budget, spdk_config }))
}

fn tenant_name(name: &str) -> anyhow::Result<String> {
    Ok(Token::new(name, [0; 32]).with_context(|| format!("tenant {name:?}"))?.tenant().into())
}

fn tenants(listed: &[TenantSettings]) -> anyhow::Result<Vec<Tenant>> {
    let mut tenants: Vec<Tenant> = Vec::new();
    ensure!(listed.len() <= MAX_TENANTS, "a node takes at most {MAX_TENANTS} tenants");
    for TenantSettings { name, guaranteed, cap } in listed {
        let name = tenant_name(name)?;
        let (guaranteed, cap) = (guaranteed.map_or(0, |s| s.0), cap.map_or(u64::MAX, |s| s.0));
        ensure!(tenants.iter().all(|other| other.name != name), "tenant {name} is listed twice");
        ensure!(guaranteed <= cap, "tenant {name} is guaranteed more than its cap");
        tenants.push(Tenant { name, guaranteed, cap });
    }
    Ok(tenants)
}
