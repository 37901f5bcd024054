//! A shard's blocks on flash: which there are, whose they are, and which goes next.

use std::cmp::Reverse;

use kvdock_proto::counters::Counter;
use kvdock_proto::{SaltTag, fault_point};

use super::accounts::{Accounts, Holding};
use super::config::{FlashConfig, ShardPlacement};
use super::dirty::Need;
use super::footers::FooterBuffers;
use super::format::{PAGE, Record, pages_for, salt_tag};
use super::io::{TableIo, ZEROES};
use super::missed::Missed;
use super::names::{Name, Names};
use super::staging::Staging;
use super::table::{Entry, Life};
use super::zone::{Health, Zone};
use crate::cache::policy::{AccessRecord, Candidate, Keep, Policy, Recency, pick_victim};
use crate::{Memory, ModelTag, Provenance, TenantId, narrow};

#[derive(Debug)]
pub(super) struct Index {
    pub zones: Vec<Zone>,
    pub accounts: Accounts,
    names: Names,
    recency: Recency,
    policy: Policy,
    missed: Missed,
    capacity: u64,
    least_weight: u64,
}

impl Index {
    pub fn new(placement: ShardPlacement, flash: &FlashConfig) -> Self {
        let (mut zones, mut slots, mut memory) = (Vec::new(), 0, placement.staging_start + ZEROES);
        for plan in flash.zones(placement.shard) {
            let staging = Staging::new(plan.geometry, memory);
            memory += Staging::bytes(&plan.geometry);
            let buffers = (staging, FooterBuffers::new(&plan.geometry, memory));
            let is_blank = flash.blank.contains(&flash.devices[plan.device].id);
            zones.push(Zone::new((plan.device, is_blank), slots..slots + plan.slots, buffers));
            (slots, memory) = (slots + plan.slots, memory + FooterBuffers::bytes(&plan.geometry));
        }
        let capacity = flash.capacity();
        Self {
            accounts: Accounts::new(zones.len()),
            zones,
            names: Names::new(slots, placement.hash_seed),
            recency: Recency::new(slots),
            policy: Policy::new(
                (capacity, placement.shards),
                slots,
                flash.scoreboard.clone(),
                placement.hash_seed,
            ),
            missed: flash.missed.clone(),
            capacity,
            least_weight: flash.least_weight(),
        }
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn zone_of(&self, slot: usize) -> usize {
        self.zones.partition_point(|zone| zone.table.slots().start <= slot) - 1
    }

    pub fn entry(&self, slot: usize) -> &Entry {
        &self.zones[self.zone_of(slot)].table[slot]
    }

    pub fn provenance(&self, entry: &Entry) -> Provenance {
        let model = self.accounts[entry.name.account].models.tag(entry.model);
        Provenance { model, stored: entry.stored }
    }

    /// The slots that have been used, from `from` on.
    pub fn slots_from(&self, from: usize) -> impl Iterator<Item = usize> {
        let loaded = self.zones.iter().filter(|zone| !zone.is_recovering());
        loaded.map(|zone| zone.table.slots()).flat_map(move |own| own.start.max(from)..own.end)
    }

    /// What a block of `length` counts for in its tenant's share.
    pub fn weight(&self, length: u32) -> u64 {
        (pages_for(length) * PAGE).max(self.least_weight)
    }

    /// An entry of this name that `picks` takes, dead ones included.
    pub fn find(&self, name: Name, picks: impl Fn(&Zone, &Entry) -> bool) -> Option<usize> {
        self.names.candidates(name).find(|&slot| {
            let zone = &self.zones[self.zone_of(slot)];
            zone.table[slot].name == name && picks(zone, &zone.table[slot])
        })
    }

    /// The block of this name, if it is on a device in use or on its way there.
    pub fn find_held(&self, name: Name) -> Option<usize> {
        self.find(name, |zone, entry| zone.is_in_use() && entry.is_block())
    }

    pub fn remembers(&self, name: Name) -> bool {
        self.policy.remembers(name.ghost_key())
    }

    /// Adds a block that is about to be written to a zone with room. It is to be evicted before the
    /// block that it comes `after` in its chain.
    pub fn insert(&mut self, zone: usize, block: Entry, after: Option<Name>) -> usize {
        let slot = self.zones[zone].table.insert(block, &mut self.names);
        let access_record = self.policy.admit(block.name.ghost_key(), self.weight(block.length));
        self.enlist(slot, access_record, after);
        self.count(slot, |holding, weight, _| holding.weight += weight);
        slot
    }

    /// The block's write has ended well, so it is served.
    pub fn mark_written(&mut self, slot: usize) {
        let zone = self.zone_of(slot);
        let table = &mut self.zones[zone].table;
        if table[slot].life == Life::Writing {
            let slots: Vec<usize> = table.slots_of_block(slot).collect();
            slots.into_iter().for_each(|slot| table.mark_written(slot));
            self.count_served(slot);
        }
    }

    /// A block whose model was unknown gets its user's.
    pub fn count_use(&mut self, slot: usize, model: ModelTag, after: Option<Name>) {
        let (zone, &Entry { name, length, model: known, .. }) =
            (self.zone_of(slot), self.entry(slot));
        if known == 0 {
            let (number, is_served) = (
                self.accounts[name.account].models.number(model),
                self.entry(slot).life != Life::Writing,
            );
            self.zones[zone].table.set_model(slot, number);
            let holding = &mut self.accounts[name.account].holdings[zone];
            let bytes = if is_served { pages_for(length) * PAGE } else { 0 };
            *holding.of_model(0) -= bytes;
            *holding.of_model(number) += bytes;
        }
        let access_record =
            self.policy.reuse(self.recency.access_record(slot), self.weight(length));
        self.relist(slot, access_record, after);
    }

    /// Has a block evicted just before the one that it comes `after`, if they rank alike otherwise.
    pub fn reorder(&mut self, name: Name, after: Name) {
        if let [Some(slot), Some(other)] = [name, after].map(|name| self.find_held(name))
            && self.recency.are_peers(slot, other)
        {
            self.relist(slot, self.recency.access_record(slot), Some(after));
        }
    }

    /// Stops serving a block, and any write of it.
    pub fn kill(&mut self, slot: usize) {
        let (zone, &Entry { name, life, model, .. }) = (self.zone_of(slot), self.entry(slot));
        assert!(self.entry(slot).is_block(), "slot {slot} holds no block");
        self.recency.remove(name.account.into(), slot);
        self.count(slot, |holding, weight, bytes| {
            holding.weight -= weight;
            if life != Life::Writing {
                holding.blocks -= 1;
                *holding.of_model(model) -= bytes;
            }
        });
        self.zones[zone].table.kill(slot, &mut self.names);
    }

    /// Kills the slot's block if `picks` says so, and hastens its tombstone. One that was evicted
    /// needs that too, or a crash could bring it back.
    pub fn erase(
        &mut self,
        slot: usize,
        picks: impl Fn(TenantId, SaltTag, (Provenance, u64)) -> bool,
    ) {
        let entry @ Entry { name, generation, .. } = *self.entry(slot);
        let is_picked = |tenant| {
            picks(tenant, salt_tag(&name.fingerprint), (self.provenance(&entry), generation))
        };
        if !(entry.is_block() || entry.is_dead_block())
            || !self.accounts[name.account].tenant.is_some_and(is_picked)
        {
            return;
        }
        if entry.is_block() {
            self.accounts[name.account].counters[Counter::FlashErased] += 1;
            self.kill(slot);
        }
        let zone = self.zone_of(slot);
        if self.entry(slot).is_dead_block() {
            self.zones[zone].table.mark(slot, Need::Urgent);
        }
    }

    pub fn set_kept(&mut self, name: Name, keep: Keep, is_kept: bool) {
        self.policy.set_kept(name.ghost_key(), keep, is_kept);
    }

    pub fn is_kept(&self, name: Name) -> bool {
        self.policy.kept(name.ghost_key()).is_some()
    }

    /// As [`Recency::release`]. False if the block is retained.
    pub fn release(&mut self, name: Name, after: Option<Name>, only_if_parked: bool) -> bool {
        let is_free = !self.is_kept(name);
        if let Some(slot) = self.find_held(name).filter(|_| is_free) {
            let before = after.and_then(|after| self.find_held(after));
            self.recency.release(name.account.into(), slot, before, only_if_parked);
        }
        is_free
    }

    pub fn kill_all(&mut self, name: Name) {
        while let Some(slot) = self.find(name, |_, entry| entry.is_block()) {
            self.kill(slot);
        }
    }

    /// Asks for the tombstones of this name to be written first. Gives whether any is still to
    /// come, and whether that was news to its zone.
    pub fn hasten_tombstones(&mut self, name: Name) -> (bool, bool) {
        let (mut is_pending, mut is_news) = (false, false);
        for slot in self.names.candidates(name) {
            let zone = self.zone_of(slot);
            let Zone { table, health, .. } = &mut self.zones[zone];
            let entry = table[slot];
            if entry.name == name && *health != Health::Retired {
                is_pending |= matches!(entry.life, Life::Dead | Life::WritingTombstone);
                is_news |= entry.life == Life::Dead && table.mark(slot, Need::Urgent);
            }
        }
        (is_pending, is_news)
    }

    /// Evicts a block so that `taker` can have `weight` more. False if none may go.
    pub fn evict_for(&mut self, taker: u16, weight: u64) -> bool {
        let shares = self.accounts.iter().map(|account| &account.share);
        let taken = (taker.into(), weight);
        let victim = pick_victim(shares, self.capacity, taken, |account| self.least(account));
        victim.map(|slot| self.evict(slot)).is_some() || self.evict_own(taker).is_some()
    }

    /// Evicts or parks the account's least block, and gives the weight that has come free.
    pub fn evict_own(&mut self, account: u16) -> Option<u64> {
        let Candidate { slot, bytes, .. } = self.least(account.into())?;
        Some(if self.evict(slot) { bytes } else { 0 })
    }

    /// The next I/O of a zone's start.
    pub fn recover(&mut self, zone: usize, memory: &impl Memory) -> Vec<TableIo> {
        let start = (&mut self.names, self.missed.has_erasures());
        self.zones[zone].recover(memory, start, |slot, record| {
            let Record { fingerprint, generation, seal, provenance, location, length, .. } = record;
            (!self.missed.voids(&record) || fault_point!(SkipCatchUp)).then_some(())?;
            let name = Name { account: self.accounts.open(record.tenant)?, fingerprint };
            self.recency.set_access_record(slot, record.access_record);
            let model = self.accounts[name.account].models.number(provenance.model);
            Some(
                Entry::new(name, (generation, seal), length, (model, provenance.stored))
                    .at(location),
            )
        })
    }

    /// Ranks the blocks that a start has found, and keeps the latest of each name.
    pub fn finish_recovery(&mut self) {
        let blocks = self.slots_from(0).filter(|&slot| self.entry(slot).is_block());
        let mut blocks: Vec<u32> = blocks.map(narrow).collect();
        // A chain's blocks have one tick, and its tail was stored last.
        blocks.sort_unstable_by_key(|&slot| {
            let slot = slot as usize;
            (self.recency.access_record(slot).tick, Reverse(self.entry(slot).generation))
        });
        if let Some(&newest) = blocks.last() {
            self.policy.resume_after(self.recency.access_record(newest as usize).tick);
        }
        for slot in blocks.iter().map(|&slot| slot as usize) {
            let weight = self.weight(self.entry(slot).length);
            let access_record = self.policy.readmit(self.recency.access_record(slot), weight);
            self.enlist(slot, access_record, None);
            self.count(slot, |holding, weight, _| holding.weight += weight);
            self.count_served(slot);
        }
        for slot in blocks.into_iter().map(|slot| slot as usize) {
            let own = self.entry(slot);
            let replaces = |_: &Zone, other: &Entry| {
                other.is_block() && other.generation >= own.generation && !std::ptr::eq(own, other)
            };
            if self.find(own.name, replaces).is_some() {
                self.kill(slot);
            }
        }
        self.missed = Missed::default();
    }

    /// The next I/O of a zone's checkpoints.
    pub fn checkpoint(
        &mut self,
        zone: usize,
        timing: (u64, bool),
        memory: &mut impl Memory,
    ) -> Vec<TableIo> {
        self.zones[zone].checkpoint(timing, memory, &mut self.names, |slot, entry| {
            let &Entry { name: Name { account, fingerprint }, generation, seal, length, .. } =
                entry;
            let (tenant, location) = (self.accounts[account].tag, entry.location()?);
            let access_record = self.recency.access_record(slot);
            let model = self.accounts[account].models.tag(entry.model);
            let provenance = Provenance { model, stored: entry.stored };
            Some(Record {
                fingerprint,
                tenant,
                generation,
                seal,
                provenance,
                location,
                length,
                access_record,
            })
        })
    }

    fn least(&self, account: usize) -> Option<Candidate> {
        let (order, slot) = self.recency.least(account, &self.policy)?;
        Some(Candidate { order, slot, bytes: self.weight(self.entry(slot).length) })
    }

    /// False if the block is retained, and has been parked instead.
    fn evict(&mut self, slot: usize) -> bool {
        let name = self.entry(slot).name;
        if self.recency.park(name.account.into(), slot, self.policy.kept(name.ghost_key())) {
            return false;
        }
        if self.zones[self.zone_of(slot)].is_in_use() {
            self.accounts[name.account].counters[Counter::FlashEvictions] += 1;
        }
        self.policy.note_evicted(name.ghost_key(), self.recency.access_record(slot));
        self.kill(slot);
        true
    }

    fn enlist(&mut self, slot: usize, mut access_record: AccessRecord, after: Option<Name>) {
        let &Entry { name, length, .. } = self.entry(slot);
        let before = after.filter(|&after| after != name).and_then(|after| self.find_held(after));
        if let Some(before) = before {
            let tick = self.recency.access_record(before).tick;
            access_record = self.policy.backdate(access_record, tick, self.weight(length));
        }
        self.recency.insert(name.account.into(), slot, access_record, before);
    }

    /// Moves a listed block, and has the table record its new place.
    fn relist(&mut self, slot: usize, access_record: AccessRecord, after: Option<Name>) {
        let zone = self.zone_of(slot);
        self.recency.remove(self.entry(slot).name.account.into(), slot);
        self.enlist(slot, access_record, after);
        self.zones[zone].table.mark(slot, Need::Recency);
    }

    fn count_served(&mut self, slot: usize) {
        let model = self.entry(slot).model;
        self.count(slot, |holding, _, bytes| {
            holding.blocks += 1;
            *holding.of_model(model) += bytes;
        });
    }

    /// `change` gets the holding that a block is part of, and the block's weight and bytes.
    fn count(&mut self, slot: usize, change: impl FnOnce(&mut Holding, u64, u64)) {
        let (zone, &Entry { name, length, .. }) = (self.zone_of(slot), self.entry(slot));
        if self.zones[zone].is_in_use() {
            let (weight, account) = (self.weight(length), &mut self.accounts[name.account]);
            account.share.held -= account.holdings[zone].weight;
            change(&mut account.holdings[zone], weight, pages_for(length) * PAGE);
            account.share.held += account.holdings[zone].weight;
        }
    }
}
