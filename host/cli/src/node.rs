//! The node that a command talks to.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use kvdock::{CacheIdentity, Client, Namespace, Options, Stats, Tls};
use kvdock_proto::size;

use crate::output::Value;

pub const HEADING: &str = "Options of every command";

#[derive(Debug, clap::Args)]
#[command(next_help_heading = HEADING)]
pub struct NodeArguments {
    /// The node, or several of a fleet with commas between [default: $KVDOCK_SERVER, or 127.0.0.1:7460]
    #[arg(long, global = true, value_name = "ADDR")]
    server: Option<String>,
    /// The tenant's token [default: $KVDOCK_TOKEN_FILE, or the default node's]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// auto, tcp, shm, rdma or doca [default: $KVDOCK_LINK, or auto: the fastest that works]
    #[arg(long, global = true, value_name = "LINK")]
    link: Option<String>,
    /// Keeps these blocks apart from those of other namespaces [default: default]
    #[arg(long, global = true, value_name = "NAME")]
    pub namespace: Option<String>,
    /// How long to wait for each answer
    #[arg(long, global = true, value_name = "TIME", default_value = "5s")]
    #[arg(value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Use TLS, and trust these certificates [default: $KVDOCK_TLS_CA]
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// This host's certificate, for mutual TLS [default: $KVDOCK_TLS_CERT]
    #[arg(long, global = true, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// That certificate's key [default: $KVDOCK_TLS_KEY]
    #[arg(long, global = true, value_name = "FILE")]
    tls_key: Option<PathBuf>,
}

impl NodeArguments {
    pub fn options(&self) -> anyhow::Result<Options> {
        let link = self.link.as_deref().map(Options::parse_link).transpose()?;
        let tls = Tls::locate([&self.tls_ca, &self.tls_cert, &self.tls_key].map(Clone::clone))?;
        let mut options =
            Options::locate_with(self.server.as_deref(), self.token_file.as_deref(), tls)?;
        (options.link, options.timeout) = (link.unwrap_or(options.link), self.timeout);
        Ok(options)
    }
}

/// Adds the node's address, unless the error has it.
pub fn at_node(address: &str, error: kvdock::Error) -> anyhow::Error {
    match error {
        kvdock::Error::Unreachable(_) => error.into(),
        _ => anyhow::Error::from(error).context(format!("node {address:?}")),
    }
}

/// A node that has answered.
#[derive(Debug)]
pub struct Node {
    client: Client,
    server: String,
    namespace: String,
    stats: Stats,
}

impl Node {
    pub fn connect(arguments: &NodeArguments, threads: u16) -> anyhow::Result<Self> {
        let mut options = arguments.options()?;
        options.lanes = NonZeroUsize::new(threads.into()).unwrap_or(NonZeroUsize::MIN);
        let server = options.server.clone();
        let client = Client::new(options)?;
        let stats = client.stats().map_err(|error| at_node(&server, error))?;
        Ok(Self {
            client,
            server,
            namespace: arguments.namespace.clone().unwrap_or_else(|| "default".into()),
            stats,
        })
    }

    /// The blocks of one kind of command, so that a benchmark never meets a user's blocks.
    pub fn blocks(&self, kind: &str) -> anyhow::Result<Namespace> {
        Ok(self.client.namespace(self.identity(self.client.tenant(), kind))?)
    }

    pub fn identity(&self, tenant: &str, kind: &str) -> CacheIdentity {
        CacheIdentity::opaque(tenant, &format!("kvdock {kind}\0{}", self.namespace))
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn server(&self) -> &str {
        &self.server
    }

    /// As they were when it answered.
    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// The link in use.
    pub fn link(&self) -> Value {
        Value::Text(self.stats.links.iter().map(|link| link.name()).collect::<Vec<_>>().join("+"))
    }

    pub fn is_on_tcp(&self) -> bool {
        self.stats.links == [kvdock::Link::Tcp]
    }

    pub fn largest_block(&self) -> u64 {
        self.stats.largest_block as u64
    }

    /// Checks a `--block-size`.
    pub fn block_size(&self, bytes: u64) -> anyhow::Result<usize> {
        ensure!(bytes > 0, "--block-size must be at least 1 byte");
        self.check_size(bytes).context("--block-size is too large")?;
        Ok(bytes.try_into()?)
    }

    pub fn check_size(&self, bytes: u64) -> anyhow::Result<()> {
        let largest = self.largest_block();
        let remedy = if largest < kvdock_proto::MAX_BLOCK.into() {
            "; give the node more --memory and --flash-size or fewer --shards, or the tenant a higher cap"
        } else {
            ""
        };
        ensure!(bytes <= largest, "the node's largest block is {}{remedy}", size::format(largest));
        Ok(())
    }
}
