//! What a shard tells the tiers that lie outside it: the cold tier, and the journal that
//! keeps invalidations for any tier that misses them.

use std::cmp::Ordering;
use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use kvdock_proto::{BlockKey, SaltTag};

use super::erasure::FIRST_ERASURE;
use super::selector::Selector;
use crate::namespaces::{NamespaceId, Namespaces};
use crate::{ShardConfig, TenantId};

/// Past so many, misses and blocks go untold, and invalidations wait.
const MAX_NOTICES: usize = 16_384;
/// With blocks asked for and none restored for this long, no lookup says that one is on its way.
const OVERDUE_MS: u64 = 5000;

/// What there is outside a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Nothing,
    Journal,
    /// A journal and a cold tier. It is offered each block that is reused, or with `keeps_all` each new one.
    Cold {
        keeps_all: bool,
    },
}

/// A block's whole name. In their order, a tenant's blocks of one cache salt lie together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub tenant: TenantId,
    pub identity: [u8; 32],
    pub key: BlockKey,
}

impl Ord for Address {
    fn cmp(&self, other: &Self) -> Ordering {
        let start = |own: &Self| (own.tenant, SaltTag::of_key(&own.key));
        let rest = || (&self.identity, &self.key).cmp(&(&other.identity, &other.key));
        start(self).cmp(&start(other)).then_with(rest)
    }
}

impl PartialOrd for Address {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Address {
    pub(crate) fn of(namespaces: &Namespaces, namespace: NamespaceId, key: BlockKey) -> Self {
        Self { tenant: namespaces.tenant(namespace), identity: *namespaces.digest(namespace), key }
    }
}

/// What a shard tells the journal and the cold tier, which must act on these in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Call [`Shard::handle_invalidated`](crate::Shard::handle_invalidated) once neither the
    /// journal's stores nor the cold tier can bring this block back, even after a crash. It applies
    /// to the generations below the one given.
    Invalidate(Address, u64),
    Missed(Address),
    /// A block is worth keeping. [`Shard::export`](crate::Shard::export) copies it.
    Admit {
        address: Address,
        length: u32,
        /// Its position in its chain.
        depth: u32,
    },
    /// The shard has a new tenant.
    Added(TenantId),
    /// It counts as an invalidation of all the blocks that it selects.
    Erase {
        tenant: TenantId,
        selector: Selector,
        before: u64,
        number: u64,
    },
    /// The tenant's blocks that were stored in this second or earlier have expired.
    Expire(TenantId, u32),
    /// Call [`Shard::handle_scrubbed`](crate::Shard::handle_scrubbed) with this number once the cold
    /// tier has no bytes left of the blocks that the notices before it have ended.
    Barrier(u64),
}

#[derive(Clone, Copy, Debug, Default)]
struct Tenant {
    /// Its invalidations and its [`Notice::Added`] that are still queued.
    queued: usize,
    last_invalidation: u64,
}

#[derive(Debug)]
pub(crate) struct Outbox {
    backing: Backing,
    first_generation: u64,
    notices: VecDeque<Notice>,
    /// The misses that need not wait for any notice, so that one tenant's erase holds up no other.
    misses: VecDeque<Address>,
    tenants: Vec<Tenant>,
    invalidations: u64,
    acknowledged: u64,
    /// The last [`Notice::Barrier`] that the cold tier has passed.
    scrubbed: u64,
    /// One shard speaks for all about ages.
    is_first_shard: bool,
    /// The hashes of the addresses that the cold tier has.
    archived: BTreeSet<u64>,
    hasher: FixedState,
    /// When one of those was first missed after the last restore.
    awaited_since: Option<u64>,
}

impl Outbox {
    pub fn new(config: &ShardConfig) -> Self {
        Self {
            backing: config.backing,
            first_generation: config.generations.start,
            notices: VecDeque::new(),
            misses: VecDeque::new(),
            tenants: vec![Tenant::default(); config.tenants.len()],
            invalidations: 0,
            acknowledged: 0,
            scrubbed: FIRST_ERASURE - 1,
            is_first_shard: config.shard == 0,
            archived: BTreeSet::new(),
            hasher: FixedState::with_seed(config.hash_seed),
            awaited_since: None,
        }
    }

    /// How many [`Notice::Invalidate`] and [`Notice::Erase`] there have been.
    pub fn invalidations(&self) -> u64 {
        self.invalidations
    }

    /// Whether the tenant has had no invalidation after the first `count` of all.
    pub fn is_unchanged_since(&self, tenant: TenantId, count: u64) -> bool {
        self.tenants[tenant].last_invalidation <= count
    }

    pub fn first(&self) -> Option<Notice> {
        self.notices.front().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.notices.is_empty() && self.misses.is_empty()
    }

    /// Without `is_first_ready`, only a miss can come out.
    pub fn pop(&mut self, is_first_ready: bool) -> Option<Notice> {
        let notice = is_first_ready.then(|| self.notices.pop_front()).flatten();
        if let Some(
            Notice::Invalidate(Address { tenant, .. }, _)
            | Notice::Erase { tenant, .. }
            | Notice::Added(tenant),
        ) = notice
        {
            self.tenants[tenant].queued -= 1;
        }
        notice.or_else(|| self.misses.pop_front().map(Notice::Missed))
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    pub fn acknowledge(&mut self, invalidations: u64) {
        self.acknowledged = invalidations;
    }

    pub fn is_behind(&self) -> bool {
        self.invalidations - self.acknowledged >= MAX_NOTICES as u64
    }

    pub(super) fn invalidate(&mut self, address: Address, before: u64) {
        if self.backing != Backing::Nothing {
            self.set_archived(&address, false);
            self.count_invalidation(address.tenant);
            self.notices.push_back(Notice::Invalidate(address, before));
        }
    }

    pub fn has_cold_tier(&self) -> bool {
        matches!(self.backing, Backing::Cold { .. })
    }

    pub fn set_archived(&mut self, address: &Address, is_archived: bool) {
        let hash = self.hasher.hash_one(address);
        _ = if is_archived { self.archived.insert(hash) } else { self.archived.remove(&hash) };
    }

    /// Asks the cold tier for a block that no other has. True if it is on its way.
    pub(super) fn miss(&mut self, address: Address, now: u64) -> bool {
        if self.is_full() {
            return false;
        } else if self.tenants[address.tenant].queued == 0 {
            self.misses.push_back(address);
        } else {
            self.notices.push_back(Notice::Missed(address));
        }
        self.archived.contains(&self.hasher.hash_one(address))
            && now - *self.awaited_since.get_or_insert(now) <= OVERDUE_MS
    }

    /// The cold tier has answered for some block.
    pub(super) fn note_answer(&mut self) {
        self.awaited_since = None;
    }

    pub(super) fn offer(&mut self, address: Address, (length, depth): (u32, u32), is_reused: bool) {
        let is_admitted =
            matches!(self.backing, Backing::Cold { keeps_all } if keeps_all || is_reused);
        if is_admitted && !self.is_full() && !self.archived.contains(&self.hasher.hash_one(address))
        {
            self.notices.push_back(Notice::Admit { address, length, depth });
        }
    }

    pub fn add_tenant(&mut self, tenant: TenantId) {
        self.tenants.push(Tenant::default());
        if self.backing != Backing::Nothing {
            self.tenants[tenant].queued += 1;
            self.notices.push_back(Notice::Added(tenant));
        }
    }

    pub(super) fn erase(&mut self, tenant: TenantId, selector: Selector, before: u64, number: u64) {
        // A purge holds through its salts, so it need only be repeated on what earlier starts have
        // stored. Each shard has its own generations, and the journal applies to all shards.
        let is_purge = !matches!(selector, Selector::CacheSalt(_));
        let before = if is_purge { self.first_generation } else { before };
        if self.backing != Backing::Nothing {
            self.count_invalidation(tenant);
            self.drop_last_barrier();
            self.notices.push_back(Notice::Erase { tenant, selector, before, number });
        }
    }

    pub(super) fn expire(&mut self, tenant: TenantId, stored: u32) {
        if self.has_cold_tier() && self.is_first_shard {
            self.drop_last_barrier();
            self.notices.push_back(Notice::Expire(tenant, stored));
        }
    }

    pub(super) fn barrier(&mut self, number: u64) {
        if self.has_cold_tier() {
            self.drop_last_barrier();
            self.notices.push_back(Notice::Barrier(number));
        }
    }

    fn is_full(&self) -> bool {
        self.notices.len() + self.misses.len() >= MAX_NOTICES
    }

    fn count_invalidation(&mut self, tenant: TenantId) {
        self.invalidations += 1;
        let own = &mut self.tenants[tenant];
        (own.queued, own.last_invalidation) = (own.queued + 1, self.invalidations);
    }

    /// Another is about to follow.
    fn drop_last_barrier(&mut self) {
        if let Some(Notice::Barrier(_)) = self.notices.back() {
            self.notices.pop_back();
        }
    }

    pub fn note_scrubbed(&mut self, number: u64) {
        self.scrubbed = number;
    }

    pub(super) fn has_scrubbed(&self, number: u64) -> bool {
        !self.has_cold_tier() || self.scrubbed >= number
    }
}
