//! Starts and stops a node's threads.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::thread::{self, JoinHandle};

use anyhow::{Context, anyhow, ensure};
use kvdock_core::{ShardConfig, TenantConfig};
use kvdock_proto::{Token, size};

use crate::config::{Config, DEFAULT_TENANT, Tenant};
use crate::data_dir::DataDir;
use crate::doorbell::Doorbell;
use crate::machine;
use crate::tcp::{Acceptor, Worker, WorkerReport};

/// An id's high bits are the number of the node's start, so that none repeats across restarts.
const START_SHIFT: u32 = 44;
/// Below them, a session id has its shard's number.
const SHARD_SHIFT: u32 = 32;

/// A running node. Dropping it drains it.
#[derive(Debug)]
pub struct Node {
    address: SocketAddr,
    stop: Doorbell,
    threads: Vec<JoinHandle<()>>,
    _data_dir: DataDir,
}

impl Node {
    /// Returns once the node serves.
    pub fn start(config: &Config) -> anyhow::Result<Self> {
        let open_files = machine::raise_file_limit();
        let listener = listen(config.listen)?;
        let data_dir = DataDir::open(&config.data_dir)?;
        let tokens = config.tenants.iter().map(|tenant| data_dir.token(&tenant.name));
        let tokens: Vec<Token> = tokens.collect::<Result<_, _>>()?;
        let token_file = data_dir.token_path(DEFAULT_TENANT);
        let start = u64::from(data_dir.count_start()?);
        ensure!(
            start < u64::MAX >> START_SHIFT,
            "this data directory has used up its ids in {start} starts; move to a new --data-dir"
        );
        let incarnation = start << START_SHIFT | random()? >> (u64::BITS - START_SHIFT);

        let (address, stop) = (listener.local_addr()?, Doorbell::new()?);
        let mut node = Self { address, stop, threads: Vec::new(), _data_dir: data_dir };
        let (mut inboxes, mut reports) = (Vec::new(), Vec::new());
        for shard in 0..config.shards {
            let shard_config = shard_config(config, &tokens, shard, incarnation)?;
            let (inbox, report, run) = Worker::prepare(shard_config, config)?;
            node.spawn(format!("shard-{shard}"), run)?;
            inboxes.push(inbox);
            reports.push(report);
        }
        let reports = reports.iter().map(|report| report.recv()?);
        let reports: Vec<WorkerReport> = reports.collect::<Result<_, _>>()?;
        let acceptor = Acceptor::new(listener, node.stop.clone(), tokens, inboxes)?;
        node.spawn("acceptor".into(), || acceptor.run())?;

        if let Some(reason) = reports.iter().find_map(|report| report.no_uring.as_ref()) {
            tracing::warn!("using epoll, because io_uring is not usable: {reason}");
        }
        let all = |has: fn(&WorkerReport) -> bool| reports.iter().all(has);
        tracing::info!(
            version = %env!("CARGO_PKG_VERSION"),
            io = %if all(|report| report.has_uring) { "io_uring" } else { "epoll" },
            shards = config.shards,
            memory = size::format(config.memory),
            largest_block = size::format(config.shard_memory.limits().max_block.into()),
            reserved_huge_pages = all(|report| report.has_reserved_pages),
            open_files,
            ?token_file,
            "started"
        );
        Ok(node)
    }

    /// Where hosts connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Takes no new work, lets requests in progress finish, and frees everything.
    pub fn stop(self) {}

    fn spawn(&mut self, name: String, run: impl FnOnce() + Send + 'static) -> anyhow::Result<()> {
        let thread = thread::Builder::new().name(name).spawn(run);
        self.threads.push(thread.context("cannot start a thread; lower --shards")?);
        Ok(())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // The acceptor ends, and each shard drains when it finds its inbox closed.
        self.stop.ring();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!(
                "address {address} is already in use; stop what has it or pass another --listen"
            )
        }
        _ => anyhow!("cannot listen on {address}: {error}; pass another --listen"),
    })
}

fn shard_config(
    config: &Config,
    tokens: &[Token],
    shard: u16,
    incarnation: u64,
) -> anyhow::Result<ShardConfig> {
    let shards = config.shards;
    let tenant = |(tenant, token): (&Tenant, &Token)| TenantConfig {
        name: tenant.name.clone(),
        credentials: vec![token.id()],
        guaranteed: tenant.guaranteed / u64::from(shards),
        cap: tenant.cap / u64::from(shards),
    };
    let first_id = incarnation >> START_SHIFT << START_SHIFT;
    let first_session = first_id + (u64::from(shard) << SHARD_SHIFT);
    Ok(ShardConfig {
        shard,
        shards,
        incarnation,
        generations: first_id..first_id + (1 << START_SHIFT),
        session_ids: first_session..first_session + (1 << SHARD_SHIFT),
        hash_seed: random()?,
        max_exchanges: config.max_connections,
        // As many again can wait to be resumed.
        max_sessions: 2 * config.max_connections,
        ..ShardConfig::new(
            config.shard_memory,
            config.tenants.iter().zip(tokens).map(tenant).collect(),
        )
    })
}

fn random() -> anyhow::Result<u64> {
    getrandom::u64().map_err(|error| anyhow!("no random bytes: {error}"))
}
