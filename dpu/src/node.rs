//! Starts and stops a node's threads.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, bail};
use kvdock_proto::{Link, size};

use crate::common::doorbell::Doorbell;
use crate::common::events::Reporter;
use crate::config::machine;
use crate::config::{Config, DEFAULT_TENANT};
use crate::control::{Bootstrap, Control, OwnRun, Shards};
use crate::net::acceptor::{Acceptor, Terms};
use crate::net::hardware::{Hardware, Offers};
use crate::net::listener::{Listener, bind};
use crate::shard::{Worker, WorkerReport};
use crate::storage::data_dir::DataDir;
use crate::storage::device_history::Past;
use crate::storage::{Storage, Stores};

/// A running node. Dropping it drains it.
#[derive(Debug)]
pub struct Node {
    address: SocketAddr,
    stop: Doorbell,
    threads: Vec<JoinHandle<()>>,
    _data_dir: Arc<DataDir>,
}

impl Node {
    /// Returns once the node serves.
    pub fn start(config: &Config) -> anyhow::Result<Self> {
        let open_files = machine::raise_file_limit();
        let (tcp, address) = Listener::tcp(config.listen)?;
        let admin = config.admin.map(|address| bind(address, "--admin")).transpose()?;
        let data_dir = Arc::new(DataDir::open(&config.data_dir)?);
        let (unix, shm_offer) = listen_for_shm(config)?.unzip();
        let mut hardware = Hardware::open(&config.links, shm_offer)?;
        let (mut past, stores) = (Past::read(&data_dir)?, Stores::find(config)?);
        let inheritance = if past.is_new { stores.inheritance(config)? } else { None };
        let bootstrap = Bootstrap::new(config, data_dir.clone(), address, &mut past, inheritance)?;
        let token_file = data_dir.token_path(DEFAULT_TENANT);
        let started = Instant::now();
        let (reporter, events) = Reporter::new();
        let Storage { shards, recorder, device_history, start } =
            stores.open((config, &data_dir), &bootstrap, past, &reporter)?;
        let (shard_count, largest_block) = (shards.len(), shards[0].0.largest_block(u64::MAX));

        let stop = Doorbell::new()?;
        let mut node = Self { address, stop, threads: Vec::new(), _data_dir: data_dir };
        // Dropped before the node if the start fails, so that no shard waits for it.
        let (recorder, new_salts) = recorder.unzip();
        let (mut inboxes, mut reports) = (Vec::new(), Vec::new());
        let mut control_of_shards = Shards::new(&shards[0].0);
        for shard in shards {
            let name = format!("shard-{}", shard.0.shard);
            let (inbox, jobs, report, run) =
                Worker::prepare(shard, hardware.clone(), config.clone(), reporter.clone());
            node.spawn(name, run)?;
            inboxes.push(inbox);
            control_of_shards.add(jobs);
            reports.push(report);
        }
        let reports = reports.iter().map(|report| report.recv()?);
        let reports: Vec<WorkerReport> = reports.collect::<Result<_, _>>()?;
        let failed: Vec<_> = reports.iter().flat_map(|report| &report.failed_links).collect();
        hardware.leave_out(&failed)?;
        let offers = hardware.offers();
        let mut links: Vec<_> =
            offers.iter().map(|offer| offer.link.name()).chain(["tcp"]).collect();
        links.dedup();
        let blocks: u64 = reports.iter().map(|report| report.recovered.0).sum();
        if let Some(driver) = reports[0].flash_driver {
            let tables = size::format(reports.iter().map(|report| report.recovered.1).sum());
            let milliseconds = crate::common::milliseconds(started.elapsed());
            tracing::info!(%driver, blocks, tables, milliseconds, "flash ready");
        }
        if let Some(mut recorder) = recorder {
            recorder.begin(blocks == 0)?;
            let (reporter, drain_timeout) = (reporter.clone(), config.drain_timeout);
            node.spawn("recorder".into(), move || recorder.run(reporter, drain_timeout))?;
        }
        let own = OwnRun { device_history, start, new_salts };
        let (control, run) = Control::prepare(
            (bootstrap, own),
            control_of_shards,
            admin,
            events,
            node.stop.clone(),
        )?;
        node.spawn("control".into(), run)?;
        let Control { auth_table, requests, is_ready } = control;
        is_ready.recv()??;
        let listeners = unix.into_iter().chain([tcp]).collect();
        let offers = Offers::new(Arc::new(offers).into());
        if let Some(watch) = hardware.watcher(offers.clone(), node.stop.clone()) {
            node.spawn("rdma-ports".into(), watch)?;
        }
        let terms = Terms { auth_table, takes_plain: config.security.takes_plain(), offers };
        let acceptor =
            Acceptor::new(listeners, node.stop.clone(), terms, (inboxes, requests), reporter);
        node.spawn("acceptor".into(), || acceptor.run())?;

        tracing::info!(
            version = %env!("CARGO_PKG_VERSION"),
            links = %links.join(","),
            shards = shard_count,
            memory = size::format(config.memory),
            largest_block = size::format(largest_block.into()),
            reserved_huge_pages = reports.iter().all(|report| report.has_reserved_pages),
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

    /// Takes no new work, lets requests in progress finish, saves what it holds, and frees everything.
    pub fn stop(self) {}

    fn spawn(&mut self, name: String, run: impl FnOnce() + Send + 'static) -> anyhow::Result<()> {
        let thread = thread::Builder::new().name(name).spawn(run);
        self.threads.push(thread.context("cannot start a thread; lower --shards")?);
        Ok(())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // The acceptor and the control plane end, and each shard drains when it finds its inbox closed.
        self.stop.ring();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn listen_for_shm(config: &Config) -> anyhow::Result<Option<(Listener, Vec<u8>)>> {
    let settings = &config.links;
    match settings
        .tried
        .contains(&Link::Shm)
        .then(|| Listener::unix(settings.shm_socket.as_deref()))
    {
        Some(Err(error)) if settings.required.contains(&Link::Shm) => {
            let at = settings.shm_socket.as_ref().map(|path| format!(" at {path:?}"));
            let at = at.unwrap_or_default();
            bail!(
                "cannot make the socket for shared memory{at}: {error}; pass another --shm-socket"
            )
        }
        Some(Err(error)) => {
            tracing::warn!("not offering shared memory: {error}");
            Ok(None)
        }
        listening => Ok(listening.transpose()?),
    }
}
