//! A shard's part of one device: its table, and when that is written.

use std::ops::Range;

use super::checkpoint::Checkpoint;
use super::dirty::Need;
use super::footers::FooterBuffers;
use super::format::{ENTRIES_PER_PAGE, PAGE, Record, Superblock};
use super::geometry::Geometry;
use super::io::TableIo;
use super::names::Names;
use super::recover::Recovery;
use super::staging::Staging;
use super::table::{Entry, Room, Table};
use crate::Memory;

/// No new block stays out of the device's table for much longer than this.
const CHECKPOINT_MS: u64 = 1000;
/// Nor do more pages than this part of the zone, within these bounds.
const UNSAVED_DIVISOR: u64 = 256;
const UNSAVED_PAGES: (u64, u64) = ((8 << 20) / PAGE, (256 << 20) / PAGE);
/// This part of the pages and slots is kept free, so that a write rarely waits for tombstones.
const RESERVE_DIVISOR: u8 = 100;
const LARGEST_RESERVE: Room = Room { pages: (1 << 30) / PAGE, slots: 4096 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Good,
    /// A read is overdue. Its blocks miss until that ends.
    Slow,
    /// Out of use, but the next start would still trust what it holds.
    Failed,
    Retired,
}

/// What the staging memory is in use for.
#[derive(Debug)]
enum Task {
    Recovering(Recovery),
    Idle,
    Checkpointing(Checkpoint),
}

#[derive(Debug)]
pub(super) struct Zone {
    pub device: usize,
    pub health: Health,
    pub table: Table,
    pub footers: FooterBuffers,
    staging: Staging,
    task: Task,
    superblock: Superblock,
    is_superblock_durable: bool,
    dirty_since: Option<u64>,
    /// Whether both copies of its table have been equal since the start.
    has_started: bool,
}

impl Zone {
    pub fn new(
        (device, is_blank): (usize, bool),
        slots: Range<usize>,
        (staging, footers): (Staging, FooterBuffers),
    ) -> Self {
        Self {
            device,
            health: Health::Good,
            table: Table::new(slots),
            footers,
            staging,
            task: Task::Recovering(Recovery::new(is_blank)),
            superblock: Superblock::default(),
            is_superblock_durable: false,
            dirty_since: None,
            has_started: false,
        }
    }

    pub fn geometry(&self) -> &Geometry {
        &self.staging.geometry
    }

    pub fn is_in_use(&self) -> bool {
        matches!(self.health, Health::Good | Health::Slow)
    }

    pub fn is_recovering(&self) -> bool {
        matches!(self.task, Task::Recovering(_))
    }

    /// Until then it cannot answer for an invalidation.
    pub fn has_started(&self) -> bool {
        self.has_started
    }

    /// Whether the device's table has all that is of this need or a greater one.
    pub fn is_clean(&self, least: Need) -> bool {
        matches!(self.task, Task::Idle)
            && self.is_superblock_durable
            && self.table.dirty.count(least) == 0
            && !self.table.scrub.needs_checkpoint(&self.superblock)
    }

    /// It changes when a checkpoint lets the writer or the scrub go on.
    pub fn outlook(&self) -> impl PartialEq + use<> {
        let recorded = self.table.scrub.progress.recorded;
        (self.table.free(), self.has_started, self.superblock.untouched, recorded)
    }

    /// Whether a block of so many pages can be written now.
    pub fn has_room(&self, pages: u64) -> bool {
        self.table.slots_for(pages).is_some_and(|slots| slots <= self.table.free().slots)
            && self.table.scrub.may_take(pages, &self.superblock)
    }

    /// Whether `wanted` is free once the dead entries have gone, with the reserve or without.
    pub fn will_have(&self, wanted: Room, with_reserve: bool) -> bool {
        let (free, dying) = (self.table.free(), self.table.dying());
        let reserve = if with_reserve { self.reserve() } else { Room::default() };
        self.table.free_pages_for(wanted.pages) + dying.pages >= wanted.pages + reserve.pages
            && free.slots + dying.slots >= wanted.slots + reserve.slots
    }

    /// Whether it has run out of slots with a tenth of its pages free, and its table has more.
    pub fn lacks_slots(&self) -> bool {
        let free = self.table.free();
        let Geometry { data_pages, table_pages, .. } = *self.geometry();
        (free.slots <= 1 + self.reserve().slots && free.pages > data_pages / 10)
            && (self.table.capacity() / ENTRIES_PER_PAGE) as u64 != table_pages
    }

    /// The next I/O of its start, which waits until all before it has ended.
    pub fn recover(
        &mut self,
        memory: &impl Memory,
        (names, has_missed_erasures): (&mut Names, bool),
        mut entry_of: impl FnMut(usize, Record) -> Option<Entry>,
    ) -> Vec<TableIo> {
        while let Task::Recovering(recovery) = &mut self.task {
            match recovery.next_step(&mut self.table, &self.staging, memory, &mut entry_of) {
                Some(ios) if ios.is_empty() => {}
                Some(ios) => return ios,
                None => {
                    self.superblock = recovery.superblock;
                    self.is_superblock_durable = recovery.is_durable;
                    let zone = (self.superblock, self.staging.geometry.data_pages);
                    self.table.rebuild(zone, has_missed_erasures, names);
                    self.task = Task::Idle;
                }
            }
        }
        Vec::new()
    }

    /// The same for its checkpoints. With `is_awaited` one starts as soon as it has work.
    pub fn checkpoint(
        &mut self,
        (now, is_awaited): (u64, bool),
        memory: &mut impl Memory,
        names: &mut Names,
        record_of: impl Fn(usize, &Entry) -> Option<Record>,
    ) -> Vec<TableIo> {
        loop {
            if let Task::Checkpointing(checkpoint) = &mut self.task {
                if let Some(ios) = checkpoint.next_step() {
                    return ios;
                }
                self.superblock = checkpoint.end(&mut self.table, names);
                (self.is_superblock_durable, self.task) = (true, Task::Idle);
            }
            if self.is_clean(Need::Entries) {
                (self.has_started, self.dirty_since) = (true, None);
                return Vec::new();
            }
            let waited = now - *self.dirty_since.get_or_insert(now);
            if !(is_awaited || waited >= CHECKPOINT_MS || self.is_pressed()) {
                return Vec::new();
            }
            let superblock = (self.superblock, self.is_superblock_durable);
            let begun =
                Checkpoint::begin(&mut self.table, superblock, &self.staging, memory, &record_of);
            self.task = Task::Checkpointing(begun);
            self.dirty_since.take_if(|_| self.table.dirty.count(Need::Entries) == 0);
        }
    }

    fn is_pressed(&self) -> bool {
        let (dirty, dying, reserve) = (&self.table.dirty, self.table.dying(), self.reserve());
        let most_unsaved =
            (self.geometry().data_pages / UNSAVED_DIVISOR).clamp(UNSAVED_PAGES.0, UNSAVED_PAGES.1);
        !self.has_started
            || self.table.scrub.needs_checkpoint(&self.superblock)
            || self.table.new_pages >= most_unsaved
            || dirty.count(Need::Urgent) > 0
            || dirty.count(Need::Entries) >= self.staging.pages() - 1
            || (dying.pages > reserve.pages / 2 || dying.slots > reserve.slots / 2)
    }

    fn reserve(&self) -> Room {
        let pages = self.geometry().data_pages / u64::from(RESERVE_DIVISOR);
        let slots = self.table.capacity() / usize::from(RESERVE_DIVISOR);
        Room { pages: pages.min(LARGEST_RESERVE.pages), slots: slots.min(LARGEST_RESERVE.slots) }
    }
}
