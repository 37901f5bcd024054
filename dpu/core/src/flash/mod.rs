//! The flash tier: circular logs on each device, under the blocks in DRAM.
//!
//! Every committed block is appended to a log. DRAM keeps an index of all records, and the devices
//! keep a summary of that index, from which a start rebuilds it.

mod checkpoint;
mod format;
mod geometry;
mod index;
mod io;
mod log;
mod missed;
mod reader;
mod reclaim;
mod recover;
mod wear;
mod writer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use kvdock_proto::BlockKey;
use slab::Slab;

use self::format::{ANCHOR, ENTRIES_PER_PAGE, PageName, fingerprint};
pub use self::format::{Label, LabelError, PAGE, PAGE_LEN, VERSION};
pub(crate) use self::format::{TRAILER_LEN, record_bytes};
pub use self::geometry::Geometry;
use self::geometry::{LOGS_PER_DEVICE, siblings};
pub(crate) use self::index::Name;
use self::index::{Entry, Index, Life};
use self::io::InFlight;
pub use self::io::{FlashIo, IoId, IoKind};
use self::log::{Health, Log, Task};
pub use self::missed::Missed;
use self::wear::Wear;
use self::writer::Queued;
use crate::namespaces::NamespaceId;
use crate::policy::{Policy, Scoreboard};
use crate::store::{Saving, Slot, State, Store};
use crate::{ShardConfig, TenantId};

/// DRAM for each record that a shard can hold: its index entry, and one place in the history.
pub const INDEX_BYTES_PER_BLOCK: u64 = Index::BYTES_PER_ENTRY + Policy::BYTES_PER_REMEMBERED;
pub const MAX_DEVICES: usize = 64;
/// So that the index can use 32-bit places.
const MAX_ENTRIES: u64 = 1 << 31;
const MIN_ENTRIES_PER_LOG: u64 = 8;
const STAGING_PAGES: u64 = 32;

/// A shard's flash.
#[derive(Clone, Debug, Default)]
pub struct FlashConfig {
    /// Up to [`MAX_DEVICES`], each with a [`Geometry`].
    pub devices: Vec<Label>,
    /// The most DRAM for the index.
    pub index_bytes: u64,
    pub bytes_per_day: Option<u64>,
    pub missed: Missed,
    pub scoreboard: Scoreboard,
}

impl FlashConfig {
    /// The DRAM that the index takes.
    pub fn index_bytes_used(&self) -> u64 {
        self.logs(0).map(|(.., entries)| entries).sum::<u64>() * INDEX_BYTES_PER_BLOCK
    }

    pub(crate) fn staging_bytes(&self) -> u64 {
        self.logs(0).map(|(_, geometry, _)| staging_bytes(&geometry)).sum()
    }

    /// The most bytes that one record may take.
    pub(crate) fn largest_record(&self) -> u64 {
        self.logs(0).map(|(_, geometry, _)| geometry.largest_record()).max().unwrap_or(0)
    }

    /// Each log's name, its geometry, and its share of the index.
    fn logs(&self, shard: u16) -> impl Iterator<Item = (PageName, Geometry, u64)> {
        let of_device = move |label| {
            [2 * shard, 2 * shard + 1].into_iter().filter_map(move |log| {
                let geometry = Geometry::new(label, log)?;
                Some((PageName { device: label.id, log, number: ANCHOR }, geometry))
            })
        };
        let wanted: u64 = self.devices.iter().flat_map(of_device).map(|log| log.1.entries()).sum();
        let granted = (self.index_bytes / INDEX_BYTES_PER_BLOCK).min(wanted).min(MAX_ENTRIES);
        self.devices.iter().flat_map(of_device).map(move |(name, geometry)| {
            let share = u128::from(geometry.entries()) * u128::from(granted) / u128::from(wanted);
            (name, geometry, u64::try_from(share).unwrap_or(0).max(MIN_ENTRIES_PER_LOG))
        })
    }
}

fn staging_bytes(geometry: &Geometry) -> u64 {
    (2 * geometry.summary_pages).min(STAGING_PAGES) * PAGE
}

#[derive(Clone, Copy, Debug, Default)]
struct Counters {
    read_bytes: u64,
    written_bytes: u64,
    rewritten_bytes: u64,
    skipped: u64,
    evictions: u64,
    bad_records: u64,
}

/// What the index has of a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Found {
    pub generation: u64,
    pub length: u32,
}

#[derive(Debug)]
pub(crate) struct Flash {
    logs: Vec<Log>,
    index: Index,
    policy: Policy,
    wear: Wear,
    tenant_tags: Vec<u64>,
    tenants_by_tag: BTreeMap<u64, u16>,
    missed: Missed,
    counters: Vec<Counters>,
    summary_bytes_read: u64,
    dram_bytes: u64,
    now: u64,

    queue: VecDeque<Queued>,
    /// Bytes of new blocks that are queued or being written.
    backlog: u64,
    is_hurried: bool,
    /// During a stop, the next DRAM slot to save.
    unswept: Option<Slot>,

    in_flight: Slab<InFlight>,
    unpolled: VecDeque<FlashIo>,
    /// Whether anything has happened that may let more work start.
    has_news: bool,
    failures: VecDeque<usize>,
}

impl Name {
    pub fn new(tenant: TenantId, identity: &[u8; 32], key: &BlockKey) -> Self {
        let tenant = tenant.try_into().unwrap_or(u16::MAX);
        Self { tenant, fingerprint: fingerprint(identity, key) }
    }

    pub fn of(store: &Store, namespace: NamespaceId, key: &BlockKey) -> Self {
        Self::new(store.namespaces.tenant(namespace), store.namespaces.digest(namespace), key)
    }
}

impl Flash {
    #[allow(clippy::cast_possible_truncation)] // `MAX_ENTRIES` keeps counts of entries in range.
    pub fn new(config: &ShardConfig, flash: &FlashConfig) -> Self {
        let (mut entries, mut memory) = (0, config.memory.arena_bytes());
        let log = |(name, geometry, count): (PageName, Geometry, u64)| {
            let (places, staging) =
                (entries..entries + count as usize, memory..memory + staging_bytes(&geometry));
            (entries, memory) = (places.end, staging.end);
            Log::new(geometry, name, places, staging, config.tenants.len())
        };
        let logs: Vec<Log> = flash.logs(config.shard).map(log).collect();
        let capacity = logs.iter().map(|log| log.geometry.bytes).sum();
        let tags = config.tenants.iter().map(|tenant| format::tenant_tag(&tenant.name));
        Self {
            logs,
            index: Index::new(entries, config.hash_seed),
            policy: Policy::new(capacity, entries, flash.scoreboard.clone()),
            wear: Wear::new(flash.bytes_per_day, capacity),
            tenant_tags: tags.clone().collect(),
            tenants_by_tag: tags.zip(0..).collect(),
            missed: flash.missed.clone(),
            counters: vec![Counters::default(); config.tenants.len()],
            summary_bytes_read: 0,
            dram_bytes: config.memory.arena_bytes(),
            now: 0,
            queue: VecDeque::new(),
            backlog: 0,
            is_hurried: false,
            unswept: None,
            in_flight: Slab::new(),
            unpolled: VecDeque::new(),
            has_news: true,
            failures: VecDeque::new(),
        }
    }

    pub fn add_tenant(&mut self, name: &str) {
        self.tenant_tags.push(format::tenant_tag(name));
        self.counters.push(Counters::default());
        self.logs.iter_mut().for_each(|log| log.holdings.push(Default::default()));
    }

    /// Kills the tenant's records, or those that may be of these identities.
    pub fn purge(&mut self, tenant: TenantId, identities: Option<&[[u8; 32]]>) {
        // A fingerprint starts as its identity does.
        let starts = identities
            .map(|all| all.iter().map(|identity| &identity[..4]).collect::<BTreeSet<_>>());
        for place in 0..self.index.places() {
            let entry = &self.index[place];
            if (entry.is_there() && usize::from(entry.tenant) == tenant)
                && starts.as_ref().is_none_or(|starts| starts.contains(&entry.fingerprint[..4]))
            {
                self.kill(place);
            }
        }
        self.has_news = true;
    }

    pub fn remembers(&self, name: Name) -> bool {
        self.policy.remembers(name.for_history())
    }

    pub fn set_time(&mut self, now: u64) {
        self.wear.pass(now - std::mem::replace(&mut self.now, now));
    }

    pub fn find(&self, name: Name) -> Option<Found> {
        let Entry { generation, length, .. } = self.index[self.servable(name)?];
        Some(Found { generation, length })
    }

    /// Counts a use of a block, which may also be in DRAM. One that never got to flash, and has
    /// now shown its worth, is offered again.
    pub fn count_use(&mut self, name: Name, store: &mut Store, slot: Option<Slot>) {
        let is_in_use = |entry: &Entry| self.logs[usize::from(entry.log_id)].is_in_use();
        if let Some(place) = self.index.find(name, |entry| entry.is_there() && is_in_use(entry)) {
            let entry = &mut self.index[place];
            entry.standing = self.policy.reuse(entry.standing, record_bytes(entry.length));
        } else if let Some(slot) = slot
            && (store[slot].state, store[slot].saving) == (State::Committed, Saving::No)
        {
            self.offer(store, slot);
        }
    }

    /// Whether a record has a generation that `is_meant` picks, even on a device that is slow.
    pub fn has(&self, name: Name, is_meant: impl Fn(u64) -> bool) -> bool {
        self.index.find(name, |entry| entry.is_there() && is_meant(entry.generation)).is_some()
    }

    /// Stops serving a block, and any write of it.
    pub fn kill_all(&mut self, name: Name) {
        while let Some(place) = self.index.find(name, Entry::is_there) {
            self.kill(place);
        }
    }

    /// Hastens the tombstones of a block's dead records. True once all are durable.
    pub fn bury(&mut self, name: Name) -> bool {
        let mut is_durable = true;
        self.index.for_each(name, |place, entry| {
            let log = &mut self.logs[usize::from(entry.log_id)];
            let is_dead = matches!(entry.life, Life::Dead | Life::Burying);
            is_durable &= !is_dead || log.health == Health::Retired;
            if entry.life == Life::Dead && log.is_in_use() {
                let is_new = log.dirty_pages.insert(log.serial(place) / ENTRIES_PER_PAGE);
                self.has_news |= is_new | !std::mem::replace(&mut log.is_awaited, true);
            }
        });
        // What a device that failed at the start holds is unknown.
        is_durable && self.logs.iter().all(|log| !log.is_starting || log.health == Health::Retired)
    }

    pub fn is_starting(&self) -> bool {
        self.logs.iter().any(|log| log.is_starting && log.is_in_use())
    }

    pub fn save_all(&mut self) {
        self.unswept.get_or_insert(0);
        self.has_news = true;
    }

    /// Whether all that can be durable is, and nothing is in flight on a device in use.
    pub fn is_saved(&self, store: &Store) -> bool {
        let is_clean = |log: &Log| {
            matches!(log.task, Task::Idle)
                && !log.needs_checkpoint()
                && (log.reads, log.writes, log.moving) == (0, 0, 0)
        };
        self.queue.is_empty()
            && self.unswept.is_none_or(|slot| slot >= store.slots())
            && self.logs.iter().all(|log| !log.is_in_use() || is_clean(log))
    }

    pub fn poll_failure(&mut self) -> Option<usize> {
        self.failures.pop_front()
    }

    pub fn retire(&mut self, device: usize) {
        let logs = siblings(device * LOGS_PER_DEVICE);
        logs.for_each(|log_id| self.logs[log_id].health = Health::Retired);
    }

    pub fn summary_bytes_read(&self) -> u64 {
        self.summary_bytes_read
    }

    pub fn blocks(&self, tenant: TenantId) -> u64 {
        self.logs_in_use().map(|log| log.holdings[tenant].blocks).sum()
    }

    pub fn stats(&self, tenant: TenantId) -> [(&'static str, u64); 11] {
        let counters = self.counters[tenant];
        [
            ("flash_blocks", self.blocks(tenant)),
            ("flash_used_bytes", self.logs_in_use().map(|log| log.holdings[tenant].bytes).sum()),
            ("flash_capacity_bytes", self.logs_in_use().map(|log| log.geometry.bytes).sum()),
            ("flash_capacity_blocks", self.logs_in_use().map(Log::capacity).sum()),
            ("flash_failed_logs", (self.logs.len() - self.logs_in_use().count()) as u64),
            ("flash_read_bytes", counters.read_bytes),
            ("flash_written_bytes", counters.written_bytes),
            ("flash_rewritten_bytes", counters.rewritten_bytes),
            ("flash_skipped", counters.skipped),
            ("flash_evictions", counters.evictions),
            ("flash_bad_records", counters.bad_records),
        ]
    }

    fn logs_in_use(&self) -> impl Iterator<Item = &Log> {
        self.logs.iter().filter(|log| log.is_in_use())
    }

    fn servable(&self, name: Name) -> Option<usize> {
        self.index.find(name, |entry| {
            entry.life == Life::Live && self.logs[usize::from(entry.log_id)].health == Health::Good
        })
    }

    fn make_live(&mut self, place: usize) {
        let entry = &mut self.index[place];
        entry.life = Life::Live;
        let holding = &mut self.logs[usize::from(entry.log_id)].holdings[usize::from(entry.tenant)];
        holding.blocks += 1;
        holding.bytes += record_bytes(entry.length);
    }

    /// Stops serving a record, and asks for its tombstone.
    fn kill(&mut self, place: usize) {
        self.pass_over(place);
        let entry = &self.index[place];
        if entry.life == Life::Dead {
            let log = &mut self.logs[usize::from(entry.log_id)];
            log.dirty_pages.insert(log.serial(place) / ENTRIES_PER_PAGE);
        }
    }

    /// Stops serving a record. It needs no tombstone if the log's tail is about to pass it.
    fn pass_over(&mut self, place: usize) {
        let entry = &mut self.index[place];
        let log = &mut self.logs[usize::from(entry.log_id)];
        if std::mem::replace(&mut entry.life, Life::Dead) == Life::Live {
            let holding = &mut log.holdings[usize::from(entry.tenant)];
            holding.blocks -= 1;
            holding.bytes -= record_bytes(entry.length);
        }
        if log.serial(place) >= log.summarised {
            self.index.forget(place);
        }
    }
}
