//! One seed's run: traffic under route faults, then the proof that the fleet comes together again
//! and has leaked nothing.

mod changes;

use std::collections::BTreeMap;

use fastrand::Rng;
use kvdock::Outcome;
use kvdock_fleet::{Member, TableChange};
use kvdock_proto::counters::Counter;
use kvdock_proto::{BlockId, Op, Placement};

use super::context::{Context, Tally};
use super::host::{Host, TIMEOUT_MS};
use super::machine::Shelf;
use super::moves::Moves;
use super::network::Network;
use super::node::Node;
use super::oracle::Oracle;
use super::plan::{Fault, HOSTS, Plan, TENANTS, name};
use super::store::Store;
use super::{Arguments, operator};
use crate::oracle::{Violation, judge, promise};

const TICKS: u32 = 2000;
/// Longer than any trouble, lease, wait for a resume or backoff.
const QUIET_MS: u64 = 15_000;

struct Run {
    context: Context,
    store: Store,
    network: Network,
    nodes: Vec<Node>,
    hosts: Vec<Host>,
    shelf: Shelf,
    moves: Moves,
}

/// Adds the run to `tally`, however it ends.
pub fn run(seed: u64, arguments: &Arguments, tally: &mut Tally) -> Result<(), Violation> {
    let mut rng = Rng::with_seed(seed);
    let plan = Plan::draw(&mut rng, arguments);
    tally.nodes = tally.nodes.max(plan.nodes);
    tally.shards = tally.shards.max(plan.nodes * usize::from(plan.shards));
    let (network, oracle) = (Network::new(plan.nodes), Oracle::default());
    let mut context = Context { rng, plan, now: 0, oracle, tally: tally.clone() };
    let nodes = (0..context.plan.nodes).map(|number| Node::new(number, &mut context)).collect();
    let mut run = Run {
        context,
        store: Store::default(),
        network,
        nodes,
        hosts: Vec::new(),
        shelf: Shelf::default(),
        moves: Moves::default(),
    };
    let ended = judge(|| {
        run.begin();
        run.suffer();
        run.come_together();
        run.visit_every_shard();
        run.keep_hits();
        run.settle();
        run.rest();
    });
    *tally = run.context.tally;
    ended
}

impl Run {
    fn tick(&mut self, ms: u64) {
        let Self { context, store, network, nodes, hosts, moves, .. } = self;
        context.now += ms;
        hosts.iter_mut().for_each(|host| host.turn(network, nodes, store, context));
        network.carry(context);
        store.end_leases(context.now);
        nodes.iter_mut().for_each(|node| node.turn(store, context));
        moves.turn(nodes, context);
        network.carry(context);
    }

    fn begin(&mut self) {
        operator::declare_tenants(&mut self.store, &mut self.context);
        self.tick(1);
        // The first table has no handover, so under traffic it is not a calm change.
        if self.context.plan.is_calm || !self.context.one_in(4) {
            self.add(self.nodes.len().div_ceil(4) * 3);
            (0..10).for_each(|_| self.tick(20));
        }
        let tenant = self.context.below(TENANTS.len());
        let host = |number| Host::new(number, tenant.max(number / 2), &mut self.context);
        self.hosts = (0..HOSTS).map(host).collect();
    }

    fn add(&mut self, count: usize) {
        let change = TableChange::Add((0..count.min(self.nodes.len())).map(name).collect());
        operator::change_table(&change, &mut self.store, &mut self.context);
    }

    fn suffer(&mut self) {
        for _ in 0..TICKS {
            self.hosts.iter_mut().for_each(|host| host.act(&mut self.context));
            operator::turn(&mut self.store, &mut self.context);
            self.make_trouble();
            let ms = self.context.rng.u64(1..20);
            self.tick(ms);
        }
    }

    fn make_trouble(&mut self) {
        let Self { context, store, network, nodes, shelf, .. } = self;
        // A real node serves only once there is a table.
        if store.view.state.table.epoch > 0 {
            shelf.turn(nodes, context);
        }
        let interrupts =
            store.view.state.pending.is_some() && context.strikes(Fault::InterruptedChange);
        let (victim, is_store) = (context.below(nodes.len()), context.rng.bool());
        if context.strikes(Fault::StoreOutage) || (interrupts && is_store) {
            store.out_until = context.end_of_trouble();
        }
        if context.strikes(Fault::Crash) || (interrupts && !is_store) {
            nodes[victim].crash(context);
        }
        if context.strikes(Fault::Partition) {
            let end = context.end_of_trouble();
            let links = network.cut_until[victim].iter_mut();
            for until in links.chain([&mut nodes[victim].cut_from_store_until]) {
                *until = if context.rng.bool() { end } else { *until };
            }
        }
    }

    /// Every node is put to work, and must reach the same table.
    fn come_together(&mut self) {
        self.context.plan.rarities.fill(0);
        (0..100).for_each(|_| self.tick(10));
        (0..QUIET_MS / 50).for_each(|_| self.tick(50));
        operator::lift_limits(&mut self.store, &mut self.context);
        self.add(self.nodes.len());
        (0..100).for_each(|_| self.tick(20));
        let state = &self.store.view.state;
        let serving = state.table.members.iter().filter(|member| Member::is_serving(member));
        let reports = self.store.view.reports.values();
        let current = reports.filter(|report| report.epoch == state.table.epoch);
        let counts = [serving.count(), current.count()];
        let is_one = state.pending.is_none() && counts == [self.nodes.len(); 2];
        promise!("liveness", is_one, "{counts:?} nodes serve and follow {:?}", state.table);
    }

    /// Each host must find its own way to the newest table. Its first call may only show it the way.
    fn visit_every_shard(&mut self) {
        for host in 0..HOSTS {
            let ids = self.block_for_each_shard(host);
            self.succeeds(host, Op::Lookup, &ids);
            (0..60).for_each(|_| self.tick(20));
            self.context.oracle.have_served.clear();
            let works = [Op::Put, Op::Get].into_iter().all(|op| self.succeeds(host, op, &ids));
            let (served, outcomes) = (&self.context.oracle.have_served, &self.hosts[host].outcomes);
            promise!(
                "liveness",
                works && served.len() == ids.len(),
                "{} of {} shards served host {host} after the faults stopped: {outcomes:?}",
                served.len(),
                ids.len()
            );
        }
    }

    fn block_for_each_shard(&self, host: usize) -> Vec<BlockId> {
        let routes = self.store.view.state.table.routes();
        let placement = Placement::new(&routes);
        let (shards, mut ids) = (self.context.plan.shards, BTreeMap::new());
        for name in 0..1u64 << 20 {
            let id = self.hosts[host].keys[0].named(None, format!("{host} {name}").as_bytes());
            let owner = placement.owner(id.placement_keys().under(routes.spans), |_| true);
            ids.insert((owner, id.key().shard(shards)), id);
            if ids.len() == self.nodes.len() * usize::from(shards) {
                break;
            }
        }
        ids.into_values().collect()
    }

    fn succeeds(&mut self, host: usize, op: Op, ids: &[BlockId]) -> bool {
        self.hosts[host].submit(op, 0, ids, TIMEOUT_MS, &mut self.context);
        while self.hosts[host].has_calls() {
            self.tick(10);
        }
        self.hosts[host].outcomes.iter().all(|outcome| *outcome == Some(Outcome::Done))
    }

    fn rest(&mut self) {
        self.hosts.drain(..).for_each(Host::close);
        (0..QUIET_MS / 250).for_each(|_| self.tick(250));
        // A node that has just started may still be filling from its bucket.
        for _ in 0..QUIET_MS / 250 {
            if self.context.plan.has_bucket && self.held().is_some() {
                self.tick(250);
            }
        }
        let leak = self.held();
        promise!("faults_add_up", leak.is_none(), "{leak:?} is held at rest");
    }

    fn held(&self) -> Option<(String, u64)> {
        let held = [
            Counter::PinnedBytes,
            Counter::QuarantinedBytes,
            Counter::ItemsMoving,
            Counter::Reservations,
            Counter::Sessions,
        ]
        .map(Counter::name);
        let shards = self.nodes.iter().flat_map(Node::shards);
        let mut stats = shards.flat_map(|own| (0..TENANTS.len()).flat_map(|at| own.stats(at)));
        stats.find(|(name, count)| *count > 0 && held.contains(&&**name))
    }
}
