//! The blocks in DRAM: their index, lifecycle and pins.
//!
//! Whatever may touch a block's bytes (a transfer, a lease, a reservation) holds a pin, and bytes
//! are freed only when the last pin goes. Every promise about reuse rests on that one rule.

mod eviction;
mod extents;
mod recency;

use std::hash::BuildHasher;
use std::ops::{Index, Range};

use foldhash::fast::FixedState;
use kvdock_proto::{BlockKey, Checksum, Item, Status};
use slab::Slab;

pub(crate) use self::eviction::ChainEnd;
use self::extents::Extents;
pub(crate) use self::extents::{ExtentId, UNIT};
use self::recency::Recency;
use crate::hash_index::HashIndex;
use crate::namespaces::{NamespaceId, Namespaces};
use crate::{ShardConfig, TenantId};

/// The least that a block takes, which is what bounds the number of blocks.
pub(crate) const MIN_CHARGE: u64 = 4096;

pub(crate) const TABLE_BYTES_PER_MIN_CHARGE: u64 = size_of::<Block>() as u64
    + HashIndex::BYTES_PER_SLOT
    + Recency::BYTES_PER_SLOT
    + Extents::BYTES_PER_UNIT * (MIN_CHARGE / UNIT);

/// A block's position in the store. It stays valid while the block is pinned.
pub(crate) type Slot = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Reserved,
    Writing,
    /// Whole, and waiting for its commit.
    Written,
    Committed,
    /// Out of the index, and waiting for its pins to go.
    Evicting,
}

#[derive(Debug)]
pub(crate) struct Block {
    pub key: BlockKey,
    pub generation: u64,
    pub checksum: Checksum,
    pub length: u32,
    pub extents: ExtentId,
    pub namespace: NamespaceId,
    pub state: State,
    pins: u64,
}

/// What one tenant has in the store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Account {
    pub guaranteed: u64,
    pub cap: u64,
    /// Arena bytes of its blocks, in any state.
    pub charged: u64,
    /// The part of `charged` that is committed and not pinned.
    pub evictable: u64,
    pub blocks: u64,
    pub block_bytes: u64,
    pub evictions: u64,
}

impl Account {
    pub fn pinned(&self) -> u64 {
        self.charged - self.evictable
    }
}

#[derive(Debug)]
pub(crate) struct Store {
    pub namespaces: Namespaces,
    blocks: Slab<Block>,
    index: HashIndex,
    hasher: FixedState,
    extents: Extents,
    recency: Recency,
    accounts: Vec<Account>,
    arena_bytes: u64,
}

impl Store {
    pub fn new(config: &ShardConfig) -> Self {
        let arena_bytes = config.memory.arena_bytes();
        let slots = units(arena_bytes) as usize / units(MIN_CHARGE) as usize;
        let accounts = config.tenants.iter().map(|tenant| Account {
            guaranteed: tenant.guaranteed,
            cap: tenant.cap.min(arena_bytes),
            ..Account::default()
        });
        Self {
            namespaces: Namespaces::new(config.tenants.len(), config.namespaces_per_tenant),
            blocks: Slab::with_capacity(slots),
            index: HashIndex::new(slots),
            hasher: FixedState::with_seed(config.hash_seed),
            extents: Extents::new(units(arena_bytes)),
            recency: Recency::new(slots, config.tenants.len()),
            accounts: accounts.collect(),
            arena_bytes,
        }
    }

    pub fn account(&self, tenant: TenantId) -> &Account {
        &self.accounts[tenant]
    }

    pub fn extent(&self, extent: ExtentId) -> (Range<u64>, ExtentId) {
        self.extents.get(extent)
    }

    /// The block under `key`, committed or on its way there.
    pub fn find(&self, namespace: NamespaceId, key: &BlockKey) -> Option<Slot> {
        self.index.find(self.hash(namespace, key), |slot| {
            let block = &self.blocks[slot];
            block.key == *key && block.namespace == namespace
        })
    }

    /// Sets room aside for `item` out of `budget`, evicting if need be. The caller gets the
    /// block's first pin.
    pub fn reserve(
        &mut self,
        namespace: NamespaceId,
        item: &Item,
        generation: u64,
        budget: &mut u64,
    ) -> Result<Slot, Status> {
        if let Some(slot) = self.find(namespace, &item.key) {
            if self.blocks[slot].state != State::Committed {
                return Err(Status::Busy);
            }
            // Someone computed this block again, which counts as a use.
            self.pin(slot);
            self.unpin(slot);
            return Err(Status::Exists);
        }
        let (tenant, charge) = (self.namespaces.tenant(namespace), charge(item.length));
        let left = budget.checked_sub(charge).ok_or(Status::Full)?;
        self.make_room(tenant, charge)?;
        *budget = left;
        let extents = self.extents.allocate(units(charge)).ok_or(Status::Full)?;
        self.accounts[tenant].charged += charge;
        self.namespaces.retain(namespace);
        let slot = self.blocks.insert(Block {
            key: item.key,
            generation,
            checksum: Checksum::default(),
            length: item.length,
            extents,
            namespace,
            state: State::Reserved,
            pins: 1,
        });
        self.index.insert(self.hash(namespace, &item.key), slot);
        Ok(slot)
    }

    pub fn start_write(&mut self, slot: Slot, checksum: Checksum) {
        self.advance(slot, State::Reserved, State::Writing).checksum = checksum;
    }

    pub fn finish_write(&mut self, slot: Slot) {
        self.advance(slot, State::Writing, State::Written);
    }

    /// Makes a written block visible. The caller still holds a pin.
    pub fn commit(&mut self, slot: Slot) {
        let length = self.advance(slot, State::Written, State::Committed).length;
        let account = self.account_of(slot);
        account.blocks += 1;
        account.block_bytes += u64::from(length);
    }

    pub fn pin(&mut self, slot: Slot) {
        let block = &mut self.blocks[slot];
        block.pins += 1;
        if block.pins == 1 {
            let (tenant, charge) = (self.namespaces.tenant(block.namespace), charge(block.length));
            self.recency.remove(tenant, slot);
            self.accounts[tenant].evictable -= charge;
        }
    }

    /// Drops a pin. With the last one a committed block becomes the most recently used, and any
    /// other is freed.
    pub fn unpin(&mut self, slot: Slot) {
        let block = &mut self.blocks[slot];
        block.pins -= 1;
        if block.pins > 0 {
            return;
        }
        let (tenant, charge) = (self.namespaces.tenant(block.namespace), charge(block.length));
        if block.state == State::Committed {
            self.recency.push(tenant, slot);
            self.accounts[tenant].evictable += charge;
        } else {
            self.unlink(slot);
            let block = self.blocks.remove(slot);
            self.extents.free(block.extents);
            self.accounts[tenant].charged -= charge;
            self.namespaces.release(block.namespace);
        }
    }

    /// Makes a block absent now, and frees it once nothing pins it.
    pub fn discard(&mut self, slot: Slot) {
        self.pin(slot);
        self.unlink(slot);
        self.unpin(slot);
    }

    fn unlink(&mut self, slot: Slot) {
        let state = std::mem::replace(&mut self.blocks[slot].state, State::Evicting);
        let Block { namespace, key, length, .. } = self.blocks[slot];
        if state != State::Evicting {
            self.index.remove(self.hash(namespace, &key), slot);
        }
        if state == State::Committed {
            let account = self.account_of(slot);
            account.blocks -= 1;
            account.block_bytes -= u64::from(length);
        }
    }

    fn advance(&mut self, slot: Slot, from: State, to: State) -> &mut Block {
        let block = &mut self.blocks[slot];
        debug_assert!(block.state == from && block.pins > 0);
        block.state = to;
        block
    }

    fn account_of(&mut self, slot: Slot) -> &mut Account {
        &mut self.accounts[self.namespaces.tenant(self.blocks[slot].namespace)]
    }

    fn hash(&self, namespace: NamespaceId, key: &BlockKey) -> u64 {
        self.hasher.hash_one((namespace, key))
    }
}

impl Index<Slot> for Store {
    type Output = Block;

    fn index(&self, slot: Slot) -> &Block {
        &self.blocks[slot]
    }
}

/// The arena bytes that a block of `length` takes.
pub(crate) fn charge(length: u32) -> u64 {
    u64::from(length).next_multiple_of(UNIT).max(MIN_CHARGE)
}

/// [`MemoryPlan::MAX`](crate::MemoryPlan::MAX) keeps the result in range.
#[allow(clippy::cast_possible_truncation)]
fn units(bytes: u64) -> u32 {
    (bytes / UNIT) as u32
}
