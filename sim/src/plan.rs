//! What a seed draws: the node's limits, and how often each fault strikes.

use fastrand::Rng;
use kvdock_cold::ColdConfig;
use kvdock_core::flash::{FlashConfig, INDEX_BYTES_PER_BLOCK, Label};
use kvdock_core::{Backing, LinkMode, MemoryPlan, Rights, ShardConfig, TenantConfig};
use kvdock_proto::{Limits, Token};

use crate::workload::keyspaces;

/// Of the one node.
pub const ADDRESS: &str = "node";
/// Each tenant has so many credentials, of which all but the last may be retired.
pub const CREDENTIALS: u8 = 3;
pub const PAGE: u64 = 4096;

macro_rules! faults {
    ($($(#[$doc:meta])* $fault:ident = $name:literal, $one_in:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Fault { $($(#[$doc])* $fault),* }

        impl Fault {
            pub const ALL: &[Self] = &[$(Self::$fault),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$fault => $name),* }
            }

            /// At its most frequent it strikes one in so many of its chances.
            fn rarity(self) -> u32 {
                match self { $(Self::$fault => $one_in),* }
            }
        }
    };
}

faults! {
    LostReply = "lost_reply", 300;
    DelayedReply = "delayed_reply", 100;
    DuplicatedReply = "duplicated_reply", 200;
    MisdirectedReply = "misdirected_reply", 200;
    /// One field that ties a reply to its request is changed.
    ForgedReply = "forged_reply", 100;
    DuplicatedRequest = "duplicated_request", 200;
    CorruptFrame = "corrupt_frame", 300;
    CorruptPayload = "corrupt_payload", 20;
    /// The connection ends in the middle of a message.
    PartialMessage = "partial_message", 200;
    StalledHost = "stalled_host", 200;
    CutConnection = "cut_connection", 100;
    RefusedDial = "refused_dial", 20;
    LateTransfer = "late_transfer", 40;
    /// Its bytes may land at any time, and no completion comes until the faults stop.
    LostCompletion = "lost_completion", 300;
    /// A GPU reset takes away the memory that a transfer was to use.
    LostRegistration = "lost_registration", 50;
    CancelledCall = "cancelled_call", 100;
    HostCrash = "host_crash", 200;
    NodeCrash = "node_crash", 700;
    NodeDrain = "node_drain", 1500;
    ClockJump = "clock_jump", 100;
    RetiredCredential = "retired_credential", 400;
    /// Of a tenant, or of one of its models.
    Purge = "purge", 400;
    /// It is set again at the next strike.
    LiftedMaxAge = "lifted_max_age", 200;
    NewEpoch = "new_epoch", 400;
    /// A crash also takes the drives' unflushed writes.
    PowerCut = "power_cut", 1;
    SlowFlash = "slow_flash", 100;
    FailedRead = "failed_read", 30;
    FailedWrite = "failed_write", 500;
    RottedFlash = "rotted_flash", 30;
    MisdirectedRead = "misdirected_read", 10;
    MisdirectedWrite = "misdirected_write", 100;
    BucketOutage = "bucket_outage", 30;
    /// A request to the bucket fails, and takes effect later all the same.
    LateObject = "late_object", 10;
    TruncatedObject = "truncated_object", 20;
    ShortRead = "short_read", 20;
    ShortListing = "short_listing", 2;
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub mode: LinkMode,
    pub hosts: usize,
    pub shards: u16,
    pub stall_ms: u64,
    /// The template of every shard, with ids that start at zero.
    pub shard: ShardConfig,
    pub cold: Option<ColdConfig>,
    /// Zero for a fault that is off.
    rarities: Vec<u32>,
}

pub fn token(tenant: usize, credential: u8) -> Token {
    Token::new(&format!("tenant{tenant}"), secret(credential)).expect("the name is valid")
}

pub fn secret(credential: u8) -> [u8; 32] {
    [0xa0 + credential; 32]
}

fn tenant(number: usize, guaranteed: u64, cap: u64) -> TenantConfig {
    let credentials = (0..CREDENTIALS).map(|credential| token(number, credential).id());
    TenantConfig { guaranteed, cap, ..TenantConfig::new(token(number, 0).tenant(), credentials) }
}

/// The last credential may always do everything.
fn restrict(tenant: &mut TenantConfig, rng: &mut Rng) {
    let models = keyspaces(&tenant.name, "model");
    for credential in &mut tenant.credentials[..usize::from(CREDENTIALS) - 1] {
        if rng.u8(..8) == 0 {
            credential.rights =
                Rights { read: rng.bool(), write: rng.bool(), invalidate: rng.bool() };
        }
        credential.models = (rng.u8(..8) == 0).then(|| vec![models[0].identity().weights.clone()]);
    }
    tenant.connections = (rng.u8(..8) == 0).then(|| rng.u64(1..=2));
    tenant.bytes_per_s = (rng.u8(..8) == 0).then(|| rng.u64(500_000..5_000_000));
    tenant.bytes_in_flight = (rng.u8(..8) == 0).then(|| rng.u64(1..10_000));
    tenant.max_age = (rng.u8(..4) == 0).then(|| rng.u32(2..25));
}

impl Plan {
    /// One host and no faults, with the limits of `kvdockd`.
    pub fn calm(memory: MemoryPlan, shards: u16) -> Self {
        let (generations, session_ids) = (0..u32::MAX.into(), 0..u32::MAX.into());
        let shard = ShardConfig {
            generations,
            session_ids,
            ..ShardConfig::new(memory, vec![tenant(0, 0, u64::MAX)])
        };
        let rarities = vec![0; Fault::ALL.len()];
        let (mode, cold) = (LinkMode::Streamed, None);
        Self { mode, hosts: 1, shards, stall_ms: 10_000, shard, cold, rarities }
    }

    /// Capacities are tiny, so that edges are met often.
    pub fn draw(rng: &mut Rng) -> Self {
        let pages = rng.u16(4..=40);
        let memory = MemoryPlan::of_pages(pages.into());
        let tenants = (0..rng.usize(1..=3)).map(|number| {
            let guaranteed = u64::from(rng.u16(0..=pages / 4)) * PAGE;
            let cap = guaranteed + u64::from(rng.u16(2..=pages)) * PAGE;
            tenant(number, guaranteed, if rng.bool() { cap } else { u64::MAX })
        });
        let mut tenants: Vec<_> = tenants.collect();
        tenants.iter_mut().for_each(|tenant| restrict(tenant, rng));
        // Most limits are tight in a few seeds only, or one would hide the others.
        let mut limit =
            |tight: u32, roomy: u32| if rng.u8(..6) == 0 { rng.u32(1..=tight) } else { roomy };
        let (sessions, requests) = (limit(5, 64) as usize, limit(4, 32) as usize);
        let (holds, namespaces) = (limit(3, 32) as usize, limit(2, 8) as usize);
        let retained_blocks = limit(40, 1000) as usize;
        let (generations, session_ids) = (limit(300, u32::MAX), limit(40, u32::MAX));
        let max_payload = memory.limits().max_payload.min(rng.u32(1000..40_000));
        let limits = Limits {
            window: rng.u16(1..=8),
            max_items: rng.u16(1..=16),
            max_block: max_payload.min(rng.u32(500..20_000)),
            max_payload,
        };
        let shard = ShardConfig {
            generations: 0..generations.into(),
            session_ids: 0..session_ids.into(),
            hash_seed: rng.u64(..),
            limits,
            max_sessions: sessions,
            max_in_flight: requests,
            reservations_per_tenant: holds,
            retained_blocks,
            identities_per_tenant: namespaces,
            longest_pin_ms: rng.u32(200..3000),
            resume_ms: rng.u32(100..4000),
            ..ShardConfig::new(memory, tenants)
        };
        // With about half of the faults off, the rest get deep enough to matter.
        let rarity = |fault: &Fault| if rng.bool() { fault.rarity() * rng.u32(1..=6) } else { 0 };
        let rarities = Fault::ALL.iter().map(rarity).collect();
        let mode = if rng.bool() { LinkMode::Streamed } else { LinkMode::NodeInitiated };
        let (hosts, shards, stall_ms) = (rng.usize(1..=5), rng.u16(1..=3), rng.u64(100..600));
        let mut plan = Self { mode, hosts, shards, stall_ms, shard, cold: None, rarities };
        plan.draw_tiers(rng);
        plan
    }

    fn draw_tiers(&mut self, rng: &mut Rng) {
        let device = |rng: &mut Rng| {
            let size = (2 + u64::from(self.shards) * rng.u64(36..70)) * PAGE;
            let zones = rng.u16(1..=2);
            Label { zones, ..Label::new(rng.u128(..).to_le_bytes(), size, self.shards) }
        };
        self.shard.flash = rng.bool().then(|| FlashConfig {
            devices: (0..rng.u8(1..=2)).map(|_| device(rng)).collect(),
            index_bytes: rng.u64(8..100) * INDEX_BYTES_PER_BLOCK,
            bytes_per_day: (rng.u8(..8) == 0).then(|| rng.u64(..30_000_000)),
            ..FlashConfig::default()
        });
        if rng.u8(..3) == 0 {
            self.shard.backing = Backing::Cold { keeps_all: rng.bool() };
            self.cold = Some(ColdConfig {
                tenants: self.shard.tenants.iter().map(|tenant| tenant.name.clone()).collect(),
                shards: self.shards,
                retention_ms: if rng.bool() { rng.u64(500..4000) } else { 1 << 40 },
                max_blocks: rng.u16(8..100).into(),
                pack_bytes: rng.u64(2000..30_000),
                linger_ms: rng.u64(10..300),
                beat_ms: rng.u64(100..1000),
                warm_bytes: rng.u64(..3) * 40_000,
            });
        }
        if self.shard.flash.is_some() || self.cold.is_some() {
            self.rarities[Fault::NodeCrash as usize] /= 5;
        }
        // A table has two copies. A write that the drive loses is as much as that can bear.
        if rng.u8(..3) > 0 {
            self.stop_flash_damage();
        } else if self.rarity(Fault::MisdirectedWrite) > 0 {
            for fault in
                [Fault::PowerCut, Fault::RottedFlash, Fault::FailedRead, Fault::MisdirectedRead]
            {
                self.rarities[fault as usize] = 0;
            }
        }
    }

    pub fn stop_flash_damage(&mut self) {
        self.rarities[Fault::MisdirectedWrite as usize] = 0;
    }

    /// Gives a device a new label, which leaves nothing valid on it.
    pub fn format(&mut self, device: usize, rng: &mut Rng) {
        self.shard.flash.iter_mut().for_each(|flash| rng.fill(&mut flash.devices[device].id));
    }

    pub fn rarity(&self, fault: Fault) -> u32 {
        self.rarities[fault as usize]
    }

    pub fn stop_faults(&mut self) {
        self.rarities.fill(0);
    }
}
