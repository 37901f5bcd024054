//! The flash tier. Each block has an extent of a device, which is freed in place.
//!
//! DRAM keeps an index of all blocks, and each device a table from which a start rebuilds it. Flash
//! is lent buffers and answers with [`Event`]s; it knows nothing of the blocks in DRAM. It does no
//! I/O itself, but hands each [`FlashIo`] to the driver. Of the rest of the cache it uses only the
//! eviction policy.

mod accounts;
mod budget;
mod checkpoint;
mod config;
mod dirty;
mod footers;
mod format;
mod geometry;
mod index;
mod io;
mod jobs;
mod migrate;
mod missed;
mod names;
mod recover;
mod runs;
mod scrub;
mod staging;
mod table;
mod writer;
mod zone;

use std::collections::VecDeque;

use kvdock_proto::counters::{Counter, Totals};
use kvdock_proto::{BlockKey, SaltTag};

use self::accounts::Holding;
use self::budget::WriteBudget;
pub(crate) use self::config::ShardPlacement;
use self::config::scale;
pub use self::config::{FlashConfig, INDEX_BYTES_PER_BLOCK, MAX_DEVICES};
use self::dirty::Need;
pub(crate) use self::footers::Footer;
use self::footers::Walk;
pub(crate) use self::format::seal;
use self::format::{HAS_FOOTER, fingerprint};
pub use self::format::{Label, LabelError, PAGE, PAGE_LEN, VERSION};
use self::index::Index;
pub use self::io::{FlashIo, IoId, IoKind};
use self::io::{InFlight, Purpose, SCRUB_BYTES, Scheduler};
use self::jobs::Jobs;
pub(crate) use self::jobs::{Buffer, Event};
pub use self::migrate::{Device, Page, migrate, table_pages_in_use};
pub use self::missed::Missed;
pub(crate) use self::names::Name;
use self::table::{Entry, Life};
pub(crate) use self::writer::NewBlock;
use self::writer::Writer;
use self::zone::{Health, Zone};
use crate::cache::policy::Keep;
use crate::{Memory, ModelTag, Provenance, TenantId};

/// A read that takes longer than this makes its device slow.
const SLOW_MS: u64 = 1000;
/// With no write ended for this long, nobody waits for the next.
const STALLED_MS: u64 = 5000;
/// Anything that takes longer than this makes its device failed.
const FAILED_MS: u64 = 60_000;
/// At this interval in milliseconds, this many pages of each table are written only to save their
/// blocks' recency.
const RECENCY_SAVES: (u64, usize) = (10_000, 32);

/// What the index has of a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Found {
    pub generation: u64,
    pub length: u32,
    pub provenance: Provenance,
}

#[derive(Debug)]
pub(crate) struct Flash {
    index: Index,
    writer: Writer,
    jobs: Jobs,
    io: Scheduler,
    budget: WriteBudget,
    least_with_footer: u32,
    walk: Walk,
    /// Where the driver's memory has zeroes for the scrub.
    zeroes: u64,
    is_recovered: bool,
    /// Blocks to kill as soon as the tables have been read.
    doomed: Vec<Name>,
    is_stopping: bool,
    table_bytes_read: u64,
    last_write_end: u64,
    next_recency_save: u64,
    /// Whether anything has happened that may let more work start.
    has_news: bool,
    failures: VecDeque<usize>,
}

impl Flash {
    pub fn new(placement: ShardPlacement, flash: &FlashConfig) -> Self {
        let index = Index::new(placement, flash);
        Self {
            io: Scheduler::new(index.zones.iter().map(|zone| zone.device)),
            index,
            writer: Writer::new(placement.hash_seed),
            jobs: Jobs::default(),
            budget: WriteBudget::new(flash.bytes_per_day),
            least_with_footer: flash.least_with_footer,
            walk: Walk::default(),
            zeroes: placement.staging_start,
            is_recovered: false,
            doomed: Vec::new(),
            is_stopping: false,
            table_bytes_read: 0,
            last_write_end: 0,
            next_recency_save: RECENCY_SAVES.0,
            has_news: true,
            failures: VecDeque::new(),
        }
    }

    pub fn add_tenant(&mut self, name: &str) {
        self.index.accounts.add_tenant(name);
    }

    /// A tenant has the same parts of flash as it has of a `whole`.
    pub fn set_share(&mut self, tenant: TenantId, (guaranteed, cap): (u64, u64), whole: u64) {
        let (account, capacity) = (self.index.accounts.of_tenant(tenant), self.index.capacity());
        let share = &mut self.index.accounts[account].share;
        share.guaranteed = scale(guaranteed, capacity, whole);
        share.cap = if cap < whole { scale(cap, capacity, whole) } else { u64::MAX };
    }

    pub fn set_active(&mut self, tenant: TenantId, is_active: bool) {
        let account = self.index.accounts.of_tenant(tenant);
        self.index.accounts[account].share.is_active = is_active;
    }

    pub fn name(&self, tenant: TenantId, identity: &[u8; 32], key: &BlockKey) -> Name {
        let account = self.index.accounts.of_tenant(tenant);
        Name { account, fingerprint: fingerprint(identity, key) }
    }

    /// The block, if it can be read now.
    pub fn find(&self, name: Name) -> Option<Found> {
        let entry @ &Entry { generation, length, .. } = self.index.entry(self.servable(name)?);
        Some(Found {
            generation,
            length: length & !HAS_FOOTER,
            provenance: self.index.provenance(entry),
        })
    }

    /// Whether a block has a generation that `is_meant` picks, on any device, even one that failed.
    pub fn has(&self, name: Name, is_meant: impl Fn(u64) -> bool) -> bool {
        self.index.find(name, |_, entry| entry.is_block() && is_meant(entry.generation)).is_some()
    }

    /// Whether this writing of the block is on a device in use, or on its way there.
    pub fn holds(&self, name: Name, generation: u64) -> bool {
        let held = self.index.find_held(name).map(|slot| self.index.entry(slot).generation);
        held == Some(generation) || self.writer.has(name, generation)
    }

    pub fn remembers(&self, name: Name) -> bool {
        self.index.remembers(name)
    }

    /// Counts a use of a block, which is to be evicted before the one that it comes `after`.
    pub fn count_use(&mut self, name: Name, model: ModelTag, after: Option<Name>) {
        if let Some(slot) = self.index.find_held(name).filter(|_| self.is_recovered) {
            self.index.count_use(slot, model, after);
        }
    }

    pub fn reorder(&mut self, name: Name, after: Name) {
        if self.is_recovered {
            self.index.reorder(name, after);
        }
    }

    pub fn set_kept(&mut self, name: Name, keep: Keep, is_kept: bool) {
        self.index.set_kept(name, keep, is_kept);
    }

    pub fn is_kept(&self, name: Name) -> bool {
        self.index.is_kept(name)
    }

    /// Has a block evicted first, and before the one that it comes `after`. False if it is retained.
    pub fn release(&mut self, name: Name, after: Option<Name>, only_if_parked: bool) -> bool {
        self.is_recovered && self.index.release(name, after, only_if_parked)
    }

    /// Starts to read a block that has just been [found](Self::find).
    pub fn read(&mut self, name: Name, buffer: &Buffer) {
        match self.servable(name) {
            Some(slot) => self.jobs.read(slot, buffer, &mut self.index, &mut self.io),
            None => self
                .jobs
                .events
                .extend([Event::Unreadable(buffer.token), Event::Returned(buffer.token)]),
        }
        self.has_news = true;
    }

    /// Drops a block whose bytes did not give its seal.
    pub fn reject(&mut self, name: Name, generation: u64) {
        let is_meant = |_: &Zone, entry: &Entry| entry.is_block() && entry.generation == generation;
        if let Some(slot) = self.index.find(name, is_meant) {
            self.index.accounts[name.account].counters[Counter::FlashBadRecords] += 1;
            self.index.kill(slot);
        }
    }

    /// Queues a block. False, and its buffer is not taken, if no device or no budget is left.
    pub fn write(&mut self, block: NewBlock, is_reused: bool) -> bool {
        let bytes = block.buffer.bytes();
        let is_taken = self.zones_in_use().next().is_some() && self.budget.allows(bytes, is_reused);
        let account = &mut self.index.accounts[block.name.account];
        if !is_taken {
            account.counters[Counter::FlashSkipped] += 1;
            return false;
        }
        if self.jobs.backlog == 0 {
            self.last_write_end = self.io.now;
        }
        account.backlog += bytes;
        self.jobs.backlog += bytes;
        self.budget.spend(bytes);
        self.writer.push(block, self.io.now);
        self.has_news = true;
        true
    }

    /// The largest blocks have no room for one.
    pub fn takes_footer(&self, tenant: TenantId, length: u32) -> bool {
        let (length, is_worth_it) = (length | HAS_FOOTER, length >= self.least_with_footer);
        let cap = self.index.accounts[self.index.accounts.of_tenant(tenant)].share.cap;
        let fits = |zone: &Zone| format::pages_for(length) <= zone.geometry().largest_block();
        is_worth_it && self.index.weight(length) <= cap && self.zones_in_use().any(fits)
    }

    /// Bytes that wait for their write.
    pub fn backlog(&self) -> u64 {
        self.jobs.backlog
    }

    pub fn backlog_of(&self, tenant: TenantId) -> u64 {
        self.index.accounts[self.index.accounts.of_tenant(tenant)].backlog
    }

    /// Whether a buffer that it has will come back soon.
    pub fn is_making_progress(&self) -> bool {
        match self.jobs.backlog {
            0 => self.jobs.has_any(),
            _ => self.io.now - self.last_write_end <= STALLED_MS,
        }
    }

    /// Someone waits for the writes, so they should not linger.
    pub fn hurry(&mut self) {
        let is_new =
            !self.writer.is_empty() && !std::mem::replace(&mut self.writer.is_hurried, true);
        self.has_news |= is_new;
    }

    /// Stops serving a block, and any write of it.
    pub fn kill(&mut self, name: Name) {
        self.writer.cancel(name);
        if self.is_recovered {
            self.index.kill_all(name)
        } else {
            self.doomed.push(name)
        }
        self.has_news = true;
    }

    /// Hastens the tombstones of a block that was killed. True once all are durable.
    pub fn write_tombstone(&mut self, name: Name) -> bool {
        let (is_pending, is_news) = self.index.hasten_tombstones(name);
        self.has_news |= is_news;
        // What a device that failed at the start holds is unknown.
        let is_known = |zone: &Zone| zone.has_started() || zone.health == Health::Retired;
        !is_pending && self.is_recovered && self.index.zones.iter().all(is_known)
    }

    /// Kills the blocks that `picks` takes among up to `most` slots, from `from` on. Gives the slot
    /// to go on from. The start must be over.
    pub fn erase(
        &mut self,
        from: usize,
        most: usize,
        picks: impl Fn(TenantId, SaltTag, (Provenance, u64)) -> bool,
    ) -> Option<usize> {
        let slots: Vec<usize> = self.index.slots_from(from).take(most).collect();
        slots.iter().for_each(|&slot| self.index.erase(slot, &picks));
        self.has_news = true;
        slots.last().filter(|_| slots.len() == most).map(|last| last + 1)
    }

    /// The blocks of the erasures up to this one have been killed. The new ones were these tenants'.
    pub fn scrub_for(&mut self, number: u64, tenants: impl Iterator<Item = TenantId>) {
        let accounts = Vec::from_iter(tenants.map(|tenant| self.index.accounts.of_tenant(tenant)));
        self.index.zones.iter_mut().for_each(|zone| zone.table.scrub.ask(number, &accounts));
        self.has_news = true;
    }

    pub fn has_recorded_erasure(&self, number: u64) -> bool {
        let has = |zone: &Zone| zone.table.scrub.progress.recorded >= number;
        self.index.zones.iter().all(|zone| has(zone) || zone.health == Health::Retired)
    }

    /// A device that has failed never has.
    pub fn has_scrubbed(&self, number: u64) -> bool {
        self.index.zones.iter().all(|zone| zone.table.scrub.progress.done >= number)
    }

    pub fn set_time(&mut self, now: u64) {
        self.budget.pass(now - std::mem::replace(&mut self.io.now, now));
    }

    /// Called every tick.
    pub fn check_devices(&mut self) {
        let now = self.io.now;
        let saves_recency = now >= self.next_recency_save && self.budget.allows(PAGE, false);
        if saves_recency {
            self.next_recency_save = now + RECENCY_SAVES.0;
        }
        for zone in 0..self.index.zones.len() {
            let is_late = |io: &InFlight| {
                matches!(
                    (io.kind, &io.purpose),
                    (IoKind::Read, Purpose::Blocks(_) | Purpose::Footer(..))
                ) && now - io.since > SLOW_MS
            };
            if !self.index.zones[zone].is_in_use() {
                continue;
            }
            if self.io.in_flight(zone).any(|io| now - io.since > FAILED_MS) {
                self.fail(self.index.zones[zone].device);
            } else if self.io.in_flight(zone).any(is_late) {
                self.index.zones[zone].health = Health::Slow;
                self.jobs.abandon(zone, IoKind::Read, &mut self.index, &mut self.io);
            } else {
                let zone = &mut self.index.zones[zone];
                zone.health = Health::Good;
                zone.table.dirty.queue_recency(if saves_recency { RECENCY_SAVES.1 } else { 0 });
            }
        }
        self.has_news = true;
    }

    /// Whether it has put work off until [`Self::begin_turn`].
    pub fn has_work(&self) -> bool {
        self.writer.is_out_of_time()
    }

    pub fn begin_turn(&mut self) {
        self.has_news |= self.writer.is_out_of_time();
        self.writer.begin_turn();
    }

    pub fn poll_io(&mut self, memory: &mut impl Memory) -> Option<FlashIo> {
        loop {
            if let Some(io) = self.io.poll() {
                return Some(io);
            }
            std::mem::take(&mut self.has_news).then(|| self.schedule(memory))?;
        }
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.jobs.events.pop_front()
    }

    pub fn handle_end(&mut self, id: IoId, is_done: bool, memory: &mut impl Memory) {
        let InFlight { zone, kind, purpose, .. } = self.io.end(id);
        if kind != IoKind::Read && !is_done {
            self.fail(self.index.zones[zone].device);
        }
        match purpose {
            Purpose::Blocks(jobs) => {
                if kind == IoKind::Write {
                    self.last_write_end = self.io.now;
                }
                jobs.into_iter().for_each(|job| self.jobs.end_part(job, is_done, &mut self.index));
            }
            Purpose::Table(pages) if kind == IoKind::Read => {
                self.table_bytes_read += pages.end - pages.start;
                // No scrub comes here, so a block's bytes from a misdirected read must not stay.
                for page in memory.bytes_mut(pages).chunks_mut(PAGE_LEN) {
                    if !(is_done && format::has_crc(page)) {
                        page.fill(0);
                    }
                }
            }
            Purpose::Table(pages) => self.budget.spend(pages.end - pages.start),
            Purpose::Scrub(pages) if is_done => {
                self.budget.spend((pages.end - pages.start) * PAGE);
                self.index.zones[zone].table.mark_zeroed(pages);
            }
            Purpose::Scrub(_) => {}
            Purpose::Footer(account, page) => {
                let footer = Footer::decode(memory.bytes(page.clone())).filter(|_| is_done);
                // A block may have taken the page meanwhile, and no scrub comes here either.
                memory.bytes_mut(page.clone()).fill(0);
                self.walk.read.extend(self.index.accounts[account].tenant.zip(footer));
                self.walk.reading -= 1;
                self.index.zones[zone].footers.give_back(page);
            }
        }
        self.has_news = true;
    }

    pub fn is_starting(&self) -> bool {
        !self.is_recovered || self.zones_in_use().any(|zone| !zone.has_started())
    }

    /// From now on everything is written as soon as it can be.
    pub fn stop(&mut self) {
        (self.is_stopping, self.has_news) = (true, true);
    }

    /// Whether all that can be durable is, and nothing is in flight on a device in use.
    pub fn is_saved(&self) -> bool {
        let least = if self.is_stopping { Need::Recency } else { Need::Entries };
        let is_saved = |(number, zone): (usize, &Zone)| {
            !zone.is_in_use() || (zone.is_clean(least) && !self.io.has_block_io(number))
        };
        self.writer.is_empty() && self.index.zones.iter().enumerate().all(is_saved)
    }

    /// Whether blocks are evicted for want of room in the index, and not on the devices.
    pub fn is_index_too_small(&self) -> bool {
        self.zones_in_use().next().is_some() && self.zones_in_use().all(Zone::lacks_slots)
    }

    pub fn poll_failure(&mut self) -> Option<usize> {
        self.failures.pop_front()
    }

    pub fn retire(&mut self, device: usize) {
        let zones = self.index.zones.iter_mut().filter(|zone| zone.device == device);
        zones.for_each(|zone| zone.health = Health::Retired);
    }

    pub fn table_bytes_read(&self) -> u64 {
        self.table_bytes_read
    }

    pub fn blocks(&self, tenant: TenantId) -> u64 {
        self.holdings(tenant).map(|holding| holding.blocks).sum()
    }

    /// A model comes once for each zone that has some of it.
    pub fn model_bytes(&self, tenant: TenantId) -> impl Iterator<Item = (ModelTag, u64)> {
        let models = &self.index.accounts[self.index.accounts.of_tenant(tenant)].models;
        let all = self.holdings(tenant).flat_map(|holding| (0..=u16::MAX).zip(&holding.bytes));
        all.filter(|&(_, &bytes)| bytes > 0).map(|(number, &bytes)| (models.tag(number), bytes))
    }

    pub fn stats(&self, tenant: TenantId) -> Totals {
        let account = &self.index.accounts[self.index.accounts.of_tenant(tenant)];
        let (zones, mut stats) = (|| self.zones_in_use(), account.counters.clone());
        stats[Counter::FlashBlocks] = self.blocks(tenant);
        stats[Counter::FlashUsedBytes] = self.model_bytes(tenant).map(|(_, bytes)| bytes).sum();
        stats[Counter::FlashCapacityBytes] =
            zones().map(|zone| zone.geometry().data_pages * PAGE).sum();
        stats[Counter::FlashCapacityBlocks] =
            zones().map(|zone| zone.table.capacity() as u64).sum();
        stats[Counter::FlashFailedLogs] = (self.index.zones.len() - zones().count()) as u64;
        stats
    }

    fn schedule(&mut self, memory: &mut impl Memory) {
        if !self.is_recovered {
            self.recover(memory);
        }
        if !self.is_starting() {
            self.writer.is_hurried |= self.is_stopping;
            self.writer.run(&mut self.index, &mut self.io, &mut self.jobs, memory);
        }
        for number in 0..self.index.zones.len() {
            let zone = &mut self.index.zones[number];
            if !(self.is_recovered && zone.is_in_use()) {
                continue;
            }
            self.io.start(number);
            while !self.is_stopping
                && self.io.takes_scrubs(number)
                && let Some(pages) = zone.table.take_to_zero(SCRUB_BYTES / PAGE)
            {
                let offset = zone.geometry().data_offset(pages.start);
                self.io.start_scrub(number, (offset, pages), self.zeroes);
            }
            if self.io.has_table_io(number) {
                continue;
            }
            let is_last =
                self.is_stopping && self.writer.is_empty() && !self.io.has_block_io(number);
            if is_last {
                zone.table.dirty.queue_recency(usize::MAX);
            }
            let before = zone.outlook();
            let is_awaited = is_last || (self.writer.needs_room && zone.table.dying().slots > 0);
            for io in self.index.checkpoint(number, (self.io.now, is_awaited), memory) {
                self.io.start_table_io(number, io);
            }
            self.has_news |= before != self.index.zones[number].outlook();
        }
    }

    fn recover(&mut self, memory: &impl Memory) {
        for zone in 0..self.index.zones.len() {
            if self.index.zones[zone].is_in_use() && !self.io.has_table_io(zone) {
                for io in self.index.recover(zone, memory) {
                    self.io.start_table_io(zone, io);
                }
            }
        }
        if !self.zones_in_use().any(Zone::is_recovering) {
            self.index.finish_recovery();
            self.doomed.drain(..).for_each(|name| self.index.kill_all(name));
            self.is_recovered = true;
            self.jobs.events.push_back(Event::Recovered);
        }
    }

    /// What is in flight keeps its buffers until it ends, if it ever does.
    fn fail(&mut self, device: usize) {
        for number in 0..self.index.zones.len() {
            let zone = &mut self.index.zones[number];
            if zone.device == device && zone.is_in_use() {
                zone.health = Health::Failed;
                self.index.accounts.write_off(number);
                self.jobs.abandon(number, IoKind::Read, &mut self.index, &mut self.io);
                self.jobs.abandon(number, IoKind::Write, &mut self.index, &mut self.io);
                if !self.failures.contains(&device) {
                    self.failures.push_back(device);
                    self.jobs.events.push_back(Event::DeviceFailed);
                }
            }
        }
    }

    fn servable(&self, name: Name) -> Option<usize> {
        self.index.find(name, |zone, entry| {
            zone.health == Health::Good && matches!(entry.life, Life::Written | Life::Listed)
        })
    }

    fn zones_in_use(&self) -> impl Iterator<Item = &Zone> {
        self.index.zones.iter().filter(|zone| zone.is_in_use())
    }

    fn holdings(&self, tenant: TenantId) -> impl Iterator<Item = &Holding> {
        self.index.accounts[self.index.accounts.of_tenant(tenant)].holdings.iter()
    }
}
