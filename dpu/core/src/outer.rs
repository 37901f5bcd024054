//! What a shard tells the tiers that lie outside it: the cold tier, and the journal that
//! keeps invalidations for any tier that misses them.

use std::collections::VecDeque;

use kvdock_proto::BlockKey;

use crate::namespaces::NamespaceId;
use crate::store::{Slot, Store};
use crate::{ShardConfig, TenantId};

/// Past so many, misses and blocks go untold, and invalidations wait.
const MAX_NOTICES: usize = 16_384;

/// What there is outside a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outer {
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
    pub(crate) fn of(store: &Store, namespace: NamespaceId, key: BlockKey) -> Self {
        let namespaces = &store.namespaces;
        Self { tenant: namespaces.tenant(namespace), identity: *namespaces.digest(namespace), key }
    }
}

/// An invalidation or a purge, in the form that outlasts a start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalidation {
    pub tenant: String,
    /// What it is filed under, and its key. `None` is all of the tenant's.
    pub block: Option<([u8; 32], BlockKey)>,
    /// It spares this generation and later ones, so it can be applied twice.
    pub before: u64,
}

/// The outer tiers must act on these in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Call [`Shard::handle_forgotten`](crate::Shard::handle_forgotten) once no outer tier can
    /// bring this block back, even after a crash. It is of the generations below this one.
    Forget(Address, u64),
    Missed(Address),
    /// A block of this length is worth keeping. [`Shard::export`](crate::Shard::export) copies it.
    Worthy(Address, u32),
    /// The shard has a new tenant.
    Added(TenantId),
    /// None of the tenant's blocks can be asked for any more. This shard's first generation
    /// comes with it, since the purge need only be repeated on what earlier starts have stored.
    Purged(TenantId, u64),
}

#[derive(Debug)]
pub(crate) struct Outbox {
    outer: Outer,
    first_generation: u64,
    pub notices: VecDeque<Notice>,
    forgotten: u64,
    acknowledged: u64,
    restored: Vec<u64>,
}

impl Outbox {
    pub fn new(config: &ShardConfig) -> Self {
        let (outer, first_generation) = (config.outer, config.generations.start);
        let (notices, restored) = (VecDeque::new(), vec![0; config.tenants.len()]);
        Self { outer, first_generation, notices, forgotten: 0, acknowledged: 0, restored }
    }

    /// How many [`Notice::Forget`] there have been.
    pub fn forgotten(&self) -> u64 {
        self.forgotten
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    pub fn acknowledge(&mut self, forgotten: u64) {
        self.acknowledged = forgotten;
    }

    pub fn is_behind(&self) -> bool {
        self.forgotten - self.acknowledged >= MAX_NOTICES as u64
    }

    pub fn forget(&mut self, address: Address, before: u64) {
        if self.outer != Outer::Nothing {
            self.forgotten += 1;
            self.notices.push_back(Notice::Forget(address, before));
        }
    }

    pub fn miss(&mut self, store: &Store, namespace: NamespaceId, key: BlockKey) {
        if matches!(self.outer, Outer::Cold { .. }) && self.notices.len() < MAX_NOTICES {
            self.notices.push_back(Notice::Missed(Address::of(store, namespace, key)));
        }
    }

    /// A block has been committed. The policy may remember it from an earlier stay.
    pub fn offer(&mut self, store: &Store, slot: Slot) {
        if self.outer == (Outer::Cold { keeps_all: true }) || store[slot].is_reused() {
            self.offer_reused(store, slot);
        }
    }

    pub fn offer_reused(&mut self, store: &Store, slot: Slot) {
        if matches!(self.outer, Outer::Cold { .. }) && self.notices.len() < MAX_NOTICES {
            let block = &store[slot];
            let address = Address::of(store, block.namespace, block.key);
            self.notices.push_back(Notice::Worthy(address, block.length));
        }
    }

    pub fn add_tenant(&mut self, tenant: TenantId) {
        self.restored.push(0);
        self.tell(Notice::Added(tenant));
    }

    pub fn purge(&mut self, tenant: TenantId) {
        self.tell(Notice::Purged(tenant, self.first_generation));
    }

    /// For what only an operator causes, which is never too much.
    fn tell(&mut self, notice: Notice) {
        if self.outer != Outer::Nothing {
            self.notices.push_back(notice);
        }
    }

    pub fn count_restored(&mut self, tenant: TenantId) {
        self.restored[tenant] += 1;
    }

    pub fn stats(&self, tenant: TenantId) -> Option<(&'static str, u64)> {
        matches!(self.outer, Outer::Cold { .. }).then(|| ("cold_restored", self.restored[tenant]))
    }
}
