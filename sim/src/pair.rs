//! Plays the same scripts, one call at a time, against the simulator and a real node.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use fastrand::Rng;
use kvdock::router::{Ask, Call};
use kvdock::{Client, Options, Outcome, Stats};
use kvdock_core::MemoryPlan;
use kvdock_proto::counters::{Counter, Snapshot, Tier, outcome_name};
use kvdock_proto::{Item, Op};
use serde_json::json;

use crate::command::{DESCRIBED, Verdict};
use crate::oracle::judge;
use crate::own_node::OwnNode;
use crate::plan::{Plan, token};
use crate::record::Record;
use crate::workload::{Order, Workload, keep_generations, keyspaces};
use crate::world::World;

const CALLS_PER_SCRIPT: usize = 150;
const TIMEOUT: Duration = Duration::from_secs(30);
const TIME_TO_ERASE: Duration = Duration::from_secs(5);
/// A script ends long before this, so nothing lapses on one side only.
const RESERVE_MS: u32 = 60_000;
/// These compare only on a node that has nothing but the scripts in it.
const GAUGES: [Counter; 9] = [
    Counter::RetainedBlocks,
    Counter::PinnedBytes,
    Counter::Blocks,
    Counter::BlockBytes,
    Counter::UsedBytes,
    Counter::CapacityBytes,
    Counter::GuaranteedBytes,
    Counter::Namespaces,
    Counter::Evictions,
];

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// A running node, whose tenant must be otherwise idle [default: start a small kvdockd]
    #[arg(long, value_name = "ADDR")]
    server: Option<String>,
    /// That node's token [default: $KVDOCK_TOKEN_FILE, or the default node's]
    #[arg(long, value_name = "FILE", requires = "server")]
    token_file: Option<PathBuf>,
    /// The kvdockd to start [default: the one beside this program, or on PATH]
    #[arg(long, value_name = "FILE", conflicts_with = "server")]
    pub kvdockd: Option<PathBuf>,
    /// auto, tcp, shm, rdma or doca [default: $KVDOCK_LINK, or auto]
    #[arg(long, value_name = "LINK")]
    link: Option<String>,
    /// Flags for the kvdockd that it starts, such as those of a link
    #[arg(last = true, value_name = "FLAGS", conflicts_with = "server")]
    flags: Vec<String>,
}

/// It has the smallest size, so that the scripts make it evict, and one shard, since what several
/// tell each other about eviction depends on timing.
fn start_node(arguments: &Arguments) -> anyhow::Result<(Option<OwnNode>, Options)> {
    let mut flags = vec!["--listen=127.0.0.1:0".into(), format!("--memory={}", MemoryPlan::MIN)];
    flags.extend_from_slice(&arguments.flags);
    let node = OwnNode::start(arguments.kvdockd.as_deref(), tempfile::tempdir()?, &flags)?;
    let options = Options::locate(Some(&node.address), Some(&node.directory.path().join("token")))?;
    Ok((Some(node), options))
}

struct Pairing {
    client: Client,
    world: World,
    is_own_node: bool,
    longest_block: u32,
    operations: u64,
    mismatches: Vec<String>,
}

pub fn run(seeds: RangeInclusive<u64>, arguments: &Arguments) -> anyhow::Result<Verdict> {
    let (own_node, mut options) = match &arguments.server {
        Some(server) => (None, Options::locate(Some(server), arguments.token_file.as_deref())?),
        None => start_node(arguments)?,
    };
    // One lane has one session on each shard, as the simulated host does.
    (options.lanes, options.timeout) = (std::num::NonZeroUsize::MIN, TIMEOUT);
    options.link = arguments.link.as_deref().map_or(Ok(options.link), Options::parse_link)?;
    let server = options.server.clone();
    let client = Client::new(options)?;
    let shape = client.stats().with_context(|| format!("node {server:?}"))?;
    let (shards, largest) = (u16::try_from(shape.shards)?, u32::try_from(shape.largest_block)?);
    let link = shape.links.iter().map(|link| link.name()).collect::<Vec<_>>().join("+");
    let (memory, longest_block) = match own_node {
        Some(_) => (MemoryPlan::within(MemoryPlan::MIN).context("no plan")?, largest + 50_000),
        // What else is in that node is unknown, so the scripts stay far from evicting their own.
        None => (MemoryPlan::of_pages(8192), (largest / 64).clamp(1, 300_000)),
    };
    let world = World::new(Plan::calm(memory, shards), Rng::with_seed(0), Record::new());
    let is_own_node = own_node.is_some();
    let mut pairing = Pairing {
        client,
        world,
        is_own_node,
        longest_block,
        operations: 0,
        mismatches: Vec::new(),
    };
    let mut count = 0u64;
    for seed in seeds {
        count += 1;
        let played =
            judge(|| pairing.play(seed)).map_err(|broken| anyhow!("in the simulator, {broken}"));
        played.and_then(|played| played).with_context(|| format!("script {seed}"))?;
    }
    let Pairing { operations, mut mismatches, .. } = pairing;
    let fields = json!({"server": server, "link": link, "seeds": count, "operations": operations, "mismatches": mismatches.len()});
    mismatches.truncate(DESCRIBED);
    Ok(Verdict { fields, failures: mismatches })
}

impl Pairing {
    fn play(&mut self, seed: u64) -> anyhow::Result<()> {
        // A label of its own keeps a run from meeting what an earlier one left in the node.
        let label = format!("pair {seed} {}", fastrand::u64(..));
        let keys =
            [keyspaces(token(0, 0).tenant(), &label), keyspaces(self.client.tenant(), &label)];
        let before = self.counters()?;
        let mut rng = Rng::with_seed(seed);
        let workload = Workload::new(&mut rng, self.longest_block);
        // Generations differ between nodes, so each side uses its own.
        let (mut generations, mut leftovers) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
        for step in 0..CALLS_PER_SCRIPT {
            let (mut calls, mut forks) = (Vec::new(), [rng.clone(), rng.clone()]);
            for side in 0..2 {
                let mut order = workload.draw(&mut forks[side], &mut generations[side]);
                if order.op != Op::Lookup {
                    order.reserve_ms = RESERVE_MS;
                }
                // The order of eviction within a chain depends on the time between calls.
                order.blocks.iter_mut().for_each(|(item, _)| item.depth = 0);
                let (namespace, op) = (order.namespace, order.op);
                // A release goes through its namespaces by their digests, which differ by side.
                if matches!(op, Op::Retain | Op::Release) {
                    let own = (namespace as u64) << u32::BITS;
                    order.blocks.iter_mut().for_each(|(item, _)| item.generation += own);
                }
                let call = self.call(side, order.into_call(&keys[side][namespace], TIMEOUT))?;
                keep_generations(&mut generations[side], namespace, &call);
                leftovers[side].extend(undo(namespace, op, &call).map(|order| (op, order)));
                calls.push(call);
            }
            [rng, _] = forks;
            self.compare(&format!("script {seed}, call {step}"), &calls[0], &calls[1]);
            if calls[0].ask.op() == Some(Op::Erase) {
                self.await_erasure(&before)?;
            }
        }
        self.compare_counters(seed, &before)?;
        for (side, orders) in leftovers.into_iter().enumerate() {
            // The small node keeps its blocks, to be evicted by later scripts.
            let is_kept = self.is_own_node;
            for (_, order) in orders.into_iter().filter(|&(op, _)| !is_kept || op != Op::Put) {
                let keys = &keys[side][order.namespace];
                self.call(side, order.into_call(keys, TIMEOUT))?;
            }
        }
        Ok(())
    }

    /// A node removes and scrubs erased blocks after it has answered, in a few turns of its loop.
    fn await_erasure(&mut self, before: &[BTreeMap<String, u64>; 2]) -> anyhow::Result<()> {
        const TURNS: usize = 4;
        let (started, mut calm) = (Instant::now(), 0);
        while calm < TURNS && started.elapsed() < TIME_TO_ERASE {
            let after = self.counters()?;
            let erased = |counters| Snapshot(counters).count(Counter::Erased);
            let [simulated, real] = [0, 1].map(|side| erased(&after[side]) - erased(&before[side]));
            calm = if simulated == real { calm + 1 } else { 0 };
        }
        Ok(())
    }

    /// Side 0 is the simulator, and side 1 the real node.
    fn call(&mut self, side: usize, mut call: Call<Vec<u8>>) -> anyhow::Result<Call<Vec<u8>>> {
        if side == 1 {
            self.client.run_call(&mut call);
        } else {
            // No time passes, so the deadline is as far off for every call.
            let id = self.world.hosts[0].router.submit(call);
            call = loop {
                if let Some((.., call)) = self.world.tick(0).into_iter().find(|ended| ended.1 == id)
                {
                    break call;
                }
            };
        }
        match call.error {
            Some(error) => Err(error.into()),
            None => Ok(call),
        }
    }

    fn compare(&mut self, place: &str, simulated: &Call<Vec<u8>>, real: &Call<Vec<u8>>) {
        self.operations += real.items.len() as u64;
        for block in 0..real.items.len().min(simulated.items.len()) {
            let [simulated, real] = [simulated, real].map(|call| {
                let (outcome, item) = (call.outcomes[block], call.items[block]);
                let is_done = outcome == Some(Outcome::Done);
                let bytes = is_done.then(|| call.pieces[call.pieces_of(block)].concat());
                ((call.ask.op(), outcome, item.length, is_done.then_some(item.checksum)), bytes)
            });
            if simulated != real {
                let (simulated, real) = (simulated.0, real.0);
                let sides =
                    format!("simulated {simulated:?}, real {real:?}, or their bytes differ");
                self.mismatches.push(format!("{place}, block {block}: {sides}"));
            }
        }
    }

    fn counters(&mut self) -> anyhow::Result<[BTreeMap<String, u64>; 2]> {
        let Stats { counters: simulated, .. } = self.call(0, Call::new(Ask::Stats, TIMEOUT))?.stats;
        Ok([simulated, self.client.stats()?.counters])
    }

    fn compare_counters(
        &mut self,
        seed: u64,
        before: &[BTreeMap<String, u64>; 2],
    ) -> anyhow::Result<()> {
        let after = self.counters()?;
        // Sessions, closed connections and the lower tiers tell of other users, or of timing.
        let totals = Counter::ALL
            .iter()
            .filter(|&&counter| counter.tier() == Tier::Dram && counter != Counter::Sessions)
            .map(|counter| (counter.name().to_owned(), GAUGES.contains(counter)));
        let outcomes = Op::ALL.iter().flat_map(|&op| {
            kvdock_proto::Status::ALL.iter().map(move |&status| (outcome_name(op, status), false))
        });
        for (name, is_gauge) in totals.chain(outcomes) {
            if is_gauge && !self.is_own_node {
                continue;
            }
            let value = |counters: &BTreeMap<String, u64>| {
                i128::from(counters.get(&name).copied().unwrap_or(0))
            };
            let start = |side: usize| if is_gauge { 0 } else { value(&before[side]) };
            let [simulated, real] = [0, 1].map(|side| value(&after[side]) - start(side));
            if simulated != real {
                self.mismatches
                    .push(format!("script {seed}: {name} is {simulated} simulated, {real} real"));
            }
        }
        Ok(())
    }
}

/// The call that takes back what `call` has left in the node.
fn undo(namespace: usize, op: Op, call: &Call<Vec<u8>>) -> Option<Order> {
    matches!(op, Op::Put | Op::Reserve | Op::Retain).then_some(())?;
    let named =
        |item: &Item| (Item { generation: item.generation, ..Item::new(item.key) }, Vec::new());
    let done = call
        .items
        .iter()
        .zip(&call.outcomes)
        .filter(|(_, outcome)| **outcome == Some(Outcome::Done));
    let blocks = done.map(|(item, _)| named(item)).collect();
    let (op, flag) = if op == Op::Retain { (Op::Release, true) } else { (Op::Invalidate, false) };
    Some(Order { namespace, op, reserve_ms: 0, flag, blocks })
}
