//! One of a shard's logs.
//!
//! Records have serial numbers, and lie at positions that grow for ever and wrap round the device:
//! `anchor.serials.start <= tail <= scan <= next`.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use super::checkpoint::Checkpoint;
use super::format::{Anchor, ENTRIES_PER_PAGE, PAGE, PageName};
use super::geometry::Geometry;
use super::index::{Index, Life};
use super::recover::Recovery;
use crate::store::Slot;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Good,
    /// A read is overdue. Its blocks miss until that ends.
    Slow,
    /// Out of use, but the next start would still trust what it holds.
    Failed,
    Retired,
}

/// What the log's staging memory is in use for.
#[derive(Debug)]
pub(super) enum Task {
    Idle,
    Recovering(Recovery),
    Checkpointing(Checkpoint),
}

/// A record, and the memory that it is read into or written from. The slot is pinned.
#[derive(Clone, Copy, Debug)]
pub(super) struct Carried {
    pub slot: Slot,
    pub log_id: usize,
    pub serial: u64,
    /// Whether it is being written again, ahead of its region's reuse.
    pub is_move: bool,
}

/// Live records.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Holding {
    pub blocks: u64,
    pub bytes: u64,
}

#[derive(Debug)]
pub(super) struct Log {
    pub geometry: Geometry,
    name: PageName,
    /// Its part of the index.
    places: Range<usize>,
    /// Its memory for summaries and anchors.
    pub staging: Range<u64>,
    pub health: Health,
    pub task: Task,
    /// Reads, writes and flushes that the task waits for.
    pub task_ios: usize,
    /// Whether it has yet to finish its start, and so cannot answer for an invalidation.
    pub is_starting: bool,

    /// What is durable. Only room that this has given up may be written again.
    pub anchor: Anchor,
    pub is_anchor_dirty: bool,
    /// Records below this are in the summaries, or on their way there.
    pub summarised: u64,
    /// Summary pages that lack a tombstone.
    pub dirty_pages: BTreeSet<u64>,
    pub is_awaited: bool,
    pub unsaved_since: Option<u64>,

    /// The first record that is still needed.
    pub tail: u64,
    /// The first record that reclaiming has not looked at.
    pub scan: u64,
    pub is_reclaiming: bool,
    pub next: u64,
    pub head: u64,
    /// The size of the latest new record that was offered. Room is kept for another such.
    pub expected: u64,
    /// Bytes of records that it has taken lately.
    pub taken: u64,
    pub holdings: Vec<Holding>,

    pub unread: VecDeque<Carried>,
    pub reads: usize,
    pub reading_bytes: u64,
    pub writes: usize,
    /// Moves that have been read.
    pub unwritten: VecDeque<Carried>,
    /// Moves that have been written, by new serial. The original stays until the copy is sealed.
    pub unsealed_moves: Vec<(u64, Carried)>,
    /// Room that is promised to moves into it.
    pub moving: u64,
    /// The size of a move out of it that waits for room.
    pub stalled_move: u64,
}

impl Log {
    pub fn new(
        geometry: Geometry,
        name: PageName,
        places: Range<usize>,
        staging: Range<u64>,
        tenants: usize,
    ) -> Self {
        Self {
            geometry,
            name,
            places,
            staging,
            health: Health::Good,
            task: Task::Recovering(Recovery::Begin),
            task_ios: 0,
            is_starting: true,
            anchor: Anchor::default(),
            is_anchor_dirty: false,
            summarised: 0,
            dirty_pages: BTreeSet::new(),
            is_awaited: false,
            unsaved_since: None,
            tail: 0,
            scan: 0,
            is_reclaiming: false,
            next: 0,
            head: 0,
            expected: 0,
            taken: 0,
            holdings: vec![Holding::default(); tenants],
            unread: VecDeque::new(),
            reads: 0,
            reading_bytes: 0,
            writes: 0,
            unwritten: VecDeque::new(),
            unsealed_moves: Vec::new(),
            moving: 0,
            stalled_move: 0,
        }
    }

    pub fn is_in_use(&self) -> bool {
        matches!(self.health, Health::Good | Health::Slow)
    }

    pub fn is_recovering(&self) -> bool {
        matches!(self.task, Task::Recovering(_))
    }

    pub fn page_name(&self, number: u64) -> PageName {
        PageName { number, ..self.name }
    }

    /// So many pages of the staging memory, from its `first`.
    pub fn staged(&self, first: u64, pages: u64) -> Range<u64> {
        let start = self.staging.start + first * PAGE;
        start..start + pages * PAGE
    }

    pub fn staging_pages(&self) -> u64 {
        (self.staging.end - self.staging.start) / PAGE
    }

    /// The most records that its part of the index holds.
    pub fn capacity(&self) -> u64 {
        self.places.len() as u64
    }

    pub fn has_free_entry(&self) -> bool {
        self.next - self.anchor.serials.start < self.capacity()
    }

    #[allow(clippy::cast_possible_truncation)] // The remainder is below a `usize`.
    pub fn place(&self, serial: u64) -> usize {
        self.places.start + (serial % self.capacity()) as usize
    }

    pub fn serial(&self, place: usize) -> u64 {
        let (first, capacity) = (self.anchor.serials.start, self.capacity());
        first + ((place - self.places.start) as u64 + capacity - first % capacity) % capacity
    }

    /// Where the record with this serial starts, or would.
    pub fn position(&self, serial: u64, index: &Index) -> u64 {
        if serial < self.next { index[self.place(serial)].position } else { self.head }
    }

    /// Whether the record can be served. Its place in the index may have a later one by now.
    pub fn is_live(&self, serial: u64, index: &Index) -> bool {
        serial >= self.tail && index[self.place(serial)].life == Life::Live
    }

    /// The records of a summary page that are in the index.
    pub fn serials_of(&self, page: u64) -> Range<u64> {
        let first = (page * ENTRIES_PER_PAGE).max(self.anchor.serials.start);
        first..((page + 1) * ENTRIES_PER_PAGE).min(self.summarised)
    }

    pub fn needs_checkpoint(&self) -> bool {
        self.is_anchor_dirty
            || !self.dirty_pages.is_empty()
            || self.anchor.serials != (self.tail..self.next)
    }
}
