//! Grows a fleet of real nodes under load, and looks at what each change does to old sessions.

mod hosts;
mod nodes;
mod probe;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fastrand::Rng;
use kvdock::{CacheIdentity, Client, Options, Status};
use kvdock_proto::counters::{Counter, Snapshot};
use kvdock_proto::{Op, Placement};
use serde_json::{Value, json};

use self::hosts::{Hosts, contents};
use self::nodes::Nodes;
use self::probe::{Answer, Probe};
use crate::command::{DESCRIBED, Verdict};

const STAGES: [usize; 3] = [1, 3, 10];
const TIMEOUT: Duration = Duration::from_secs(30);
/// Blocks that are stored before each change, and loaded after it.
const WITNESSES: usize = 2000;
/// More than two sockets hold, so that a read of it that is not taken stays pinned.
const LARGE: usize = 12 << 20;
const SMALL: usize = 1000;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// The kvdockd to start [default: the one beside this program, or on PATH]
    #[arg(long, value_name = "FILE")]
    pub kvdockd: Option<PathBuf>,
    /// auto, tcp or shm
    #[arg(long, value_name = "LINK", default_value = "auto")]
    link: String,
}

struct Run<'a> {
    nodes: Nodes,
    client: Client,
    hosts: &'a Hosts,
    failures: Vec<String>,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<Verdict> {
    let link = Options::parse_link(&arguments.link)?;
    let nodes = Nodes::start(arguments.kvdockd.clone())?;
    let mut options = Options::new(&nodes.routes.nodes[0].address, nodes.token.clone());
    options.link = link;
    let client = Client::new(options)?;
    let hosts = &Hosts::new(client.namespace(CacheIdentity::opaque("default", "scale"))?);
    let mut run = Run { nodes, client, hosts, failures: Vec::new() };
    let stages: anyhow::Result<Vec<Value>> = std::thread::scope(|scope| {
        (0..2).for_each(|seed| drop(scope.spawn(move || hosts.keep_busy(Rng::with_seed(seed)))));
        let stages = STAGES
            .iter()
            .map(|&count| run.stage(count).with_context(|| format!("with {count} nodes")))
            .collect();
        hosts.is_done.store(true, Relaxed);
        stages
    });
    let (wrong, errors) = (
        hosts.wrong_blocks.load(Relaxed),
        hosts.errors.lock().map(|errors| errors.clone()).unwrap_or_default(),
    );
    run.check(wrong == 0, "a hit had wrong bytes");
    run.failures
        .extend(errors.iter().take(DESCRIBED).map(|error| format!("a host met an error: {error}")));
    let fields = json!({"stages": stages?, "calls": hosts.calls.load(Relaxed), "host_errors": errors.len(), "wrong_blocks": wrong});
    Ok(Verdict { fields, failures: run.failures })
}

impl Run<'_> {
    fn stage(&mut self, count: usize) -> anyhow::Result<Value> {
        let (before, old) = (self.nodes.routes.nodes.len(), Placement::new(&self.nodes.routes));
        let mut shown = if before < count { self.grow(count)? } else { json!({}) };
        let witnesses: Vec<_> =
            (0..WITNESSES).map(|n| self.hosts.id(&format!("witness {n}"))).collect();
        let missed = self.hosts.serve(&witnesses, SMALL);
        let still_missing = self.hosts.serve(&witnesses, SMALL);
        self.check(still_missing == 0, "a recomputed block still missed");
        if before < count {
            let (new, spans) = (Placement::new(&self.nodes.routes), self.nodes.routes.spans);
            let keys = witnesses.iter().map(|id| id.placement_keys().under(spans));
            let remapped = keys.filter(|&key| old.owner(key, |_| true) != new.owner(key, |_| true));
            self.check(missed == 0, "a block missed after the change");
            let (remapped, least) =
                (remapped.count() as f64 / WITNESSES as f64, 1.0 - before as f64 / count as f64);
            self.check(
                remapped <= 1.1 * least,
                "over 10% more blocks than the least were remapped",
            );
            (shown["remapped"], shown["least_remapped"]) =
                (json!(remapped), json!((least * 1e4).round() / 1e4));
            shown["recomputed"] = json!(missed);
        }
        let round_trips = (0..count).map(|at| self.round_trip(at)).sum::<anyhow::Result<u64>>()?;
        let stats = self.client.stats()?;
        self.check(
            (stats.shards, stats.epoch) == (count, self.nodes.routes.epoch),
            "the host does not have the new table",
        );
        let mut stage =
            json!({"shards": stats.shards, "epoch": stats.epoch, "round_trips": round_trips});
        shown
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| stage[name] = value.clone());
        Ok(stage)
    }

    /// Each old node has a read and a write half done when the table changes.
    fn grow(&mut self, count: usize) -> anyhow::Result<Value> {
        let (old_epoch, old_count) = (self.nodes.routes.epoch, self.nodes.routes.nodes.len());
        let addresses = self.nodes.start_spares(count)?;
        let (read, written) =
            (self.hosts.id("read"), self.hosts.id(&format!("written in {old_epoch}")));
        let (large, mut transfers) = (contents(&read, LARGE), Vec::new());
        for address in &addresses[..old_count] {
            let (mut reader, mut writer) = (self.probe(address)?, self.probe(address)?);
            reader
                .request(Op::Put, &read, &large)
                .and_then(|()| reader.send(&large))
                .and_then(|()| reader.answer())?;
            reader.request(Op::Get, &read, &large)?;
            ensure!(reader.answer()? == Answer::Reply(Status::Ok), "a large block was not kept");
            writer
                .request(Op::Put, &written, &large[..SMALL])
                .and_then(|()| writer.send(&large[..SMALL / 2]))?;
            transfers.push((reader, writer));
        }
        let pinned = Snapshot(&self.client.stats()?.counters).count(Counter::PinnedBytes);
        ensure!(
            pinned >= (old_count * LARGE) as u64,
            "the reads hold no pins, as if this machine's sockets held 12 MiB"
        );

        self.nodes.publish(&addresses)?;
        let (mut drained, mut fenced, mut refused, mut kept) = (0, 0, 0, 0);
        let mut ends = Vec::new();
        for ((mut reader, mut writer), address) in transfers.into_iter().zip(&addresses) {
            drained += self.check(reader.receives(&large), "a read was cut short by the change");
            self.probe_in_this_epoch(address)?;
            ends.push(writer.send(&large[SMALL / 2..SMALL]).and_then(|()| writer.answer())?);
            let is_refused = reader.look_up(&read)? == Answer::Reply(Status::WrongEpoch);
            refused += self.check(is_refused, "an old session went on in its epoch");
            reader.epoch = self.nodes.routes.epoch;
            let is_served = reader.look_up(&read)? == Answer::Reply(Status::Ok);
            kept += self.check(is_served, "a session did not outlast the change");
        }
        for (at, address) in addresses.iter().enumerate() {
            let mut probe = self.probe_in_this_epoch(address)?;
            if let Some(end) = ends.get(at) {
                let is_absent = probe.look_up(&written)? == Answer::Reply(Status::Absent);
                fenced += self.check(
                    *end == Answer::Reply(Status::Aborted) && is_absent,
                    "a pending write was not fenced",
                );
            }
            probe.epoch = old_epoch;
            refused += self.check(
                probe.look_up(&read)? == Answer::Reply(Status::WrongEpoch),
                "an old epoch was served",
            );
        }
        Ok(
            json!({"drained_pins": drained, "fenced_writes": fenced, "refused_old_epochs": refused, "kept_sessions": kept}),
        )
    }

    /// Through the shim, of a block that must end up on this node.
    fn round_trip(&mut self, at: usize) -> anyhow::Result<u64> {
        let (placement, epoch) = (Placement::new(&self.nodes.routes), self.nodes.routes.epoch);
        let mut ids = (0..100_000).map(|n| self.hosts.id(&format!("trip {n} in {epoch}")));
        let id = ids
            .find(|id| {
                placement.owner(id.placement_keys().under(self.nodes.routes.spans), |_| true)
                    == Some(at)
            })
            .context("a node gets no block")?;
        let misses = [(); 2].map(|()| self.hosts.serve(&[id], 1 << 20));
        let is_there = self.probe(&self.nodes.routes.nodes[at].address)?.look_up(&id)?
            == Answer::Reply(Status::Ok);
        Ok(self.check(misses == [1, 0] && is_there, "a block did not go to its node and back"))
    }

    fn probe(&self, address: &str) -> anyhow::Result<Probe> {
        Probe::open(address, &self.nodes.token, self.hosts.cache.keys().identity())
    }

    fn probe_in_this_epoch(&self, address: &str) -> anyhow::Result<Probe> {
        let started = Instant::now();
        loop {
            if let Some(probe) =
                self.probe(address).ok().filter(|probe| probe.epoch == self.nodes.routes.epoch)
            {
                return Ok(probe);
            }
            ensure!(started.elapsed() < TIMEOUT, "node {address} did not take the new table");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// One if it holds.
    fn check(&mut self, holds: bool, failure: &str) -> u64 {
        if !holds {
            self.failures.push(format!("at epoch {}, {failure}", self.nodes.routes.epoch));
        }
        holds.into()
    }
}
