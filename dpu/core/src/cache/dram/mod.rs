//! The blocks in DRAM: their index, lifecycle and pins.
//!
//! Whatever may touch a block's bytes (a transfer, a tier, a reservation) holds a pin, and bytes
//! are freed only when the last pin goes. Every promise about reuse rests on that one rule.

mod eviction;
mod extents;
mod scrub;

use std::hash::BuildHasher;
use std::ops::{Index, Range};

use foldhash::fast::FixedState;
use kvdock_proto::fault_point;
use kvdock_proto::{BlockKey, Checksum, Item, Status};
use slab::Slab;

use self::extents::Extents;
pub(crate) use self::extents::{ExtentId, UNIT};
use self::scrub::Scrub;
use super::policy::{AccessRecord, Policy, Recency, Share};
use super::selector::Provenance;
use crate::hash_index::HashIndex;
use crate::namespaces::{NamespaceId, Namespaces};
use crate::{Memory, NONE, ShardConfig, TenantId};

/// The least that a block takes, which is what bounds the number of blocks.
pub(crate) const MIN_CHARGE: u64 = 4096;

/// The policy remembers so many evicted blocks for each that could be held. Blocks are rarely
/// near the least size, so that is a long history.
const REMEMBERED_PER_SLOT: usize = 2;

pub(crate) const TABLE_BYTES_PER_MIN_CHARGE: u64 = size_of::<Block>() as u64
    + HashIndex::BYTES_PER_SLOT
    + Recency::BYTES_PER_SLOT
    + Policy::BYTES_PER_REMEMBERED * REMEMBERED_PER_SLOT as u64
    + Extents::BYTES_PER_UNIT * (MIN_CHARGE / UNIT)
    + MIN_CHARGE / UNIT / u8::BITS as u64;

/// A block's position in DRAM. It stays valid while the block is pinned.
pub(crate) type Slot = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BlockState {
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

#[derive(Debug)]
pub(crate) struct Block {
    pub key: BlockKey,
    pub generation: u64,
    pub checksum: Checksum,
    /// What picks its node, or zero if no host has said.
    pub placement_key: u64,
    pub length: u32,
    pub extents: ExtentId,
    pub namespace: NamespaceId,
    pub tenant: u16,
    pub state: BlockState,
    /// Its first hit is the one that brought it from flash, and so is no reuse.
    pub is_fetched: bool,
    /// As in [`Provenance`].
    pub stored: u32,
    access_record: AccessRecord,
    pins: u32,
}

impl Block {
    pub fn is_reused(&self) -> bool {
        self.access_record.reuses > 0
    }

    /// Whether it is a hit, if need be after a wait.
    pub fn is_visible(&self) -> bool {
        matches!(self.state, BlockState::Committed | BlockState::Fetching)
    }

    fn ghost_key(&self) -> u64 {
        ghost_key(self.tenant.into(), &self.key)
    }
}

pub(super) fn ghost_key(tenant: TenantId, key: &BlockKey) -> u64 {
    let (words, _) = key.0.as_chunks();
    u64::from_le_bytes(words[1]) ^ u64::from_le_bytes(words[3]) ^ (tenant as u64) << 8
}

/// What one tenant has in DRAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Account {
    /// It holds the arena bytes of its blocks, in any state.
    pub share: Share,
    /// The part of those that is committed and not pinned.
    pub evictable: u64,
    pub blocks: u64,
    pub block_bytes: u64,
    pub evictions: u64,
}

impl Account {
    pub fn pinned(&self) -> u64 {
        self.share.held - self.evictable
    }
}

#[derive(Debug)]
pub(crate) struct Dram {
    pub namespaces: Namespaces,
    blocks: Slab<Block>,
    slots_used: usize,
    unpins: u64,
    index: HashIndex,
    hasher: FixedState,
    extents: Extents,
    scrub: Scrub,
    recency: Recency,
    policy: Policy,
    accounts: Vec<Account>,
    arena_bytes: u64,
    /// What a block's room is a multiple of. With flash that is a page.
    alignment: u64,
}

impl Dram {
    pub fn new(config: &ShardConfig) -> Self {
        let arena_bytes = config.memory.arena_bytes();
        let slots = units(arena_bytes) as usize / units(MIN_CHARGE) as usize;
        Self {
            namespaces: Namespaces::new(config.identities_per_tenant),
            blocks: Slab::with_capacity(slots),
            slots_used: 0,
            unpins: 0,
            index: HashIndex::new(slots),
            hasher: FixedState::with_seed(config.hash_seed),
            extents: Extents::new(units(arena_bytes)),
            scrub: Scrub::new(units(arena_bytes)),
            recency: Recency::new(slots),
            policy: Policy::new(
                (arena_bytes, config.shards),
                slots * REMEMBERED_PER_SLOT,
                config.scoreboard.clone(),
                config.hash_seed,
            ),
            accounts: Vec::new(),
            arena_bytes,
            alignment: if config.flash.is_some() { MIN_CHARGE } else { UNIT },
        }
    }

    pub fn add_tenant(&mut self) {
        self.accounts.push(Account::default());
        self.namespaces.add_tenant();
    }

    /// Whether the block was evicted, and not too long ago to tell.
    pub fn remembers(&self, tenant: TenantId, key: &BlockKey) -> bool {
        self.policy.remembers(ghost_key(tenant, key))
    }

    /// How many pins have ever been dropped.
    pub fn unpins(&self) -> u64 {
        self.unpins
    }

    pub fn arena_bytes(&self) -> u64 {
        self.arena_bytes
    }

    pub fn account(&self, tenant: TenantId) -> &Account {
        &self.accounts[tenant]
    }

    pub fn extent(&self, extent: ExtentId) -> (Range<u64>, ExtentId) {
        self.extents.get(extent)
    }

    /// The arena bytes that a block of `length` takes.
    pub fn charge(&self, length: u32) -> u64 {
        u64::from(length).next_multiple_of(self.alignment).max(MIN_CHARGE)
    }

    /// All the bytes that a block takes, in order.
    pub fn ranges(&self, slot: Slot) -> impl Iterator<Item = Range<u64>> {
        let first = self.extents.get(self.blocks[slot].extents);
        let follow = |&(_, next): &(_, ExtentId)| (next != NONE).then(|| self.extents.get(next));
        std::iter::successors(Some(first), follow).map(|(range, _)| range)
    }

    /// The block's bytes `within` a range, piece by piece.
    pub fn payload<'a>(
        &self,
        slot: Slot,
        within: Range<u64>,
        memory: &'a impl Memory,
    ) -> impl Iterator<Item = &'a [u8]> {
        self.pieces(slot, within).map(|piece| memory.bytes(piece))
    }

    fn pieces(&self, slot: Slot, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let pieces = self.ranges(slot).scan(0, move |offset, range| {
            let first = std::mem::replace(offset, *offset + range.end - range.start);
            let [start, end] =
                [within.start, within.end].map(|at| at.clamp(first, *offset) - first);
            Some(range.start + start..range.start + end)
        });
        pieces.filter(|piece| !piece.is_empty())
    }

    pub fn provenance(&self, slot: Slot) -> Provenance {
        let Block { namespace, stored, .. } = self.blocks[slot];
        Provenance { model: self.namespaces.model_tag(namespace), stored }
    }

    /// Every slot is below this.
    pub fn slots(&self) -> Slot {
        self.slots_used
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
        (generation, stored): (u64, u32),
        budget: &mut u64,
    ) -> Result<Slot, Status> {
        let left = budget.checked_sub(self.charge(item.length)).ok_or(Status::Full)?;
        let (tenant, charge) = (self.namespaces.tenant(namespace), self.charge(item.length));
        self.make_room(tenant, charge)?;
        let extents = self.extents.allocate(units(charge)).ok_or(Status::Full)?;
        *budget = left;
        self.accounts[tenant].share.held += charge;
        self.namespaces.retain(namespace);
        let slot = self.blocks.insert(Block {
            key: item.key,
            generation,
            checksum: Checksum::default(),
            placement_key: 0,
            length: item.length,
            extents,
            namespace,
            tenant: tenant.try_into().unwrap_or(u16::MAX),
            state: BlockState::Reserved,
            is_fetched: false,
            stored,
            access_record: AccessRecord::default(),
            pins: 1,
        });
        self.index.insert(self.hash(namespace, &item.key), slot);
        self.slots_used = self.slots_used.max(slot + 1);
        self.mark_leftovers(extents, false);
        if self.scrub.is_searching() {
            self.pin_for_scrub(slot);
        }
        Ok(slot)
    }

    /// Gives a block a placement key unless it has one, and tells which it has.
    pub fn place(&mut self, slot: Slot, placement_key: u64) -> u64 {
        let known = &mut self.blocks[slot].placement_key;
        *known = if *known == 0 { placement_key } else { *known };
        *known
    }

    pub(super) fn forget_placement(&mut self, slot: Slot) {
        self.blocks[slot].placement_key = 0;
    }

    pub fn forget_placements(&mut self) {
        self.blocks.iter_mut().for_each(|(_, block)| block.placement_key = 0);
    }

    pub(super) fn start_fetch(&mut self, slot: Slot) {
        self.advance(slot, BlockState::Reserved, BlockState::Fetching).is_fetched = true;
    }

    pub(super) fn finish_fetch(&mut self, slot: Slot, checksum: Checksum) {
        self.advance(slot, BlockState::Fetching, BlockState::Written).checksum = checksum;
    }

    /// A committed block is wanted again. The caller holds a pin.
    pub(super) fn count_use(&mut self, slot: Slot) {
        let Block { access_record, length, .. } = self.blocks[slot];
        if !std::mem::take(&mut self.blocks[slot].is_fetched) {
            self.blocks[slot].access_record = self.policy.reuse(access_record, self.charge(length));
        }
    }

    pub fn start_write(&mut self, slot: Slot, checksum: Checksum) {
        self.advance(slot, BlockState::Reserved, BlockState::Writing).checksum = checksum;
    }

    pub fn finish_write(&mut self, slot: Slot) {
        self.advance(slot, BlockState::Writing, BlockState::Written);
    }

    /// Makes a written block visible. The caller still holds a pin.
    pub(super) fn commit(&mut self, slot: Slot) {
        let length = self.advance(slot, BlockState::Written, BlockState::Committed).length;
        let name = self.blocks[slot].ghost_key();
        self.blocks[slot].access_record = self.policy.admit(name, self.charge(length));
        *self.namespaces.bytes_mut(self.blocks[slot].namespace) += self.charge(length);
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
        self.unpin_after(slot, None);
    }

    /// The same, for a block that is useless without the one that it comes `after` in its chain,
    /// and so is evicted before it. That one is given by its slot and generation.
    pub(super) fn unpin_after(&mut self, slot: Slot, after: Option<(Slot, u64)>) {
        self.blocks[slot].pins -= 1;
        self.unpins += 1;
        let Block { pins, state, tenant, length, access_record, .. } = self.blocks[slot];
        if pins > 0 {
            return;
        }
        let (tenant, charge) = (usize::from(tenant), self.charge(length));
        if state == BlockState::Committed {
            let before = self.listed(after, tenant).filter(|&other| other != slot);
            // A block that was held for long is in use until now.
            let tick =
                before.map_or(self.policy.tick(), |other| self.recency.access_record(other).tick);
            self.recency.insert(tenant, slot, AccessRecord { tick, ..access_record }, before);
            self.accounts[tenant].evictable += charge;
        } else {
            self.unlink(slot);
            let block = self.blocks.remove(slot);
            self.mark_leftovers(block.extents, true);
            self.extents.free(block.extents);
            self.accounts[tenant].share.held -= charge;
            self.namespaces.release(block.namespace);
        }
    }

    /// Has a block evicted just before the one that it comes `after`, if they rank alike otherwise.
    pub(super) fn reorder(&mut self, own: (Slot, u64), after: (Slot, u64)) {
        let tenant = self.blocks[own.0].tenant.into();
        if let [Some(slot), Some(other)] =
            [own, after].map(|block| self.listed(Some(block), tenant))
            && self.recency.are_peers(slot, other)
        {
            self.pin(slot);
            self.unpin_after(slot, Some(after));
        }
    }

    /// The slot, if it still has that generation of a block of the tenant's, and could be evicted.
    #[inline]
    fn listed(&self, block: Option<(Slot, u64)>, tenant: TenantId) -> Option<Slot> {
        let (slot, generation) = block?;
        let own = self.blocks.get(slot)?;
        ((own.generation, own.pins, usize::from(own.tenant)) == (generation, 0, tenant))
            .then_some(slot)
    }

    /// Makes a block absent now, and frees it once nothing pins it.
    pub fn discard(&mut self, slot: Slot) {
        if fault_point!(MovePinnedBlock)
            && self.blocks[slot].pins > 0
            && self.blocks[slot].state == BlockState::Committed
            && let Some(other) = self.extents.allocate(units(self.charge(self.blocks[slot].length)))
        {
            self.extents.free(std::mem::replace(&mut self.blocks[slot].extents, other));
        }
        self.pin(slot);
        self.unlink(slot);
        self.unpin(slot);
    }

    #[inline]
    fn mark_leftovers(&mut self, mut extent: ExtentId, are_leftovers: bool) {
        while extent != NONE {
            let bytes;
            (bytes, extent) = self.extents.get(extent);
            self.scrub.mark(&bytes, are_leftovers);
        }
    }

    fn unlink(&mut self, slot: Slot) {
        let state = std::mem::replace(&mut self.blocks[slot].state, BlockState::Evicting);
        let Block { namespace, key, length, .. } = self.blocks[slot];
        if state != BlockState::Evicting {
            self.index.remove(self.hash(namespace, &key), slot);
        }
        if state == BlockState::Committed {
            *self.namespaces.bytes_mut(namespace) -= self.charge(length);
            let account = self.account_of(slot);
            account.blocks -= 1;
            account.block_bytes -= u64::from(length);
        }
    }

    fn advance(&mut self, slot: Slot, from: BlockState, to: BlockState) -> &mut Block {
        let block = &mut self.blocks[slot];
        assert!(block.state == from && block.pins > 0, "{block:?} cannot become {to:?}");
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

impl Index<Slot> for Dram {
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
