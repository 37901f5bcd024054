//! A simulated node: real shards and handshakes, behind simulated links and a clock that can jump.

mod direct;
mod flash;
mod stream;

use std::ops::Range;
use std::sync::Arc;

use kvdock_cold::ColdConfig;
use kvdock_core::{Shard, ShardConfig, TenantConfig};
use kvdock_proto::counters::Tier;
use kvdock_proto::handshake::{Authenticated, NodeHandshake};
use kvdock_proto::{Message, Refusal, RefusalCode, Route, Routes, Token};

use self::flash::Drives;
use self::stream::ShardDriver;
use crate::bucket::SimulatedBucket;
use crate::packet::Packet;
use crate::plan::{ADDRESS, CREDENTIALS, Fault, token};
use crate::record::Mark;
use crate::recorder::{DeviceHistory, Recorder};
use crate::wire::{HostEnd, Wire};
use crate::workload::{NAMESPACES, keyspaces};
use crate::world::Context;

pub fn narrow(offset: u64) -> usize {
    offset.try_into().expect("a simulated arena fits in memory")
}

#[derive(Debug)]
pub struct Node {
    /// Empty while the node is down.
    shards: Vec<ShardDriver>,
    greeting: Vec<(Wire, Option<NodeHandshake>)>,
    /// Closed, with last words still on their way.
    closed: Vec<Wire>,
    drives: Drives,
    bucket: SimulatedBucket,
    device_history: DeviceHistory,
    recorder: Recorder,
    is_starting: bool,
    tokens: Vec<Token>,
    starts: u64,
    epoch: u64,
    clock: u64,
    restart_at: Option<u64>,
}

impl Node {
    pub fn new(context: &mut Context) -> Self {
        let tenants = 0..context.plan.shard.tenants.len();
        let tokens = tenants.flat_map(|tenant| (0..CREDENTIALS).map(move |n| token(tenant, n)));
        let mut node = Self {
            shards: Vec::new(),
            greeting: Vec::new(),
            closed: Vec::new(),
            drives: Drives::new(context.plan.shard.flash.as_ref()),
            bucket: SimulatedBucket::default(),
            device_history: DeviceHistory::new(1),
            recorder: Recorder::default(),
            is_starting: false,
            tokens: tokens.collect(),
            starts: 0,
            epoch: 1,
            clock: 1 << 40,
            restart_at: None,
        };
        node.restart(context);
        node
    }

    pub fn restart(&mut self, context: &mut Context) {
        self.crash(false, context);
        self.is_starting = context.plan.shard.flash.is_some();
        (self.starts, self.restart_at) = (self.starts + 1, None);
        self.device_history.history.begin_run(self.starts);
        if let (Some(cold), shards) = (context.plan.cold.clone(), context.plan.shards) {
            let cold = (ColdConfig { shards, ..cold }, "bucket", self.bucket.clone());
            self.recorder = Recorder::new(shards, &self.device_history, Some(cold));
        }
        context.oracle.node_starts(context.plan.shards, self.epoch);
        for shard in 0..context.plan.shards {
            // Like `kvdockd`, it counts its starts. Ranges end where the next start's could begin.
            let ids = |template: &Range<u64>| {
                let end = ((self.starts << 8) + u64::from(shard) + 1) << 36;
                end - template.end..end
            };
            let template = &context.plan.shard;
            let config = ShardConfig {
                shard,
                shards: context.plan.shards,
                incarnation: self.starts,
                epoch: 0,
                generations: ids(&template.generations),
                session_ids: ids(&template.session_ids),
                ..template.clone()
            };
            self.shards.push(ShardDriver::new(config, context.plan.mode, context.plan.stall_ms));
        }
        self.read_wall_clock(context);
        self.publish_table(context);
    }

    fn read_wall_clock(&mut self, context: &mut Context) {
        context.oracle.wall_time = context.wall_time();
        self.for_each_shard(context, |_, shard, context| {
            shard.handle_wall_time(context.wall_time())
        });
    }

    fn publish_table(&mut self, context: &mut Context) {
        let route =
            Route { name: ADDRESS.into(), address: ADDRESS.into(), weight: 1, is_down: false };
        let routes =
            Arc::new(Routes { epoch: self.epoch, nodes: vec![route], ..Routes::default() });
        self.for_each_shard(context, |_, shard, _| {
            let own = Some(kvdock_core::Membership::default());
            assert!(shard.adopt(routes.clone(), own) && !shard.adopt(routes.clone(), own));
        });
    }

    pub fn crash(&mut self, is_power_cut: bool, context: &mut Context) {
        self.drives.crash(is_power_cut, context);
        self.recorder = Recorder::default();
        self.wires().into_iter().for_each(Wire::cut);
        self.shards.clear();
        self.greeting.clear();
    }

    pub fn is_up(&self) -> bool {
        self.restart_at.is_none() && !self.is_starting
    }

    pub fn has_failed_drive(&self) -> bool {
        self.drives.has_failed()
    }

    pub fn accept(&mut self, is_honest: bool) -> Option<HostEnd> {
        let (wire, end) = self.is_up().then(|| Wire::new(is_honest))?;
        self.greeting.push((wire, None));
        Some(end)
    }

    pub fn for_each_shard(
        &mut self,
        context: &mut Context,
        mut act: impl FnMut(u16, &mut Shard, &mut Context),
    ) {
        for (number, driver) in (0..).zip(&mut self.shards) {
            driver.with_shard(|shard, _| act(number, shard, context));
        }
    }

    fn run_tiers(&mut self, context: &mut Context) {
        self.bucket.turn(context);
        if context.plan.cold.is_some() && !context.one_in(3) {
            self.recorder
                .turn(context.now, Some(&mut self.device_history).filter(|_| !context.one_in(10)));
        }
        self.is_starting = false;
        for (number, driver) in (0..).zip(&mut self.shards) {
            driver.with_shard(|shard, memory| {
                shard.work(memory);
                self.recorder.pump(number, shard, memory);
                self.drives.turn(number, shard, memory, context);
                self.is_starting |= shard.is_starting();
            });
        }
    }

    fn wires(&mut self) -> Vec<&mut Wire> {
        let linked = self.shards.iter_mut().flat_map(ShardDriver::wires);
        self.greeting.iter_mut().map(|(wire, _)| wire).chain(linked).collect()
    }

    pub fn turn(&mut self, ms: u64, context: &mut Context) {
        self.suffer_faults(context);
        if self.restart_at.is_some_and(|at| at <= context.now) {
            self.restart(context);
        }
        self.clock += ms;
        context.oracle.node_reads_clock(self.clock);
        self.read_wall_clock(context);
        for (wire, handshake) in std::mem::take(&mut self.greeting) {
            self.greet(wire, handshake, context);
        }
        for shard in &mut self.shards {
            shard.turn(self.clock, &mut self.closed, context);
        }
        self.run_tiers(context);
        self.closed.retain_mut(|wire| {
            wire.close_by_node();
            wire.deliver(context);
            !wire.is_finished()
        });
    }

    fn suffer_faults(&mut self, context: &mut Context) {
        let (stray, is_cut) = (context.stray.take(), context.strikes(Fault::CutConnection));
        let mut wires = if stray.is_some() || is_cut { self.wires() } else { Vec::new() };
        if !wires.is_empty() {
            let wire = wires.swap_remove(context.below(wires.len()));
            match stray {
                Some(packet) => wire.accept_stray(packet),
                None => wire.cut(),
            }
        }
        if context.strikes(Fault::ClockJump) {
            self.clock = context.rng.u64(..1 << 41);
        }
        if context.strikes(Fault::NewEpoch) {
            self.epoch += 1;
            context.oracle.epoch_advances(self.epoch);
            self.publish_table(context);
        }
        if context.strikes(Fault::RetiredCredential) {
            let tenant = context.below(context.plan.shard.tenants.len());
            let credentials = &mut context.plan.shard.tenants[tenant].credentials;
            if credentials.len() > 1 {
                let retired = credentials.remove(0).id;
                context.oracle.credential_retires(retired);
                self.for_each_shard(context, |_, shard, _| shard.retire_credential(retired));
            }
        }
        let TenantConfig { max_age, expired_through, .. } = context.plan.shard.tenants[0];
        if max_age.or(expired_through).is_some() && context.strikes(Fault::LiftedMaxAge) {
            self.set_max_age(0, max_age.xor(Some(2)), context);
        }
        if context.strikes(Fault::Purge) {
            let (tenant, model) =
                (context.below(context.plan.shard.tenants.len()), context.below(2 * NAMESPACES));
            self.purge(tenant, (model < NAMESPACES).then_some(model), context);
        }
        let is_crash = context.strikes(Fault::NodeCrash);
        if (is_crash || context.strikes(Fault::NodeDrain)) && self.restart_at.is_none() {
            if is_crash {
                let is_power_cut = context.strikes(Fault::PowerCut);
                self.crash(is_power_cut, context);
            }
            self.shards.iter_mut().for_each(ShardDriver::drain);
            self.for_each_shard(context, |_, shard, _| shard.save_all());
            self.restart_at = Some(context.now + context.rng.u64(..300));
            // Flash fixes the number of shards.
            let shards = context.rng.u16(1..=3);
            if context.plan.shard.flash.is_none() && context.plan.shards != shards {
                context.plan.shards = shards;
                context.record.mark(Mark::Reshaped);
            }
        }
    }

    /// A node that is down learns of it from the salts that it starts with.
    pub fn purge(&mut self, number: usize, model: Option<usize>, context: &mut Context) {
        let salt = context.rng.u64(1..);
        let tenant = &mut context.plan.shard.tenants[number];
        let models = keyspaces(&tenant.name, "model");
        let identity = model.map(|model| models[model].identity());
        match identity {
            Some(identity) => drop(tenant.model_salts.insert(identity.weights.clone(), salt)),
            None => tenant.salt = salt,
        }
        let tenant = tenant.clone();
        context.oracle.operator_purges(number, identity);
        self.for_each_shard(context, |_, shard, _| shard.set_tenant(tenant.clone()));
    }

    pub fn set_max_age(&mut self, number: usize, seconds: Option<u32>, context: &mut Context) {
        let expired_through = context.oracle.operator_sets_max_age(number, seconds);
        let own = &mut context.plan.shard.tenants[number];
        (own.max_age, own.expired_through) = (seconds, expired_through);
        let tenant = context.plan.shard.tenants[number].clone();
        self.for_each_shard(context, |_, shard, _| shard.set_tenant(tenant.clone()));
    }

    /// Everything that the tier holds, whether in use or not. A drive shows what is durable.
    pub fn raw_bytes(&mut self, tier: Tier) -> Vec<Vec<u8>> {
        let mut all = Vec::new();
        match tier {
            Tier::Dram => {
                for driver in &mut self.shards {
                    driver.with_shard(|_, memory| all.push(memory.clone()));
                }
            }
            Tier::Flash => all = self.drives.raw_bytes(),
            Tier::Cold => all = self.bucket.raw_bytes(),
        }
        all
    }

    fn greet(
        &mut self,
        mut wire: Wire,
        mut handshake: Option<NodeHandshake>,
        context: &mut Context,
    ) {
        wire.collect(context);
        if wire.peek_whole(context).is_some()
            && let Some(packet) = wire.up.advance(0)
        {
            let find = |id: &_| self.tokens.iter().find(|token| token.id() == *id).cloned();
            let mut challenge = Vec::new();
            let step = match handshake.take() {
                None => NodeHandshake::start(packet.frame(), [7; 32], &mut challenge)
                    .map(|started| handshake = Some(started)),
                Some(started) => match started.finish(packet.frame(), find) {
                    Ok(host) => return self.admit(wire, host, context),
                    Err(refusal) => Err(refusal),
                },
            };
            match step {
                Ok(()) => wire.send(Packet::of_frame(challenge), context),
                Err(refusal) => return refuse(wire, refusal, &mut self.closed, context),
            }
        }
        wire.deliver(context);
        if wire.has_host_left() {
            self.closed.push(wire)
        } else {
            self.greeting.push((wire, handshake))
        }
    }

    fn admit(&mut self, wire: Wire, host: Authenticated, context: &mut Context) {
        let admitted = match self.shards.get_mut(usize::from(host.hello().shard)) {
            Some(shard) => shard.admit(wire, host, context),
            None => Err(Box::new((wire, RefusalCode::NoSuchShard.into()))),
        };
        if let Err(refused) = admitted {
            refuse(refused.0, refused.1, &mut self.closed, context);
        }
    }
}

fn refuse(mut wire: Wire, refusal: Refusal, closed: &mut Vec<Wire>, context: &mut Context) {
    context.record.refusal(refusal.code);
    wire.send(Packet::of(&Message::Refusal(refusal)), context);
    closed.push(wire);
}
