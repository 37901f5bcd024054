//! Which fleet a node belongs to, and under which name.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use kvdock_links::tls::KeyPair;
use reqwest::Url;

use super::security::key_pair;
use super::settings::{Settings, expand_home};
use crate::common::wall_time;

const MAX_NAME: usize = 128;
const LOOK_BACK_S: u64 = 3600;

#[derive(Clone, Debug)]
pub(crate) enum Fleet {
    Alone,
    RoutesFile(PathBuf),
    Etcd(EtcdSettings),
}

#[derive(Clone, Debug)]
pub(crate) struct EtcdSettings {
    pub endpoints: Vec<Url>,
    /// What the fleet's keys start with. It ends in a slash.
    pub prefix: String,
    pub ca: Option<PathBuf>,
    pub own: Option<KeyPair>,
    pub user_file: Option<PathBuf>,
    pub joins: bool,
    pub weight: Option<NonZeroU32>,
}

#[derive(Clone, Debug)]
pub(crate) struct FleetSettings {
    pub fleet: Fleet,
    pub name: Option<String>,
    advertise: Option<String>,
    look_back_s: u64,
}

impl FleetSettings {
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        let fleet = match (&settings.routes, settings.etcd.is_empty()) {
            (Some(_), false) => bail!("pass --routes or --etcd, not both"),
            (None, false) => Fleet::Etcd(EtcdSettings::new(settings)?),
            (routes, true) => {
                let files = [
                    &settings.etcd_ca,
                    &settings.etcd_cert,
                    &settings.etcd_key,
                    &settings.etcd_user_file,
                ];
                let is_silent =
                    files.iter().all(|file| file.is_none()) && settings.etcd_prefix.is_none();
                ensure!(
                    is_silent && !settings.join && settings.weight.is_none(),
                    "--join, --weight and the --etcd-… settings need --etcd"
                );
                routes.clone().map_or(Fleet::Alone, |path| Fleet::RoutesFile(expand_home(path)))
            }
        };
        let name = settings.name.as_deref().map(check_name).transpose()?;
        Ok(Self {
            fleet,
            name,
            advertise: settings.advertise.as_deref().map(check_address).transpose()?,
            look_back_s: settings.look_back.as_ref().map_or(LOOK_BACK_S, |time| time.0.as_secs()),
        })
    }

    /// From now until hosts stop looking where a table that ends now put the blocks.
    pub fn look_back(&self) -> Range<u64> {
        let now = wall_time();
        now..now.saturating_add(self.look_back_s)
    }

    /// Where hosts find a node that listens on `bound`.
    pub fn advertised(&self, bound: SocketAddr) -> String {
        let host = rustix::system::uname().nodename().to_string_lossy().to_ascii_lowercase();
        let own = if bound.ip().is_unspecified() {
            format!("{host}:{}", bound.port())
        } else {
            bound.to_string()
        };
        self.advertise.clone().unwrap_or(own)
    }
}

impl EtcdSettings {
    fn new(settings: &Settings) -> anyhow::Result<Self> {
        let ca = settings.etcd_ca.clone().map(expand_home);
        let endpoint = |text: &str| {
            let scheme = if ca.is_some() { "https" } else { "http" };
            let text =
                if text.contains("://") { text.into() } else { format!("{scheme}://{text}") };
            // It is not quoted, since it may have a password.
            let url =
                Url::parse(&text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
            let url = url.context("an etcd endpoint must look like http://HOST:2379")?;
            ensure!(
                url.username().is_empty() && url.password().is_none(),
                "an etcd endpoint has a user in it; use --etcd-user-file"
            );
            ensure!(
                url.scheme() == scheme,
                "an https endpoint of etcd needs --etcd-ca, and an http one has none"
            );
            let host = url.host_str().unwrap_or("").trim_matches(['[', ']']);
            let is_local = host == "localhost"
                || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
            ensure!(
                is_local || ca.is_some() || settings.trusted_fabric,
                "the tenants' secrets would go to {url} in the clear; use https and --etcd-ca or, if you trust the network, --trusted-fabric"
            );
            Ok(url)
        };
        let listed = settings.etcd.iter().flat_map(|list| list.split(',')).map(str::trim);
        let endpoints: Vec<Url> =
            listed.filter(|text| !text.is_empty()).map(endpoint).collect::<Result<_, _>>()?;
        ensure!(!endpoints.is_empty(), "--etcd names no endpoint");
        let prefix =
            settings.etcd_prefix.as_deref().unwrap_or("/kvdock").trim().trim_end_matches('/');
        Ok(Self {
            endpoints,
            prefix: format!("{prefix}/"),
            ca,
            own: key_pair("etcd", &settings.etcd_cert, &settings.etcd_key)?,
            user_file: settings.etcd_user_file.clone().map(expand_home),
            joins: settings.join,
            weight: settings.weight,
        })
    }
}

/// Names ignore letter case.
pub(crate) fn check_name(name: &str) -> anyhow::Result<String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:[]".contains(&byte);
    let name = name.trim();
    ensure!(
        (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(is_allowed),
        "a node's name or address is 1 to {MAX_NAME} ASCII letters, digits or any of -_.:[]"
    );
    Ok(name.to_ascii_lowercase())
}

pub(crate) fn check_address(address: &str) -> anyhow::Result<String> {
    let address = check_name(address)?;
    let is_whole = |(host, port): (&str, &str)| {
        !["", "0.0.0.0", "[::]"].contains(&host) && port.parse().is_ok_and(|port: u16| port > 0)
    };
    ensure!(
        address.rsplit_once(':').is_some_and(is_whole),
        "{address:?} is not a HOST:PORT that hosts can connect to"
    );
    Ok(address)
}
