//! A shard's limits. All but the tenants' are fixed at start.

use std::ops::Range;

use kvdock_proto::{Limits, MAX_BLOCK};

use crate::cache::dram::{self, MIN_CHARGE, UNIT};
use crate::flash::{FlashConfig, PAGE};
use crate::{Backing, Sampler, Scoreboard, TenantConfig};

/// How a shard's memory divides between blocks and the tables that describe them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryPlan {
    arena: u64,
}

impl MemoryPlan {
    /// The least memory for a shard.
    pub const MIN: u64 = 1 << 20;
    /// The most memory for a shard, so that its tables can use 32-bit indexes.
    pub const MAX: u64 = 512 << 30;

    /// The largest arena that fits in `memory` together with its tables, which are sized for
    /// the smallest blocks. `None` outside [`Self::MIN`] to [`Self::MAX`].
    pub fn within(memory: u64) -> Option<Self> {
        let blocks = memory / (MIN_CHARGE + dram::TABLE_BYTES_PER_MIN_CHARGE);
        (Self::MIN..=Self::MAX).contains(&memory).then_some(Self { arena: blocks * MIN_CHARGE })
    }

    /// An arena of exactly `pages` times 4 KiB, with its tables on top.
    pub fn of_pages(pages: u32) -> Self {
        Self { arena: (u64::from(pages) * MIN_CHARGE).min(Self::MAX) }
    }

    /// Bytes that the driver must provide for blocks.
    pub fn arena_bytes(self) -> u64 {
        self.arena
    }

    /// The most ordinary memory that the arena's tables can take.
    pub fn table_bytes(self) -> u64 {
        self.arena / MIN_CHARGE * dram::TABLE_BYTES_PER_MIN_CHARGE
    }

    /// One for each 16 KiB, so that their table takes less than a percent of the memory.
    pub fn retained_blocks(self) -> usize {
        (self.arena >> 14).max(4096).try_into().unwrap_or(usize::MAX)
    }

    /// The widest limits for this arena. No one request may hold more than half of it.
    pub fn limits(self) -> Limits {
        let half = self.arena / 2 / UNIT * UNIT;
        let max_block = u32::try_from(half).unwrap_or(u32::MAX).min(MAX_BLOCK);
        Limits { max_block, max_payload: max_block, ..Limits::WIDEST }
    }
}

/// Everything that a shard is told at start.
#[derive(Clone, Debug)]
pub struct ShardConfig {
    pub shard: u16,
    pub shards: u16,
    pub incarnation: u64,
    pub epoch: u64,
    /// Generations to hand out: not zero, and never given to this shard before.
    pub generations: Range<u64>,
    /// Session ids to hand out, never given to any shard of this node before.
    pub session_ids: Range<u64>,
    /// Kept from hosts, so that they cannot pick keys that collide in the index.
    pub hash_seed: u64,
    pub memory: MemoryPlan,
    pub flash: Option<FlashConfig>,
    pub backing: Backing,
    /// For eviction from DRAM. A node's shards share one.
    pub scoreboard: Scoreboard,
    /// If someone takes its samples.
    pub sampler: Option<Sampler>,
    pub limits: Limits,
    pub tenants: Vec<TenantConfig>,
    /// Sessions, with or without a link.
    pub max_sessions: usize,
    /// Requests in progress, quarantined ones included.
    pub max_in_flight: usize,
    pub reservations_per_tenant: usize,
    /// How many blocks all tenants can retain or pin.
    pub retained_blocks: usize,
    /// How many of the newest identities are kept whole, to explain misses.
    pub identities_per_tenant: usize,
    /// The longest that a reservation or a transfer can last.
    pub longest_pin_ms: u32,
    /// How long a session that lost its link can be resumed.
    pub resume_ms: u32,
}

impl ShardConfig {
    /// The most ordinary memory that a retained block takes.
    pub const BYTES_PER_RETAINED: u64 = 112;

    /// The only shard of a node on its first start, with the limits that `kvdockd` uses.
    pub fn new(memory: MemoryPlan, tenants: Vec<TenantConfig>) -> Self {
        Self {
            shard: 0,
            shards: 1,
            incarnation: 1,
            epoch: 1,
            generations: 1..u64::MAX,
            session_ids: 1..u64::MAX,
            hash_seed: 0,
            memory,
            flash: None,
            backing: Backing::Nothing,
            scoreboard: Scoreboard::default(),
            sampler: None,
            limits: memory.limits(),
            tenants,
            max_sessions: 2048,
            max_in_flight: 1024,
            reservations_per_tenant: 65_536,
            retained_blocks: memory.retained_blocks(),
            identities_per_tenant: 4096,
            longest_pin_ms: 60_000,
            resume_ms: 10_000,
        }
    }

    /// The arena, and after it the memory through which flash's tables pass.
    pub fn driver_bytes(&self) -> u64 {
        self.memory.arena_bytes() + self.flash.as_ref().map_or(0, FlashConfig::staging_bytes)
    }

    /// The longest block for a tenant with this cap. Flash takes any block that DRAM does.
    pub fn largest_block(&self, cap: u64) -> u32 {
        let room = match &self.flash {
            Some(flash) => cap.min(flash.largest_block()) / PAGE * PAGE,
            None => cap / UNIT * UNIT,
        };
        self.limits.max_block.min(room.try_into().unwrap_or(u32::MAX)).max(1)
    }
}
