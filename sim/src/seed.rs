//! One seed's run: traffic under faults, then the proof that the cache recovers and has leaked
//! nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use kvdock::Outcome;
use kvdock::router::{Ask, Call, CallId};
use kvdock_proto::counters::Tier;
use kvdock_proto::{BlockKey, Item, KeySpace, Op, SaltTag};

use crate::host::Host;
use crate::oracle::{Scope, Violation, judge, promise, scope};
use crate::plan::{CREDENTIALS, Fault, Plan, token};
use crate::record::{Mark, Record};
use crate::rogue::Rogue;
use crate::workload::{
    Generation, NAMESPACES, Order, SALTS, Workload, keep_generations, keyspaces,
};
use crate::world::World;

const TICKS: u32 = 600;
const CALLS_PER_HOST: usize = 4;
/// Longer than any delay, hold, wait for a resume or backoff.
const QUIET_MS: u64 = 10_000;

/// A call that has not finished.
#[derive(Debug)]
struct Open {
    namespace: usize,
    items: Vec<Item>,
    deadline: u64,
}

/// The application on one host.
#[derive(Debug)]
struct User {
    namespaces: Vec<(Arc<KeySpace>, Scope)>,
    open: BTreeMap<CallId, Open>,
    generations: Vec<Generation>,
}

struct Run {
    world: World,
    users: Vec<User>,
    workload: Workload,
}

/// Adds the run to `record`, however it ends.
pub fn run(seed: u64, record: &mut Record) -> Result<(), Violation> {
    let mut rng = Rng::with_seed(seed);
    let plan = Plan::draw(&mut rng);
    let workload = Workload::new(&mut rng, plan.shard.limits.max_block + 300);
    let world = World::new(plan, rng, record.clone());
    let user = |host: &Host| {
        let scoped = |keys: Arc<KeySpace>| (keys.clone(), scope(host.tenant, keys.identity()));
        let namespaces = keyspaces(token(host.tenant, 0).tenant(), "model").into_iter().map(scoped);
        User { namespaces: namespaces.collect(), open: BTreeMap::new(), generations: Vec::new() }
    };
    let mut run = Run { users: world.hosts.iter().map(user).collect(), world, workload };
    let ended = judge(|| {
        run.suffer();
        run.recover();
        run.erase();
        run.start_warm();
        run.start_from_bucket();
    });
    *record = run.world.context.record;
    ended
}

impl Run {
    fn suffer(&mut self) {
        let mut rogue = self.world.context.rng.bool().then(Rogue::default);
        for tick in 1..=TICKS {
            (0..self.users.len()).for_each(|host| self.act(host));
            if let Some(rogue) = &mut rogue {
                rogue.turn(&mut self.world, &self.workload);
            }
            let context = &mut self.world.context;
            let ms = if context.one_in(20) { context.rng.u64(..100) } else { context.rng.u64(..8) };
            self.tick(ms);
            if tick % 150 == 0 {
                self.check_counters(false);
            }
        }
    }

    fn act(&mut self, number: usize) {
        let (context, host) = (&mut self.world.context, &mut self.world.hosts[number]);
        let user = &mut self.users[number];
        let oldest = CREDENTIALS
            - u8::try_from(context.plan.shard.tenants[host.tenant].credentials.len()).unwrap_or(1);
        if context.strikes(Fault::HostCrash) || (host.credential < oldest && context.one_in(30)) {
            let old = std::mem::replace(host, Host::new(host.tenant, oldest));
            if context.one_in(3) {
                old.router.close();
            }
            user.open.clear();
        } else if let Some(&id) =
            user.open.keys().next().filter(|_| context.strikes(Fault::CancelledCall))
        {
            host.router.cancel(id);
        } else if user.open.len() < CALLS_PER_HOST
            && (host.router.has_usable_node() || context.one_in(20))
        {
            let timeout = context.rng.u64(20..1500);
            if context.one_in(100) {
                host.router
                    .submit(Call::new(Ask::Stats, Duration::from_millis(context.now + timeout)));
            }
            let order = self.workload.draw(&mut context.rng, &mut user.generations);
            self.submit(number, order, timeout);
        }
    }

    fn submit(&mut self, host: usize, mut order: Order, timeout: u64) -> CallId {
        let (context, user) = (&mut self.world.context, &mut self.users[host]);
        let (namespace, deadline) = (order.namespace, context.now + timeout);
        let (keys, scope) = &user.namespaces[namespace];
        for (item, pieces) in &mut order.blocks {
            item.sg_entry = context.oracle.hosts.new_tag();
            if order.op == Op::Put {
                let payload = pieces.concat();
                context.oracle.hosts.writer_means(*scope, item.key, &payload);
                if scope.0 == 0 {
                    context.oracle.leftovers.writer_sends(namespace, item.key, &payload);
                }
            }
        }
        let call = order.into_call(keys, Duration::from_millis(deadline));
        let open = Open { namespace, items: call.items.clone(), deadline };
        let id = self.world.hosts[host].router.submit(call);
        user.open.insert(id, open);
        id
    }

    /// Gives the first outcome of each call that has finished.
    fn tick(&mut self, ms: u64) -> Vec<(CallId, Option<Outcome>)> {
        let mut outcomes = Vec::new();
        for (host, id, call) in self.world.tick(ms) {
            let (user, context) = (&mut self.users[host], &mut self.world.context);
            let Some(open) = user.open.remove(&id) else { continue };
            let scope = user.namespaces[open.namespace].1;
            context.oracle.hosts.call_ends(scope, &open.items, &call, &mut context.record);
            keep_generations(&mut user.generations, open.namespace, &call);
            context.record.calls += 1;
            context.record.operations += call.items.len() as u64;
            context.record.witness(&context.now.to_le_bytes());
            for (item, outcome) in call.items.iter().zip(&call.outcomes) {
                context.record.witness(outcome.map_or("", Outcome::name).as_bytes());
                context.record.witness(&(item.generation ^ item.checksum.value).to_le_bytes());
            }
            outcomes.push((id, call.outcomes[0]));
        }
        let now = self.world.context.now;
        let late =
            self.users.iter().flat_map(|user| user.open.values()).find(|open| open.deadline <= now);
        promise!("bounded", late.is_none(), "a call outlived its deadline: {late:?}");
        outcomes
    }

    fn check_counters(&mut self, is_at_rest: bool) {
        let context = &mut self.world.context;
        self.world.node.for_each_shard(context, |number, shard, context| {
            context.oracle.check_counters(number, shard, is_at_rest, &mut context.record);
        });
    }

    fn be_quiet(&mut self) {
        (0..QUIET_MS / 250).for_each(|_| drop(self.tick(250)));
        // Work in the background takes a tick for each step, and a bucket may be tried again late.
        let has_tiers = |plan: &Plan| plan.shard.flash.is_some() || plan.cold.is_some();
        let mut quiet_ticks = if has_tiers(&self.world.context.plan) { 0 } else { 10 };
        let settles = (0..2000).any(|_| {
            let (World { context, node, .. }, mut is_idle) = (&mut self.world, true);
            node.for_each_shard(context, |_, shard, _| {
                is_idle &= shard.is_saved() && !shard.has_work();
            });
            quiet_ticks = if is_idle { quiet_ticks + 1 } else { 0 };
            if quiet_ticks <= 10 {
                self.tick(20);
            }
            quiet_ticks > 10
        });
        promise!("liveness", settles, "flash does not come to rest");
    }

    fn recover(&mut self) {
        self.world.context.plan.stop_faults();
        // The limits may leave room for one host only. The one that stays must find its own way back.
        self.users.truncate(1);
        self.world.hosts.truncate(1);
        for tenant in 0..self.world.context.plan.shard.tenants.len() {
            self.world.node.set_max_age(tenant, None, &mut self.world.context);
        }
        self.be_quiet();
        self.check_counters(true);

        let context = &mut self.world.context;
        let (plan, host) = (&mut context.plan, &mut self.world.hosts[0]);
        let id = token(host.tenant, host.credential).id();
        if plan.shard.tenants[host.tenant].credential(id) != Some(&id.into()) {
            *host = Host::new(host.tenant, CREDENTIALS - 1);
        }
        // The remedy for ids that run out is a restart.
        if plan.shard.generations.end.min(plan.shard.session_ids.end) < u32::MAX.into() {
            (plan.shard.generations.end, plan.shard.session_ids.end) = (1 << 32, 1 << 32);
            self.world.node.restart(context);
        }
        promise!(
            "liveness",
            self.store_and_load().is_some(),
            "nothing works after the faults stop"
        );
    }

    /// What is erased, purged or too old leaves the raw bytes of every tier.
    fn erase(&mut self) {
        let World { context, node, hosts } = &mut self.world;
        hosts[0] = Host::new(0, CREDENTIALS - 1);
        // Only a start formats a failed drive, or finds an object that has landed late.
        if context.plan.cold.is_some() || node.has_failed_drive() {
            node.restart(context);
        }
        self.crowd_with_pins();
        self.be_quiet();
        let World { context, node, .. } = &mut self.world;
        let (kind, is_cut) = (context.below(5), context.rng.bool());
        match kind {
            0 | 1 => node.purge(0, Some(0).filter(|_| kind == 1), context),
            2 => node.set_max_age(0, Some(1), context),
            _ => {
                let is_done = (0..30).any(|_| self.succeeds(Op::Erase, NAMESPACES, SALTS[0].key()));
                // A tenant may be let have fewer sessions than there are shards.
                if !is_done {
                    return;
                }
                if is_cut {
                    self.world.node.crash(true, &mut self.world.context);
                    self.world.node.restart(&mut self.world.context);
                }
            }
        }
        let (World { context, node, .. }, mut marks) = (&mut self.world, Vec::new());
        node.for_each_shard(context, |_, shard, _| marks.push(shard.erasures_begun()));
        for tier in [Tier::Dram, Tier::Flash, Tier::Cold] {
            let ends = (0..5000).any(|_| {
                let (World { context, node, .. }, mut is_over) = (&mut self.world, true);
                node.for_each_shard(context, |number, shard, _| {
                    is_over &= shard.has_scrubbed(tier, marks[usize::from(number)]);
                });
                if !is_over {
                    self.tick(20);
                }
                is_over
            });
            promise!("liveness", ends, "{tier:?} never finishes an erasure");
            let oracle = &self.world.context.oracle;
            // A write that went astray can have left bytes anywhere.
            if tier != Tier::Flash || !oracle.flash_is_damaged {
                oracle.leftovers.check(tier, &self.world.node.raw_bytes(tier), |namespace, key| {
                    match kind {
                        0 | 2 => true,
                        1 => namespace == 0,
                        _ => SaltTag::of_key(key) == SALTS[0],
                    }
                });
            }
        }
        self.world.node.set_max_age(0, None, &mut self.world.context);
        self.world.context.record.mark(Mark::Scrubbed);
    }

    /// Pinned blocks of one salt fill what is left of a small memory, and stores must go on.
    fn crowd_with_pins(&mut self) {
        let is_up = (0..30).any(|_| self.succeeds(Op::Put, 0, self.salted_key()));
        for _ in 0..if is_up { 6 } else { 0 } {
            let key = self.salted_key();
            self.succeeds(Op::Retain, 0, key);
            self.succeeds(Op::Put, 0, key);
        }
        promise!("liveness", !is_up || self.store_and_load().is_some(), "pins have left no room");
    }

    fn salted_key(&self) -> BlockKey {
        let mut key = BlockKey::default();
        Rng::with_seed(self.world.context.now).fill(&mut key.0);
        SALTS[0].put_in(key)
    }

    /// Once it has been idle, a node loses nothing that it had on flash, even to a power cut.
    fn start_warm(&mut self) {
        let World { context, node, .. } = &mut self.world;
        if context.plan.shard.flash.is_none() || node.has_failed_drive() {
            return;
        }
        // Restores would add to the count.
        let cold = context.plan.cold.take();
        self.be_quiet();
        let before = self.blocks_on_flash();
        self.world.node.crash(true, &mut self.world.context);
        self.world.node.restart(&mut self.world.context);
        while !self.world.node.is_up() {
            self.tick(5);
        }
        let after = self.blocks_on_flash();
        let is_whole = before == after || self.world.context.oracle.flash_is_damaged;
        promise!("warm_restart", is_whole, "{before} blocks on flash became {after}");
        if after > 0 {
            self.world.context.record.mark(Mark::WarmStart);
        }
        self.world.context.plan.cold = cold;
    }

    /// A node with no flash finds in the bucket what an earlier one kept there.
    fn start_from_bucket(&mut self) {
        let World { context, node, .. } = &mut self.world;
        let Some(cold) = &mut context.plan.cold else { return };
        (cold.retention_ms, cold.max_blocks, cold.warm_bytes) = (1 << 40, 1000, 0);
        context.plan.shard.flash = None;
        node.restart(context);
        // A block is kept only once the catalogue has loaded, which takes a tick for every two objects.
        (0..150).for_each(|_| drop(self.tick(20)));
        let stored = self.store_and_load();
        (0..100).for_each(|_| drop(self.tick(20)));
        self.world.node.restart(&mut self.world.context);
        let is_back = |(namespace, key)| (0..30).any(|_| self.succeeds(Op::Get, namespace, key));
        promise!(
            "warm_restart",
            stored.is_some_and(is_back),
            "a block did not come back from cold"
        );
        self.world.context.record.mark(Mark::ColdStart);
    }

    fn blocks_on_flash(&mut self) -> u64 {
        let (World { context, node, .. }, mut blocks) = (&mut self.world, 0);
        node.for_each_shard(context, |_, shard, _| blocks += shard.recovered().0);
        blocks
    }

    /// A credential may be limited to some models, so it tries each.
    fn store_and_load(&mut self) -> Option<(usize, BlockKey)> {
        (0..30).find_map(|attempt| {
            let (namespace, mut key) = (attempt % NAMESPACES, BlockKey::default());
            self.world.context.rng.fill(&mut key.0);
            let works = [Op::Put, Op::Get].into_iter().all(|op| self.succeeds(op, namespace, key));
            works.then_some((namespace, key))
        })
    }

    /// Lets some time pass after a failure.
    fn succeeds(&mut self, op: Op, namespace: usize, key: BlockKey) -> bool {
        let rng = &mut self.world.context.rng;
        let pieces =
            matches!(op, Op::Put | Op::Get).then(|| (0..100).map(|_| rng.u8(..)).collect());
        let blocks = vec![(Item::new(key), Vec::from_iter(pieces))];
        let order = Order { namespace, op, reserve_ms: 0, flag: op == Op::Retain, blocks };
        let id = self.submit(0, order, 1000);
        // Short ticks let an erase be answered while its scrub is still under way.
        let ms = if op == Op::Erase { 1 } else { 5 };
        let outcome = loop {
            if let Some((_, outcome)) = self.tick(ms).into_iter().find(|&(ended, _)| ended == id) {
                break outcome;
            }
        };
        if outcome != Some(Outcome::Done) {
            (0..25).for_each(|_| drop(self.tick(20)));
        }
        outcome == Some(Outcome::Done)
    }
}
