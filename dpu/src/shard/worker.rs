//! A shard's thread: it owns the shard, its arena and its connections, and moves their bytes.

#![allow(unsafe_code)]

use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::Context;
use kvdock_core::stream::StreamServer;
use kvdock_core::{Denial, Erased, Shard, ShardConfig, TenantId};
use kvdock_proto::Link;

use crate::common::arena::Arena;
use crate::common::arena::SINK_LEN;
use crate::common::caller::Caller;
use crate::common::doorbell::Doorbell;
use crate::common::events::{Event, Reporter};
use crate::common::{milliseconds, wall_time};
use crate::config::Config;
use crate::config::machine;
use crate::net::connections::{Connections, Serving};
use crate::net::hardware::Hardware;
use crate::net::inbox::Inbox;
use crate::net::latency::Latencies;
use crate::net::peer::Arrival;
use crate::shard::storage_io::Tiers;
use crate::storage::TierParts;

const INBOX_LEN: usize = 1024;

/// What the control plane has a shard's thread do, between two turns.
pub(crate) type Job = Box<dyn FnOnce(&mut Worker) + Send>;

/// The control plane's way to a shard.
pub(crate) type Jobs = (SyncSender<Job>, Doorbell);

type Started = Receiver<anyhow::Result<WorkerReport>>;

/// What a shard got from the machine.
#[derive(Debug)]
pub(crate) struct WorkerReport {
    /// The links that it could not open.
    pub failed_links: Vec<(Link, io::Error)>,
    pub has_reserved_pages: bool,
    pub flash_driver: Option<&'static str>,
    /// Blocks found on flash, and the bytes read to find them.
    pub recovered: (u64, u64),
}

pub(crate) struct Worker {
    pub server: StreamServer,
    /// These two are dropped before the arena.
    connections: Connections,
    tiers: Tiers,
    /// The shard's memory, and after it the sink that refused payloads are read into.
    arena: Arena,
    latencies: Latencies,
    started: Instant,
    reporter: Reporter,
}

impl Worker {
    /// Gives the shard's inboxes, the channel that says when it has started, and its thread's body.
    pub fn prepare(
        (shard, tiers, doorbell): (ShardConfig, TierParts, Doorbell),
        hardware: Hardware,
        config: Config,
        refusals: Reporter,
    ) -> (Inbox, Jobs, Started, impl FnOnce() + Send + use<>) {
        let (sender, arrivals) = mpsc::sync_channel(INBOX_LEN);
        let inbox = Inbox::new(sender, doorbell.clone());
        let (sender, jobs) = mpsc::sync_channel(INBOX_LEN);
        let post = (sender, doorbell.clone());
        let (reporter, report) = mpsc::channel();
        let run = move || match Self::new(shard, tiers, doorbell, &hardware, &config, refusals) {
            Err(error) => drop(reporter.send(Err(error))),
            Ok((mut worker, report)) => {
                let served = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                    worker.turn_while(|worker| worker.server.shard().is_starting())?;
                    let recovered = worker.server.shard().recovered();
                    drop(reporter.send(Ok(WorkerReport { recovered, ..report })));
                    worker.serve(&arrivals, jobs, config.drain_timeout)?;
                    worker.save()
                }));
                if !matches!(served, Ok(Ok(()))) {
                    // A device may still be writing to the arena, so it must not be unmapped.
                    tracing::error!("a shard cannot go on: {served:?}");
                    std::process::abort();
                }
                if !worker.tiers.is_idle() || worker.server.has_connections() {
                    // So may a device that hangs.
                    std::mem::forget(worker);
                }
            }
        };
        (inbox, post, report, run)
    }

    fn new(
        shard: ShardConfig,
        tiers: TierParts,
        doorbell: Doorbell,
        hardware: &Hardware,
        config: &Config,
        reporter: Reporter,
    ) -> anyhow::Result<(Self, WorkerReport)> {
        // First, so that the arena comes from the memory that is nearest to that core.
        if let Some(&core) = config.cores.iter().cycle().nth(shard.shard.into()) {
            machine::pin_to(core)
                .with_context(|| format!("cannot use core {core}; change --cores"))?;
        }
        let (max_links, sink_start) = (shard.max_in_flight, shard.driver_bytes());
        let arena =
            Arena::new(sink_start + SINK_LEN).context("cannot take memory; lower --memory")?;
        // SAFETY: the worker has this one arena, drops it last, and is not dropped unless idle.
        let (ports, failed_links) = unsafe { hardware.ports(&arena) };
        let connections =
            Connections::new(ports, doorbell.clone(), max_links, sink_start, reporter.clone())?;
        // SAFETY: as above.
        let tiers =
            unsafe { Tiers::new(tiers, &arena, &doorbell) }.context("cannot start flash I/O")?;
        let report = WorkerReport {
            failed_links,
            has_reserved_pages: arena.is_reserved,
            flash_driver: tiers.flash_driver,
            recovered: (0, 0),
        };
        let mut server = StreamServer::new(shard, milliseconds(config.stall_timeout));
        server.with_shard(|shard| shard.handle_wall_time(wall_time()));
        let (latencies, started) = (Latencies::new(), Instant::now());
        Ok((Self { server, connections, tiers, arena, latencies, started, reporter }, report))
    }

    /// The tenant's gauges, counters and latencies.
    pub fn usage(&self, tenant: TenantId) -> Vec<(String, u64)> {
        let mut usage = self.server.shard().stats(tenant);
        usage.extend(self.latencies.counters(tenant));
        usage
    }

    pub fn with_memory<T>(&mut self, act: impl FnOnce(&mut Shard, &mut Arena) -> T) -> T {
        self.server.with_shard(|shard| act(shard, &mut self.arena))
    }

    /// Waits for something to happen, and takes it in.
    fn wait(&mut self) -> io::Result<()> {
        let nap = Duration::from_millis(self.server.nap_ms());
        self.connections.wait(nap.min(self.tiers.longest_nap()))?;
        let now = Instant::now();
        self.latencies.handle_wake(now, &mut self.server);
        self.server.with_shard(|shard| shard.handle_wall_time(wall_time()));
        self.server.handle_time(milliseconds(now - self.started));
        let Self { connections, server, arena, latencies, .. } = self;
        connections.serve_round(now, &mut Serving { server, arena, latencies });
        Ok(())
    }

    /// Runs the slower tiers, and goes on with each connection that was waiting.
    fn work(&mut self) {
        self.server.with_shard(|shard| self.tiers.turn(shard, &mut self.arena));
        let Self { connections, server, arena, latencies, .. } = self;
        connections.resume_woken(&mut Serving { server, arena, latencies });
    }

    fn turn_while(&mut self, mut goes_on: impl FnMut(&mut Self) -> bool) -> io::Result<()> {
        self.work();
        while goes_on(self) {
            self.wait()?;
            self.work();
        }
        Ok(())
    }

    fn save(&mut self) -> io::Result<()> {
        self.turn_while(|worker| !worker.tiers.leave_recorder())?;
        self.server.with_shard(Shard::save_all);
        self.turn_while(|worker| !worker.server.shard().is_saved() || worker.tiers.is_recording())
    }

    /// Returns once the inbox has closed and every connection has ended, or hangs in its device.
    fn serve(
        &mut self,
        arrivals: &Receiver<Box<Arrival>>,
        jobs: Receiver<Job>,
        drain_timeout: Duration,
    ) -> io::Result<()> {
        const TIME_TO_STOP: Duration = Duration::from_secs(10);
        while self.admit_all(arrivals) {
            let started = Instant::now();
            self.work();
            // An erase works in slices that are far longer than a turn, so payloads get as long.
            let until = started + 2 * started.elapsed();
            self.wait()?;
            while self.connections.has_payloads() && Instant::now() < until {
                self.wait()?;
            }
            jobs.try_iter().for_each(|job| job(self));
            self.report_for_audit();
            while let Some(sighting) = self.server.with_shard(Shard::poll_sighting) {
                let tenant = self.server.shard().tenants()[sighting.tenant].name.clone();
                self.reporter.tell(Event::Sighted(tenant, sighting));
            }
            self.connections.sweep_closing();
        }
        drop(jobs);
        let since = Instant::now();
        self.server.drain();
        self.turn_while(|worker| {
            since.elapsed() < drain_timeout
                && (worker.server.has_connections() || worker.connections.sweep_closing())
        })?;
        let since = Instant::now();
        self.server.abort();
        self.turn_while(|worker| since.elapsed() < TIME_TO_STOP && worker.server.has_connections())
    }

    fn report_for_audit(&mut self) {
        while let Some(Erased { tenant, credential, cache_salts }) =
            self.server.with_shard(Shard::poll_erased)
        {
            let credential = Some((self.server.shard().tenants()[tenant].name.clone(), credential));
            self.reporter.tell(Event::Erased(Caller { address: None, credential }, cache_salts));
        }
        while let Some(Denial { tenant, credential, op }) =
            self.server.with_shard(Shard::poll_denial)
        {
            let credential = Some((self.server.shard().tenants()[tenant].name.clone(), credential));
            self.reporter.audit(
                &Caller { address: None, credential },
                serde_json::json!({"cause": "denied", "op": op.name()}),
            );
        }
    }

    /// False once the inbox has closed.
    fn admit_all(&mut self, arrivals: &Receiver<Box<Arrival>>) -> bool {
        loop {
            match arrivals.try_recv() {
                Ok(arrival) => self.connections.admit(*arrival, &mut self.server),
                Err(error) => return error == TryRecvError::Empty,
            }
        }
    }
}
