//! The owner of a shard's tiers, with one place each to locate, commit, hit and remove a block. It
//! knows nothing of sessions or requests, and does no I/O.
//!
//! Every block that is committed goes to flash, and DRAM keeps the ones in use. The tiers never
//! reach into each other: flash is lent a pinned block's memory, and the cold tier is sent notices.

mod chain;
pub(crate) mod cold;
pub(crate) mod dram;
pub(crate) mod erasure;
mod fetch;
pub mod flash;
pub(crate) mod invalidation;
pub(crate) mod policy;
mod relay;
mod retention;
pub(crate) mod selector;
mod tasks;

use std::collections::VecDeque;

use kvdock_proto::counters::{Counter, Totals};
use kvdock_proto::fault_point;
use kvdock_proto::{BlockKey, Item, SaltTag, Spans, Status};

pub(crate) use self::chain::{Chain, Position};
use self::cold::{Address, Outbox};
use self::dram::{Block, BlockState, Dram, Slot};
use self::erasure::Erasures;
use self::fetch::Verification;
use self::flash::{Buffer, Flash, Footer, Name, NewBlock, ShardPlacement, seal};
pub use self::relay::Export;
use self::retention::Retentions;
use self::selector::Provenance;
use self::tasks::Task;
use crate::namespaces::NamespaceId;
use crate::{ShardConfig, TenantConfig, TenantId};

/// A tenant keeps its fair share for so long after its last request.
const ACTIVE_MS: u64 = 10 * 60 * 1000;
/// Writers wait while so much, or a quarter of DRAM, is not on flash yet.
const BACKLOG_BYTES: u64 = 64 << 20;

/// A committed block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Located {
    pub generation: u64,
    pub length: u32,
    /// `None` if it is on flash alone.
    pub slot: Option<Slot>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Miss {
    Absent,
    /// A writer has reserved it.
    Reserved,
    /// The cold tier is bringing it back.
    OnItsWay,
}

#[derive(Debug)]
pub(crate) struct Cache {
    pub dram: Dram,
    flash: Option<Flash>,
    pub cold: Outbox,
    /// What the blocks' placement keys are for. `None` outside a table, where no block will move.
    pub spans: Option<Spans>,
    /// Blocks that flash has read.
    verifications: VecDeque<Verification>,
    tasks: VecDeque<Task>,
    erasures: Erasures,
    retentions: Retentions,
    /// By tenant.
    counters: Vec<Totals>,
    /// By tenant, if it is active.
    last_requests: Vec<Option<u64>>,
    now: u64,
}

impl Cache {
    pub fn new(config: &ShardConfig) -> Self {
        let &ShardConfig { shard, shards, hash_seed, .. } = config;
        let staging_start = config.memory.arena_bytes();
        let placement = ShardPlacement { shard, shards, staging_start, hash_seed };
        let mut cache = Self {
            dram: Dram::new(config),
            flash: config.flash.as_ref().map(|flash| Flash::new(placement, flash)),
            cold: Outbox::new(config),
            spans: None,
            verifications: VecDeque::new(),
            tasks: VecDeque::new(),
            erasures: Erasures::new(),
            retentions: Retentions::new(config.retained_blocks),
            counters: Vec::new(),
            last_requests: Vec::new(),
            now: 0,
        };
        config.tenants.iter().for_each(|tenant| cache.add_tenant(tenant));
        cache
    }

    pub fn flash(&self) -> Option<&Flash> {
        self.flash.as_ref()
    }

    pub fn address(&self, namespace: NamespaceId, key: BlockKey) -> Address {
        Address::of(&self.dram.namespaces, namespace, key)
    }

    /// What only the cache as a whole counts.
    pub fn stats(&self, tenant: TenantId) -> Totals {
        let mut stats = self.counters[tenant].clone();
        stats[Counter::RetainedBlocks] = self.retentions.blocks(tenant) as u64;
        stats
    }

    /// Seconds since 1970.
    pub fn wall_time(&self) -> u32 {
        self.erasures.wall
    }

    pub fn set_wall_time(&mut self, seconds: u32) {
        self.erasures.wall = seconds;
    }

    /// Of a block that has just been found.
    pub fn provenance(&self, address: &Address, found: Located) -> Provenance {
        let on_flash = || self.flash_name(address).and_then(|(flash, name)| flash.find(name));
        match found.slot {
            Some(slot) => self.dram.provenance(slot),
            None => on_flash().map(|own| own.provenance).unwrap_or_default(),
        }
    }

    /// The committed block under a key, in the fastest tier that has it.
    pub fn find(&self, namespace: NamespaceId, key: &BlockKey) -> Option<Located> {
        self.find_at(self.dram.find(namespace, key), || self.address(namespace, *key))
    }

    pub fn find_address(&self, address: &Address) -> Option<Located> {
        self.find_at(self.slot_of(address), || *address)
    }

    /// The same for a host, so that a miss asks the cold tier for the block.
    #[inline]
    pub fn locate(&mut self, namespace: NamespaceId, key: &BlockKey) -> Result<Located, Miss> {
        let slot = self.dram.find(namespace, key);
        self.find_at(slot, || self.address(namespace, *key)).ok_or_else(|| match slot {
            Some(slot) if self.dram[slot].state == BlockState::Reserved => Miss::Reserved,
            None if self.cold.has_cold_tier()
                && self.cold.miss(self.address(namespace, *key), self.now) =>
            {
                Miss::OnItsWay
            }
            _ => Miss::Absent,
        })
    }

    /// Whether any tier has a generation of the block that `is_meant` picks, whole or not.
    pub fn has(&self, address: &Address, is_meant: impl Fn(u64) -> bool) -> bool {
        self.slot_of(address).is_some_and(|slot| is_meant(self.dram[slot].generation))
            || self.flash_name(address).is_some_and(|(flash, name)| flash.has(name, is_meant))
    }

    /// Whether the block was evicted, and not too long ago to tell.
    pub fn remembers(&self, address: &Address) -> bool {
        self.dram.remembers(address.tenant, &address.key)
            || self.flash_name(address).is_some_and(|(flash, name)| flash.remembers(name))
    }

    /// Gives the caller a pin on a block that has just been found. One on flash alone takes memory
    /// out of `budget`, and is [fetching](BlockState::Fetching) until it has been read and verified.
    pub fn pin(
        &mut self,
        namespace: NamespaceId,
        key: &BlockKey,
        found: Located,
        budget: &mut u64,
    ) -> Result<Slot, Status> {
        let slot = found.slot.map_or_else(|| self.fetch(namespace, key, found, budget), Ok)?;
        self.dram.pin(slot);
        Ok(slot)
    }

    /// Drops the pin of a transfer that has ended well.
    pub fn unpin(&mut self, slot: Slot, position: Position) {
        self.dram.unpin_after(slot, position.after_in_dram());
    }

    /// A whole block becomes present, whether a host, flash or the cold tier has filled it. The
    /// caller holds a pin.
    pub fn commit(&mut self, slot: Slot, position: Position) {
        self.dram.commit(slot);
        let (block, address) = (&self.dram[slot], self.address_in(slot));
        // The hit that it was fetched for knows its depth, and offers it.
        if !block.is_fetched {
            self.cold.offer(address, (block.length, position.depth), block.is_reused());
        }
        self.save(slot, position, false);
    }

    /// A committed block in DRAM has been used. The caller holds a pin.
    pub fn hit(&mut self, slot: Slot, position: Position) {
        self.dram.count_use(slot);
        if self.flash.is_some() || self.cold.has_cold_tier() {
            let Block { namespace, key, length, .. } = self.dram[slot];
            self.count_use((namespace, key), length, position);
            self.save(slot, position, true);
        }
    }

    /// Counts a use of a block that is not transferred, because its host has it already.
    pub fn refresh(
        &mut self,
        (namespace, item): (NamespaceId, &Item),
        found: Located,
        chain: &mut Chain,
    ) {
        if let Some(slot) =
            found.slot.filter(|&slot| self.dram[slot].state == BlockState::Committed)
        {
            let position = self.follow(slot, item.depth, chain);
            self.dram.pin(slot);
            self.hit(slot, position);
            self.unpin(slot, position);
        } else {
            let address = self.address(namespace, item.key);
            let name = self.flash_name(&address).map(|(_, name)| name);
            let position = chain.extend((None, name), item.depth, self.now);
            self.count_use((namespace, item.key), found.length, position);
        }
    }

    /// Has each tier evict a block just before the one that it follows in the session's chain.
    #[inline(never)]
    pub fn reorder(
        &mut self,
        (namespace, item): (NamespaceId, &Item),
        found: Located,
        chain: &mut Chain,
    ) {
        let name = self.flash_name(&self.address(namespace, item.key)).map(|(_, name)| name);
        let in_dram = found.slot.map(|slot| (slot, found.generation));
        let position = chain.extend((in_dram, name), item.depth, self.now);
        if let (Some(own), Some(after)) = (in_dram, position.after_in_dram()) {
            self.dram.reorder(own, after);
        }
        if let (Some(flash), Some(name), Some(after)) =
            (&mut self.flash, name, position.after_on_flash())
        {
            flash.reorder(name, after);
        }
    }

    /// Takes a block in DRAM as the next of a session's.
    pub fn follow(&self, slot: Slot, depth: u32, chain: &mut Chain) -> Position {
        let name = self.flash.as_ref().map(|flash| name_in(flash, &self.address_in(slot)));
        chain.extend((Some((slot, self.dram[slot].generation)), name), depth, self.now)
    }

    /// Removes a block from every tier, and stops any write of it. The journal spares the
    /// generations from `before` on.
    pub fn invalidate(&mut self, address: Address, before: u64) {
        self.slot_of(&address).into_iter().for_each(|slot| self.dram.discard(slot));
        self.with_flash(|flash| flash.kill(name_in(flash, &address)));
        self.cold.invalidate(address, before);
    }

    /// Hastens an invalidation's tombstones on flash. True once they are durable.
    pub fn write_tombstone(&mut self, address: &Address) -> bool {
        self.flash.as_mut().is_none_or(|flash| flash.write_tombstone(name_in(flash, address)))
    }

    /// Removes a block in DRAM from there and from flash.
    pub fn discard(&mut self, slot: Slot) {
        // If it has gone already, what flash has under its key is another block.
        if self.dram[slot].state != BlockState::Evicting {
            let address = self.address_in(slot);
            self.flash.iter_mut().for_each(|flash| flash.kill(name_in(flash, &address)));
        }
        self.dram.discard(slot);
    }

    /// The most memory that one request may take. Writers get none once half of it waits for flash.
    pub fn memory_budget(&self, is_write: bool) -> u64 {
        let backlog = self.flash.as_ref().filter(|_| is_write).map_or(0, Flash::backlog);
        if backlog > self.dram.arena_bytes() / 2 { 0 } else { self.dram.write_budget() }
    }

    /// Whether a request that needs `bytes` of memory does better to wait.
    pub fn lacks_memory(&self, tenant: TenantId, bytes: u64, is_write: bool) -> bool {
        let limit = self.backlog_limit();
        // A tenant that writes little does not wait for one that floods.
        let is_behind = |flash: &Flash| {
            (flash.backlog() > limit && flash.backlog_of(tenant) > limit / 4)
                || flash.backlog() > self.dram.arena_bytes() / 2
        };
        (is_write && self.flash.as_ref().is_some_and(is_behind))
            || self.dram.has_room(tenant, bytes) == Some(false)
    }

    pub fn will_unpin_soon(&self) -> bool {
        !self.verifications.is_empty() || self.flash.as_ref().is_some_and(Flash::is_making_progress)
    }

    /// Someone waits for memory, so writes should not linger.
    pub fn hurry(&mut self) {
        self.flash.iter_mut().for_each(Flash::hurry);
    }

    pub fn add_tenant(&mut self, tenant: &TenantConfig) {
        self.dram.add_tenant();
        self.flash.iter_mut().for_each(|flash| flash.add_tenant(&tenant.name));
        self.erasures.add_tenant();
        self.retentions.add_tenant();
        self.counters.push(Totals::default());
        self.last_requests.push(None);
        self.set_share(self.last_requests.len() - 1, tenant.guaranteed, tenant.cap);
        self.set_max_age(self.last_requests.len() - 1, tenant);
    }

    /// In bytes of DRAM. A tenant has the same parts of flash.
    pub fn set_share(&mut self, tenant: TenantId, guaranteed: u64, cap: u64) {
        let arena = self.dram.arena_bytes();
        self.dram.set_share(tenant, guaranteed, cap);
        self.flash.iter_mut().for_each(|flash| flash.set_share(tenant, (guaranteed, cap), arena));
        self.begin(Task::Trim(tenant));
    }

    pub fn note_request(&mut self, tenant: TenantId) {
        if self.last_requests[tenant].replace(self.now).is_none() {
            self.set_active(tenant, true);
        }
    }

    pub fn set_time(&mut self, now: u64) {
        self.now = now;
        self.flash.iter_mut().for_each(|flash| flash.set_time(now));
    }

    pub fn tick(&mut self) {
        for tenant in 0..self.last_requests.len() {
            if self.last_requests[tenant].take_if(|last| self.now - *last > ACTIVE_MS).is_some() {
                self.set_active(tenant, false);
            }
        }
        self.end_lapsed_retentions();
        self.sweep_expired_if_due();
        self.with_flash(Flash::check_devices);
    }

    fn backlog_limit(&self) -> u64 {
        BACKLOG_BYTES.min(self.dram.arena_bytes() / 4)
    }

    fn set_active(&mut self, tenant: TenantId, is_active: bool) {
        self.dram.set_active(tenant, is_active);
        self.flash.iter_mut().for_each(|flash| flash.set_active(tenant, is_active));
    }

    /// Tells the tiers below DRAM of a use.
    fn count_use(
        &mut self,
        (namespace, key): (NamespaceId, BlockKey),
        length: u32,
        position: Position,
    ) {
        let (address, model) =
            (self.address(namespace, key), self.dram.namespaces.model_tag(namespace));
        if let Some(flash) = &mut self.flash {
            flash.count_use(name_in(flash, &address), model, position.after_on_flash());
        }
        self.cold.offer(address, (length, position.depth), true);
    }

    /// Lends a committed block to flash for a write, unless flash has it.
    fn save(&mut self, slot: Slot, position: Position, is_again: bool) {
        let Some(flash) = &mut self.flash else { return };
        let block = &self.dram[slot];
        let address = Address::of(&self.dram.namespaces, block.namespace, block.key);
        let (name, generation, length) = (name_in(flash, &address), block.generation, block.length);
        if flash.holds(name, generation) {
            return;
        }
        let seal = seal((&address.identity, &block.key), generation, length, block.checksum);
        let (after, buffer) = (position.after_on_flash(), buffer_of(&self.dram, slot));
        let provenance = self.dram.provenance(slot);
        let has_footer = block.placement_key != 0 && flash.takes_footer(address.tenant, length);
        let known =
            self.spans.filter(|_| has_footer).zip(self.dram.namespaces.model(block.namespace));
        let footer = known.map(|(spans, (weights, digest))| {
            let Block { key, placement_key, .. } = *block;
            Footer { key, digest, weights: weights.into(), placement_key, spans }
        });
        if flash.write(
            NewBlock {
                name,
                generation,
                seal,
                provenance,
                length,
                after,
                is_again,
                buffer,
                footer,
            },
            block.is_reused(),
        ) {
            self.dram.pin(slot);
        }
    }

    /// `slot` is where DRAM has the block in any state. Most blocks are found with no address made.
    #[inline]
    fn find_at(&self, slot: Option<Slot>, address: impl Fn() -> Address) -> Option<Located> {
        let (generation, length) = match slot {
            Some(slot) => {
                let block = Some(&self.dram[slot])
                    .filter(|block| block.is_visible() || fault_point!(ServeUncommitted))?;
                (block.generation, block.length)
            }
            None => {
                let flash = self.flash.as_ref()?;
                flash.find(name_in(flash, &address())).map(|own| (own.generation, own.length))?
            }
        };
        let found = Located { generation, length, slot };
        (!self.erasures.has_rules() || !self.is_hidden(&address(), found)).then_some(found)
    }

    #[inline(never)]
    fn is_hidden(&self, address: &Address, found: Located) -> bool {
        let block = (self.provenance(address, found), found.generation);
        self.erasures.hides(address.tenant, SaltTag::of_key(&address.key), block)
    }

    /// In any state.
    fn slot_of(&self, address: &Address) -> Option<Slot> {
        self.dram.find(self.dram.namespaces.find(address.tenant, &address.identity)?, &address.key)
    }

    fn address_in(&self, slot: Slot) -> Address {
        self.address(self.dram[slot].namespace, self.dram[slot].key)
    }

    fn flash_name(&self, address: &Address) -> Option<(&Flash, Name)> {
        self.flash.as_ref().map(|flash| (flash, name_in(flash, address)))
    }
}

fn name_in(flash: &Flash, address: &Address) -> Name {
    flash.name(address.tenant, &address.identity, &address.key)
}

/// A slot's memory, with the slot as its token.
fn buffer_of(dram: &Dram, slot: Slot) -> Buffer {
    Buffer { token: slot, pieces: dram.ranges(slot).collect() }
}
