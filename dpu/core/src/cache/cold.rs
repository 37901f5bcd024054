//! What a shard tells the tiers that lie outside it: the cold tier, and the journal that
//! keeps invalidations for any tier that misses them.

use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use kvdock_proto::BlockKey;
use kvdock_proto::counters::{Counter, Totals};

use crate::TenantId;
use crate::namespaces::{NamespaceId, Namespaces};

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

/// A block's whole name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address {
    pub tenant: TenantId,
    pub identity: [u8; 32],
    pub key: BlockKey,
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
    /// None of the tenant's blocks can be asked for any more. This shard's first generation
    /// comes with it, since the purge need only be repeated on what earlier starts have stored.
    Purged(TenantId, u64),
}

#[derive(Debug)]
pub(crate) struct Outbox {
    backing: Backing,
    first_generation: u64,
    pub notices: VecDeque<Notice>,
    invalidations: u64,
    acknowledged: u64,
    /// By tenant.
    counters: Vec<Totals>,
    /// The hashes of the addresses that the cold tier has.
    archived: BTreeSet<u64>,
    hasher: FixedState,
    /// When one of those was first missed after the last restore.
    awaited_since: Option<u64>,
}

impl Outbox {
    pub fn new(backing: Backing, first_generation: u64, tenants: usize, hash_seed: u64) -> Self {
        Self {
            backing,
            first_generation,
            notices: VecDeque::new(),
            invalidations: 0,
            acknowledged: 0,
            counters: vec![Totals::default(); tenants],
            archived: BTreeSet::new(),
            hasher: FixedState::with_seed(hash_seed),
            awaited_since: None,
        }
    }

    /// How many [`Notice::Invalidate`] there have been.
    pub fn invalidations(&self) -> u64 {
        self.invalidations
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
            self.invalidations += 1;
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
        if self.notices.len() >= MAX_NOTICES {
            return false;
        }
        self.notices.push_back(Notice::Missed(address));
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
        if is_admitted
            && self.notices.len() < MAX_NOTICES
            && !self.archived.contains(&self.hasher.hash_one(address))
        {
            self.notices.push_back(Notice::Admit { address, length, depth });
        }
    }

    pub fn add_tenant(&mut self, tenant: TenantId) {
        self.counters.push(Totals::default());
        self.tell(Notice::Added(tenant));
    }

    pub fn purge(&mut self, tenant: TenantId) {
        self.tell(Notice::Purged(tenant, self.first_generation));
    }

    /// Queues a notice whatever the limit. Only an operator causes these, so there are few.
    fn tell(&mut self, notice: Notice) {
        if self.backing != Backing::Nothing {
            self.notices.push_back(notice);
        }
    }

    pub fn count_restored(&mut self, tenant: TenantId) {
        self.counters[tenant][Counter::ColdRestored] += 1;
    }

    pub fn stats(&self, tenant: TenantId) -> &Totals {
        &self.counters[tenant]
    }
}
