//! Decides which block leaves a tier next. DRAM and flash each have a policy of their own.
//!
//! A block's rank is the time of its last use, plus a credit that grows with its reuses. A chain's
//! earlier block is used whenever a later one is, so it never ranks lower. How large the credit
//! should be depends on the traffic: the policy works out which hits each of a few credits would
//! have had, and follows the best. One of them is zero, which is plain LRU.
//!
//! A node's shards share the clock and the scores, so they rank a chain's blocks alike. A policy
//! sees only slots and sizes, and never touches a tier or a block's bytes.

mod ghost_list;
mod recency;
mod shadow_policies;
mod shares;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::fast::FixedState;

use self::ghost_list::GhostList;
pub(crate) use self::recency::Recency;
use self::shadow_policies::{PERIODS_PER_CAPACITY, Scores, ShadowPolicies};
pub(crate) use self::shares::{Candidate, Share, pick_victim};

const MOST_REUSES: u8 = 7;
/// Blocks with as many reuses form a class.
const CLASSES: usize = MOST_REUSES as usize + 1;

const TICKS_PER_PERIOD: u64 = 256;
/// The clock moves on so far while the node admits as much as the tier holds.
pub(crate) const TICKS_PER_CAPACITY: u64 = TICKS_PER_PERIOD * PERIODS_PER_CAPACITY;
/// So that blocks which are large for their tier do not each end a period.
const MIN_ADMISSIONS_PER_PERIOD: u64 = 4;

/// What a node's shards share about one tier: its clock, and the score of each credit.
#[derive(Clone, Debug, Default)]
pub struct Scoreboard(Arc<(AtomicU64, Scores)>);

/// How a block has been used. Time is counted in ticks, and passes as blocks are admitted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AccessRecord {
    pub tick: u32,
    pub reuses: u8,
}

/// Why a block is kept past its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Keep {
    Retained,
    Pinned,
}

#[derive(Debug)]
pub(crate) struct Policy {
    /// By a block's name, how many retentions and how many pins have it.
    kept: HashMap<u64, [u32; 2], FixedState>,
    scoreboard: Scoreboard,
    shadow_policies: ShadowPolicies,
    ghost_list: GhostList,
    /// The node's clock, as it was last read.
    now: u64,
    shard_capacity: u64,
    node_capacity: u64,
    /// Admitted bytes that make less than a tick, times [`TICKS_PER_CAPACITY`].
    unposted: u64,
}

impl Policy {
    pub const BYTES_PER_REMEMBERED: u64 = GhostList::BYTES_PER_BLOCK;

    /// For one of `shards` parts of a tier, each of `capacity` bytes. Up to `remembered` evicted
    /// blocks keep their access record.
    pub fn new(
        (capacity, shards): (u64, u16),
        remembered: usize,
        scoreboard: Scoreboard,
        hash_seed: u64,
    ) -> Self {
        let mut policy = Self {
            shadow_policies: ShadowPolicies::new(capacity, &scoreboard.0.1),
            kept: HashMap::with_hasher(FixedState::with_seed(hash_seed)),
            ghost_list: GhostList::new(remembered),
            scoreboard,
            now: 0,
            shard_capacity: capacity,
            node_capacity: (capacity * u64::from(shards)).max(1),
            unposted: 0,
        };
        policy.read_clock();
        policy
    }

    #[allow(clippy::cast_possible_truncation)] // Ticks are compared by their difference.
    pub fn tick(&self) -> u32 {
        self.now as u32
    }

    /// A block enters the tier. `name` is some 64 bits of its key.
    pub fn admit(&mut self, name: u64, bytes: u64) -> AccessRecord {
        let most = self.shard_capacity / PERIODS_PER_CAPACITY / MIN_ADMISSIONS_PER_PERIOD;
        self.unposted += bytes.min(most) * TICKS_PER_CAPACITY;
        if self.unposted >= self.node_capacity {
            self.scoreboard.0.0.fetch_add(self.unposted / self.node_capacity, Ordering::Relaxed);
            self.unposted %= self.node_capacity;
        }
        match self.ghost_list.take(name) {
            Some(earlier) => self.reuse(earlier, bytes),
            None => {
                self.read_clock();
                self.enter(0, bytes)
            }
        }
    }

    /// Sets the clock past the latest use of any block that a start has found.
    pub fn resume_after(&mut self, tick: u32) {
        self.scoreboard.0.0.fetch_max(u64::from(tick) + 1, Ordering::Relaxed);
        self.read_clock();
    }

    /// A start has found a block with this access record.
    pub fn readmit(&mut self, access_record: AccessRecord, bytes: u64) -> AccessRecord {
        let access_record =
            AccessRecord { reuses: access_record.reuses.min(MOST_REUSES), ..access_record };
        self.shadow_policies.add(self.period_of(access_record), access_record.reuses, bytes);
        access_record
    }

    pub fn reuse(&mut self, access_record: AccessRecord, bytes: u64) -> AccessRecord {
        self.read_clock();
        self.shadow_policies.score(self.period_of(access_record), access_record.reuses, bytes);
        self.shadow_policies.remove(self.period_of(access_record), access_record.reuses, bytes);
        self.enter(access_record.reuses + 1, bytes)
    }

    /// Moves a block's last use back to `tick`, which is that of the block before it in its chain.
    pub fn backdate(&mut self, access_record: AccessRecord, tick: u32, bytes: u64) -> AccessRecord {
        self.shadow_policies.remove(self.period_of(access_record), access_record.reuses, bytes);
        self.readmit(AccessRecord { tick, ..access_record }, bytes)
    }

    pub fn note_evicted(&mut self, name: u64, access_record: AccessRecord) {
        self.ghost_list.insert(name, access_record);
    }

    /// One more retention has the block, or one fewer.
    pub fn set_kept(&mut self, name: u64, keep: Keep, is_kept: bool) {
        let counts = self.kept.entry(name).or_default();
        let count = &mut counts[keep as usize];
        *count = if is_kept { *count + 1 } else { *count - 1 };
        if *counts == [0, 0] {
            self.kept.remove(&name);
        }
    }

    #[inline]
    pub fn kept(&self, name: u64) -> Option<Keep> {
        self.kept.get(&name).map(|&[_, pins]| if pins > 0 { Keep::Pinned } else { Keep::Retained })
    }

    pub fn remembers(&self, name: u64) -> bool {
        self.ghost_list.contains(name)
    }

    /// The lowest goes first. Ranks compare only until the next admission or reuse.
    fn rank(&self, access_record: AccessRecord) -> i64 {
        let credit =
            self.shadow_policies.credit(access_record.reuses) * TICKS_PER_PERIOD.cast_signed();
        credit - i64::from(self.age(access_record))
    }

    fn enter(&mut self, reuses: u8, bytes: u64) -> AccessRecord {
        self.readmit(AccessRecord { tick: self.tick(), reuses }, bytes)
    }

    fn read_clock(&mut self) {
        self.now = self.scoreboard.0.0.load(Ordering::Relaxed);
        if self.now / TICKS_PER_PERIOD != self.shadow_policies.period() {
            self.shadow_policies.advance_to(self.now / TICKS_PER_PERIOD, &self.scoreboard.0.1);
        }
    }

    fn age(&self, access_record: AccessRecord) -> u32 {
        self.tick().wrapping_sub(access_record.tick)
    }

    fn period_of(&self, access_record: AccessRecord) -> u64 {
        self.now.saturating_sub(self.age(access_record).into()) / TICKS_PER_PERIOD
    }
}
