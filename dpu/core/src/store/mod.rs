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
use crate::flash::{TRAILER_LEN, record_bytes};
use crate::hash_index::HashIndex;
use crate::namespaces::{NamespaceId, Namespaces};
use crate::policy::{Policy, Standing};
use crate::{Memory, NONE, ShardConfig, TenantId};

/// The least that a block takes, which is what bounds the number of blocks.
pub(crate) const MIN_CHARGE: u64 = 4096;

/// The policy remembers so many evicted blocks for each that could be held. Blocks are rarely
/// near the least size, so that is a long history.
const REMEMBERED_PER_SLOT: usize = 4;

pub(crate) const TABLE_BYTES_PER_MIN_CHARGE: u64 = size_of::<Block>() as u64
    + HashIndex::BYTES_PER_SLOT
    + Recency::BYTES_PER_SLOT
    + Policy::BYTES_PER_REMEMBERED * REMEMBERED_PER_SLOT as u64
    + Extents::BYTES_PER_UNIT * (MIN_CHARGE / UNIT);

/// A block's position in the store. It stays valid while the block is pinned.
pub(crate) type Slot = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Reserved,
    Writing,
    /// Whole, and waiting for its commit.
    Written,
    /// Committed earlier, and on its way back from flash.
    Fetching,
    Committed,
    /// Out of the index, and waiting for its pins to go.
    Evicting,
}

/// How far a block has got towards flash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Saving {
    No,
    Queued,
    Done,
}

#[derive(Debug)]
pub(crate) struct Block {
    pub key: BlockKey,
    pub generation: u64,
    pub checksum: Checksum,
    pub length: u32,
    pub extents: ExtentId,
    pub namespace: NamespaceId,
    pub tenant: u16,
    pub state: State,
    pub saving: Saving,
    standing: Standing,
    pins: u64,
}

impl Block {
    pub fn is_reused(&self) -> bool {
        self.standing.reuses > 0
    }

    /// Whether it is a hit, if need be after a wait.
    pub fn is_visible(&self) -> bool {
        matches!(self.state, State::Committed | State::Fetching)
    }

    fn history_name(&self) -> u64 {
        history_name(self.tenant.into(), &self.key)
    }
}

fn history_name(tenant: TenantId, key: &BlockKey) -> u64 {
    let (words, _) = key.0.as_chunks();
    u64::from_le_bytes(words[1]) ^ u64::from_le_bytes(words[3]) ^ (tenant as u64) << 8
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
    policy: Policy,
    accounts: Vec<Account>,
    arena_bytes: u64,
    /// With flash, a block is laid out as its record.
    has_trailers: bool,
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
            namespaces: Namespaces::new(config.tenants.len(), config.identities_per_tenant),
            blocks: Slab::with_capacity(slots),
            index: HashIndex::new(slots),
            hasher: FixedState::with_seed(config.hash_seed),
            extents: Extents::new(units(arena_bytes)),
            recency: Recency::new(slots, config.tenants.len()),
            policy: Policy::new(
                arena_bytes,
                slots * REMEMBERED_PER_SLOT,
                config.scoreboard.clone(),
            ),
            accounts: accounts.collect(),
            arena_bytes,
            has_trailers: config.flash.is_some(),
        }
    }

    pub fn add_tenant(&mut self) {
        self.accounts.push(Account::default());
        self.recency.add_tenant();
        self.namespaces.add_tenant();
    }

    /// Whether the block was evicted, and not too long ago to tell.
    pub fn remembers(&self, tenant: TenantId, key: &BlockKey) -> bool {
        self.policy.remembers(history_name(tenant, key))
    }

    /// Discards every block of these namespaces, which are in order.
    pub fn discard_all(&mut self, namespaces: &[NamespaceId]) {
        for slot in 0..self.slots() {
            if self
                .get(slot)
                .is_some_and(|block| namespaces.binary_search(&block.namespace).is_ok())
            {
                self.discard(slot);
            }
        }
    }

    pub fn account(&self, tenant: TenantId) -> &Account {
        &self.accounts[tenant]
    }

    pub fn extent(&self, extent: ExtentId) -> (Range<u64>, ExtentId) {
        self.extents.get(extent)
    }

    /// The arena bytes that a block of `length` takes.
    pub fn charge(&self, length: u32) -> u64 {
        match self.has_trailers {
            true => record_bytes(length),
            false => u64::from(length).next_multiple_of(UNIT).max(MIN_CHARGE),
        }
    }

    /// All the bytes that a block takes, in order.
    pub fn ranges(&self, slot: Slot) -> impl Iterator<Item = Range<u64>> {
        let first = self.extents.get(self.blocks[slot].extents);
        let follow = |&(_, next): &(_, ExtentId)| (next != NONE).then(|| self.extents.get(next));
        std::iter::successors(Some(first), follow).map(|(range, _)| range)
    }

    /// The block's bytes, piece by piece.
    pub fn payload<'a>(
        &self,
        slot: Slot,
        memory: &'a impl Memory,
    ) -> impl Iterator<Item = &'a [u8]> {
        self.ranges(slot).scan(u64::from(self.blocks[slot].length), |left, range| {
            let length = (range.end - range.start).min(*left);
            *left -= length;
            Some(memory.bytes(range.start..range.start + length))
        })
    }

    pub fn trailer(&self, slot: Slot) -> Range<u64> {
        let end = self.ranges(slot).last().map_or(TRAILER_LEN, |last| last.end);
        end - TRAILER_LEN..end
    }

    /// Every slot is below this.
    pub fn slots(&self) -> Slot {
        self.blocks.capacity()
    }

    pub fn get(&self, slot: Slot) -> Option<&Block> {
        self.blocks.get(slot)
    }

    /// The block under `key`, committed or on its way there.
    pub fn find(&self, namespace: NamespaceId, key: &BlockKey) -> Option<Slot> {
        self.index.find(self.hash(namespace, key), |slot| {
            let block = &self.blocks[slot];
            block.key == *key && block.namespace == namespace
        })
    }

    /// Draws what [`Self::find`] will read for these items into the CPU's cache. Each pass's reads
    /// overlap, where one search after another would wait for each in turn.
    pub fn warm(&self, namespace: NamespaceId, items: &[Item]) {
        const AT_ONCE: usize = 64;
        for items in items.chunks(AT_ONCE) {
            let mut hashes = [0; AT_ONCE];
            let mut slots = [None; AT_ONCE];
            hashes
                .iter_mut()
                .zip(items)
                .for_each(|(hash, item)| *hash = self.hash(namespace, &item.key));
            slots
                .iter_mut()
                .zip(&hashes[..items.len()])
                .for_each(|(slot, &hash)| *slot = self.index.first(hash));
            for &slot in slots.iter().flatten() {
                let Block { key, state, .. } = &self.blocks[slot];
                std::hint::black_box((key.0[0], *state, self.index.after(slot)));
            }
        }
    }

    /// Sets room aside for `item`, whose key is absent, out of `budget`, evicting if need be. The
    /// caller gets the block's first pin.
    pub fn reserve(
        &mut self,
        namespace: NamespaceId,
        item: &Item,
        generation: u64,
        budget: &mut u64,
    ) -> Result<Slot, Status> {
        let left = budget.checked_sub(self.charge(item.length)).ok_or(Status::Full)?;
        let slot = self.borrow(self.namespaces.tenant(namespace), item.length, generation)?;
        *budget = left;
        self.namespaces.retain(namespace);
        let block = &mut self.blocks[slot];
        (block.key, block.namespace, block.state) = (item.key, namespace, State::Reserved);
        self.index.insert(self.hash(namespace, &item.key), slot);
        Ok(slot)
    }

    /// Room for a block that has no name and cannot be found. It goes with the caller's pin.
    pub fn borrow(
        &mut self,
        tenant: TenantId,
        length: u32,
        generation: u64,
    ) -> Result<Slot, Status> {
        let charge = self.charge(length);
        self.make_room(tenant, charge)?;
        let extents = self.extents.allocate(units(charge)).ok_or(Status::Full)?;
        self.accounts[tenant].charged += charge;
        Ok(self.blocks.insert(Block {
            key: BlockKey::default(),
            generation,
            checksum: Checksum::default(),
            length,
            extents,
            namespace: NONE,
            tenant: tenant.try_into().unwrap_or(u16::MAX),
            state: State::Evicting,
            saving: Saving::No,
            standing: Standing::default(),
            pins: 1,
        }))
    }

    pub fn start_fetch(&mut self, slot: Slot) {
        self.advance(slot, State::Reserved, State::Fetching).saving = Saving::Done;
    }

    pub fn finish_fetch(&mut self, slot: Slot, checksum: Checksum) {
        self.advance(slot, State::Fetching, State::Written).checksum = checksum;
        self.commit(slot);
    }

    pub fn set_saving(&mut self, slot: Slot, saving: Saving) {
        self.blocks[slot].saving = saving;
    }

    /// A committed block is wanted again. The caller holds a pin.
    pub fn count_use(&mut self, slot: Slot) {
        let block = &self.blocks[slot];
        self.blocks[slot].standing = self.policy.reuse(block.standing, self.charge(block.length));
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
        let name = self.blocks[slot].history_name();
        self.blocks[slot].standing = self.policy.admit(name, self.charge(length));
        let account = self.account_of(slot);
        account.blocks += 1;
        account.block_bytes += u64::from(length);
    }

    pub fn pin(&mut self, slot: Slot) {
        self.blocks[slot].pins += 1;
        let Block { pins, tenant, length, .. } = self.blocks[slot];
        if pins == 1 {
            self.recency.remove(tenant.into(), slot);
            self.account_of(slot).evictable -= self.charge(length);
        }
    }

    /// Drops a pin. With the last one a committed block can be evicted, and any other is freed.
    pub fn unpin(&mut self, slot: Slot) {
        self.blocks[slot].pins -= 1;
        let Block { pins, state, tenant, length, standing, .. } = self.blocks[slot];
        if pins > 0 {
            return;
        }
        let (tenant, charge) = (usize::from(tenant), self.charge(length));
        if state == State::Committed {
            // A block that was held for long is in use until now.
            self.recency.push(tenant, slot, Standing { epoch: self.policy.epoch(), ..standing });
            self.accounts[tenant].evictable += charge;
        } else {
            self.unlink(slot);
            let block = self.blocks.remove(slot);
            self.extents.free(block.extents);
            self.accounts[tenant].charged -= charge;
            if block.namespace != NONE {
                self.namespaces.release(block.namespace);
            }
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
        &mut self.accounts[usize::from(self.blocks[slot].tenant)]
    }

    fn hash(&self, namespace: NamespaceId, key: &BlockKey) -> u64 {
        // As integers, which the hasher takes in far fewer steps than a slice.
        let halves = key.0.as_chunks().0;
        let [low, high] = [0, 1].map(|half| u128::from_le_bytes(halves[half]));
        self.hasher.hash_one((namespace, low, high))
    }
}

impl Index<Slot> for Store {
    type Output = Block;

    fn index(&self, slot: Slot) -> &Block {
        &self.blocks[slot]
    }
}

/// [`MemoryPlan::MAX`](crate::MemoryPlan::MAX) keeps the result in range.
#[allow(clippy::cast_possible_truncation)]
fn units(bytes: u64) -> u32 {
    (bytes / UNIT) as u32
}
