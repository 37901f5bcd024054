//! A node of a fleet, which follows the store as `kvdockd` does.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;

use kvdock::router::Stream;
use kvdock_cold::ColdConfig;
use kvdock_core::flash::{FlashConfig, INDEX_BYTES_PER_BLOCK, Missed};
use kvdock_core::{Backing, Membership, MemoryPlan, Shard, ShardConfig, TenantConfig};
use kvdock_fleet::{FleetState, HANDOVER_MS, Reconciler, Report, Run, VERSION};
use kvdock_history::{Bequest, Stamp};
use kvdock_proto::handshake::NodeHandshake;
use kvdock_proto::{BlockKey, Header};

use super::context::Context;
use super::machine::{FLASH_PAGES, Machine};
use super::network::End;
use super::plan::{Fault, LOOK_BACK_S, TENANTS, name, token};
use super::shard::{ShardDriver, refuse};
use super::store::{RESERVE_MS, Store, View};
use crate::recorder::Recorder;

const DRAM_PAGES: u32 = 24;
const REVIEW_MS: u64 = 100;

#[derive(Debug)]
struct Greeting {
    end: End,
    frame: Vec<u8>,
    handshake: Option<NodeHandshake>,
}

/// What a crash loses.
#[derive(Debug, Default)]
struct Process {
    shards: Vec<ShardDriver>,
    greetings: Vec<Greeting>,
    report: Report,
    view: View,
    /// The watch's next view, and when it arrives.
    incoming: Option<(u64, View)>,
    /// Set while it is in touch with the store.
    reconciler: Option<Reconciler>,
    next_review: u64,
    was_handing_over: bool,
    recorder: Recorder,
    has_device: bool,
    /// Of the invalidations that the fleet kept: the serial that it has applied them up to, and for
    /// each shard the number of the last.
    applied: (u64, Vec<u64>),
}

#[derive(Debug)]
pub struct Node {
    number: usize,
    name: String,
    weight: u32,
    pub starts: u64,
    pub machine: Machine,
    /// From when a snapshot is put back until the next start.
    pub has_old_stores: bool,
    process: Option<Process>,
    pub down_until: u64,
    pub cut_from_store_until: u64,
}

impl Node {
    pub fn new(number: usize, context: &mut Context) -> Self {
        Self {
            number,
            name: name(number),
            weight: context.rng.u32(1..=2),
            starts: 0,
            machine: Machine::new(context),
            has_old_stores: false,
            process: None,
            down_until: 0,
            cut_from_store_until: 0,
        }
    }

    pub fn crash(&mut self, context: &mut Context) {
        (self.process, self.down_until) = (None, context.end_of_trouble());
        self.machine.device.iter_mut().for_each(|device| device.drive.cut_power(&mut context.rng));
    }

    /// It is soon back.
    pub fn stop(&mut self, context: &mut Context) -> &mut Machine {
        self.crash(context);
        self.down_until = context.now + context.rng.u64(..300);
        &mut self.machine
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// A start may have left its device out.
    pub fn has_flash(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.has_device)
    }

    /// False if it is not running.
    pub fn accept(&mut self, end: End) -> bool {
        let greeting = Greeting { end, frame: Vec::new(), handshake: None };
        self.process.as_mut().map(|process| process.greetings.push(greeting)).is_some()
    }

    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.process.iter().flat_map(|process| &process.shards).map(|driver| driver.server.shard())
    }

    pub fn drivers(&mut self) -> impl Iterator<Item = &mut ShardDriver> {
        self.process.iter_mut().flat_map(|process| &mut process.shards)
    }

    pub fn turn(&mut self, store: &mut Store, context: &mut Context) {
        let is_in_touch = store.out_until.max(self.cut_from_store_until) <= context.now;
        if self.process.is_none() && self.down_until <= context.now && is_in_touch {
            self.start(store, context);
        }
        let Some(process) = &mut self.process else { return };
        if is_in_touch {
            process.follow(self.number, store, context);
            record_run(&self.name, &self.machine, &process.view, store, context);
            process.settle_missed(&self.name, store, context);
            store.report(&self.name, &process.report, context.now);
        } else {
            (process.reconciler, process.incoming) = (None, None);
        }
        process.greet(context);
        process.run_shards(&mut self.machine, context);
        let is_handing_over =
            process.shards.iter().any(|driver| driver.server.shard().is_handing_over());
        if std::mem::replace(&mut process.was_handing_over, is_handing_over)
            && !is_handing_over
            && process.view.state.pending.is_some()
        {
            context.tally.mark("node.handover_lapsed");
        }
        if let Some(pending) = process.view.state.pending.as_ref().filter(|_| is_handing_over)
            && process.shards.iter().all(|driver| driver.server.shard().has_finished_reads())
        {
            process.report.stopped_for = pending.epoch;
        }
    }

    /// Has the history judge the stores. Gives the device's config, unless that is left out.
    fn begin_run(&mut self, state: &FleetState, context: &mut Context) -> Option<FlashConfig> {
        let Machine { data_dir, device, bucket, leaves_out } = &mut self.machine;
        let (history, mut known) = (&mut data_dir.device_history.history, data_dir.starts);
        if let Some(last) =
            state.runs.get(&self.name).filter(|last| !history.includes(stamp_of(last)))
        {
            history.start_over(Some(stamp_of(last)));
            known = known.max(last.start);
            context.tally.mark("node.succeeded");
        }
        if let Some((name, _)) = bucket.as_ref().filter(|_| data_dir.starts == 0 && known > 0) {
            history.bequest = Some(Bequest { bucket: name.clone(), salts: None });
        }
        data_dir.starts = device.iter().map(|own| own.label.start).fold(known, u32::max) + 1;
        history.begin_run(context.rng.u64(1..));
        let device = device.as_mut().filter(|_| !leaves_out[0])?;
        let from = history.judge_device("device", device.stamp, 0).unwrap_or_else(|_| {
            device.stamp.iter().for_each(|_| context.tally.mark("device.emptied"));
            context.rng.fill(&mut device.label.id);
            history.journal.end
        });
        // The start has caught it up before anything else can happen.
        (device.label.start, device.stamp) = (data_dir.starts, Some(history.stamp()));
        let missed = &data_dir.device_history.journal[crate::node::narrow(from)..];
        missed.first().iter().for_each(|_| context.tally.mark("node.caught_up"));
        let index_bytes = 4 * FLASH_PAGES * INDEX_BYTES_PER_BLOCK;
        let (devices, missed) = (vec![device.label], Missed::new(missed));
        Some(FlashConfig { devices, index_bytes, missed, ..FlashConfig::default() })
    }

    fn start(&mut self, store: &mut Store, context: &mut Context) {
        (self.starts, self.has_old_stores) = (self.starts + 1, false);
        let (shards, flash) = (context.plan.shards, self.begin_run(&store.view.state, context));
        record_run(&self.name, &self.machine, &store.view.clone(), store, context);
        let view = store.view.clone();
        let template =
            ShardConfig::new(MemoryPlan::of_pages(DRAM_PAGES), tenants(&self.name, &view.state));
        let Machine { data_dir, device, bucket, leaves_out } = &mut self.machine;
        let bucket = bucket.as_ref().filter(|_| !leaves_out[1]);
        *leaves_out = [false; 2];
        let backing = bucket.map_or(Backing::Journal, |_| Backing::Cold { keeps_all: true });
        let cold = ColdConfig {
            tenants: template.tenants.iter().map(|tenant| tenant.name.clone()).collect(),
            shards,
            retention_ms: 1 << 40,
            max_blocks: 200,
            pack_bytes: 20_000,
            linger_ms: 100,
            beat_ms: 300,
            warm_bytes: 40_000,
        };
        let cold = bucket.map(|(name, bucket)| (cold, &**name, bucket.clone()));
        let recorder = Recorder::new(shards, &data_dir.device_history, cold);
        let first_generation = u64::from(data_dir.starts) << 32;
        let driver = |shard: u16| {
            let first = ((self.starts << 8) + u64::from(shard)) << 32;
            let config = ShardConfig {
                shard,
                shards,
                incarnation: self.starts,
                epoch: 0,
                generations: first_generation..first_generation + (1 << 32),
                backing,
                session_ids: first..first + (1 << 32),
                flash: flash.clone(),
                max_in_flight: 32,
                reservations_per_tenant: 1,
                ..template.clone()
            };
            let mut driver = ShardDriver::new(self.number, config);
            driver.server.handle_time(context.now);
            device.iter_mut().for_each(|device| driver.run_flash(&mut device.drive));
            driver
        };
        let report = Report {
            address: self.name.clone(),
            weight: self.weight,
            shards,
            format: VERSION,
            ..Report::default()
        };
        let mut process = Process {
            shards: (0..shards).map(driver).collect(),
            report,
            recorder,
            has_device: flash.is_some(),
            ..Process::default()
        };
        if process.shards.iter().any(|driver| driver.server.shard().recovered().0 > 0) {
            context.tally.mark("node.warm_start");
        }
        context.oracle.node_starts(self.number, &view.state, &mut context.tally);
        process.apply(self.number, view, context);
        self.process = Some(process);
    }
}

impl Process {
    fn follow(&mut self, number: usize, store: &mut Store, context: &mut Context) {
        let now = context.now;
        if self.incoming.is_none() && self.view.revision < store.view.revision {
            let longest = if context.strikes(Fault::DelayedWatch) { 4000 } else { 30 };
            self.incoming = Some((now + context.rng.u64(..longest), store.view.clone()));
        }
        let news = self.incoming.take_if(|(due, _)| *due <= now);
        let has_news = news.is_some() || self.reconciler.is_none();
        news.into_iter().for_each(|(_, view)| self.apply(number, view, context));
        let reconciler = self.reconciler.get_or_insert_with(|| Reconciler::new(now, RESERVE_MS));
        if has_news || (reconciler.is_waiting() && self.next_review <= now) {
            self.next_review = now + REVIEW_MS;
            let (View { state, reports, .. }, seconds) = (&self.view, now / 1000);
            if let Some(next) =
                reconciler.review(state, reports, now, seconds..seconds + LOOK_BACK_S)
            {
                store.swap(next, context);
            }
        }
    }

    fn apply(&mut self, number: usize, view: View, context: &mut Context) {
        self.view = view;
        let (state, name) = (&self.view.state, name(number));
        if state.serial == self.report.serial {
            return;
        }
        let (routes, tenants) =
            (Arc::new(state.table.routes_at(context.now / 1000)), tenants(&name, state));
        let position = state.table.members.iter().position(|member| member.name == name);
        let membership = position.map(|position| Membership {
            position,
            term: state.table.term,
            shares_purges: true,
        });
        for ShardDriver { server, .. } in &mut self.shards {
            server.handle_time(context.now);
            server.with_shard(|shard| {
                shard.adopt(routes.clone(), membership);
                tenants.iter().for_each(|tenant| shard.set_tenant(tenant.clone()));
            });
            if state.pending.is_some() {
                server.with_shard(|shard| shard.begin_handover(HANDOVER_MS));
            }
        }
        let since = std::mem::replace(&mut self.applied.0, state.serial);
        for missed in state.missed.iter().filter(|own| own.node == name && own.serial > since) {
            let tenant =
                tenants.iter().position(|own| own.name == missed.tenant).expect("it stays");
            self.applied.1.resize(self.shards.len(), 0);
            for key in missed.keys.iter().map(|key| BlockKey(key.0)) {
                let identity = (&*missed.weights, missed.identity.0);
                for (driver, last) in self.shards.iter_mut().zip(&mut self.applied.1) {
                    *last = driver.server.with_shard(|own| own.invalidate(tenant, identity, key));
                }
            }
            context.tally.mark("node.applied_deferred");
        }
        (self.report.epoch, self.report.serial) = (state.table.epoch, state.serial);
        context.oracle.node_applies(number, state, context.now);
    }

    fn settle_missed(&mut self, name: &str, store: &mut Store, context: &mut Context) {
        let (serial, numbers) = &mut self.applied;
        let mut shards = self.shards.iter().zip(&*numbers);
        if !numbers.is_empty() && shards.all(|(own, &last)| own.server.shard().has_recorded(last)) {
            let mut next = FleetState::clone(&self.view.state);
            next.settle_missed(name, *serial);
            if store.swap(next, context) {
                numbers.clear();
            }
        }
    }

    fn run_shards(&mut self, machine: &mut Machine, context: &mut Context) {
        let Machine { data_dir, device, bucket, .. } = machine;
        let mut device = device.as_mut().filter(|_| self.has_device);
        for driver in &mut self.shards {
            driver.turn(context);
            device.iter_mut().for_each(|device| driver.run_flash(&mut device.drive));
            driver.pump(&mut self.recorder);
        }
        bucket.iter().for_each(|(_, bucket)| bucket.serve());
        for report in self.recorder.turn(context.now, Some(&mut data_dir.device_history)) {
            match report {
                kvdock_cold::Report::Emptied(..) => context.tally.mark("bucket.emptied"),
                kvdock_cold::Report::Lost => context.tally.mark("bucket.lost"),
                _ => {}
            }
        }
        if let Some(device) = device.filter(|_| context.one_in(100)) {
            device.stamp = Some(data_dir.device_history.history.stamp());
        }
    }

    fn greet(&mut self, context: &mut Context) {
        for greeting in std::mem::take(&mut self.greetings) {
            self.shake_hands(greeting, context);
        }
    }

    fn shake_hands(&mut self, mut greeting: Greeting, context: &mut Context) {
        let Greeting { end, frame, handshake } = &mut greeting;
        let mut bytes = [0; 256];
        match end.read(&mut [IoSliceMut::new(&mut bytes)]) {
            Ok(0) => return,
            count => frame.extend(&bytes[..count.unwrap_or(0)]),
        }
        if Header::bytes_wanted(frame) != Ok(frame.len()) {
            return self.greetings.push(greeting);
        }
        let (frame, mut challenge) = (std::mem::take(frame), Vec::new());
        let find = |id: &_| (0..TENANTS.len()).map(token).find(|token| token.id() == *id);
        match handshake.take().map(|started| started.finish(&frame, find)) {
            Some(Ok(host)) => {
                self.shards[usize::from(host.hello().shard)].admit(greeting.end, host, context)
            }
            Some(Err(refusal)) => refuse(greeting.end, refusal, context),
            None => {
                *handshake = NodeHandshake::start(&frame, [7; 32], &mut challenge).ok();
                let _ = end.write(&[IoSlice::new(&challenge)]);
                self.greetings.push(greeting);
            }
        }
    }
}

fn stamp_of(run: &Run) -> Stamp {
    Stamp { history: run.history, run: run.id, position: run.position }
}

fn record_run(
    name: &str,
    machine: &Machine,
    view: &View,
    store: &mut Store,
    context: &mut Context,
) {
    let (history, last) = (&machine.data_dir.device_history.history, view.state.runs.get(name));
    let Stamp { history: id, run, position } = history.stamp();
    if view.state.next_table().member(name).is_some() && last.is_none_or(|last| last.id != run) {
        let (mut next, start) = (FleetState::clone(&view.state), machine.data_dir.starts);
        let own =
            next.record_run(name, Run { history: id, id: run, position, start, ..Run::default() });
        if last.is_some_and(|last| !history.includes(stamp_of(last))) {
            own.salt = context.rng.u64(..);
        }
        store.swap(next, context);
    }
}

fn tenants(node: &str, state: &FleetState) -> Vec<TenantConfig> {
    let tenants = state.tenants.iter().map(|(name, tenant)| TenantConfig {
        connections: tenant.limits.connections,
        bytes_per_s: tenant.limits.bytes_per_s,
        bytes_in_flight: tenant.limits.bytes_in_flight,
        salt: state.salt(node, name),
        model_salts: tenant.model_salts.clone(),
        purge_salt: tenant.salt,
        ..TenantConfig::new(name, tenant.credentials.iter().map(|known| known.token.id()))
    });
    tenants.collect()
}
