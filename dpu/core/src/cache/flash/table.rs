//! One zone's entries, and the slots and pages that they take.
//!
//! The table is the image in DRAM of the one on the device. A slot or a page is used again only
//! once no start can find its last entry and no I/O touches it, so a start never meets two claims
//! to the same bytes.

use std::collections::BTreeMap;
use std::ops::{Index, Range};

use kvdock_proto::fault_point;

use super::dirty::{DirtyPages, Need};
use super::format::{ENTRIES_PER_PAGE, Location, PAGE, Superblock, pages_for};
use super::names::{Name, Names};
use super::runs::FreeRuns;
use super::scrub::Scrub;
use crate::narrow;

/// The slot after the last piece of a block, or after the last free slot.
const END: u32 = u32::MAX;
/// Of the pages that are to be zeroed, so many runs are tried for one that is free.
const RUNS_TRIED: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Life {
    #[default]
    Free,
    Writing,
    /// Served, though the device's table does not have it yet.
    Written,
    /// In the device's table, or on its way there.
    Listed,
    /// Not served, but a start after a crash could still find it.
    Dead,
    /// The same, with its tombstone on the way to the device.
    WritingTombstone,
    /// No start can find it. It waits for I/O on its pages to end.
    Tombstoned,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Entry {
    pub name: Name,
    pub generation: u64,
    /// In a piece or a free slot, the next slot.
    pub seal: u32,
    /// Its number in the account, and the rest of the block's provenance.
    pub model: u16,
    pub stored: u32,
    /// With the bit for a footer.
    pub length: u32,
    location: [u8; 5],
    pub life: Life,
}

impl Entry {
    pub fn new(
        name: Name,
        (generation, seal): (u64, u32),
        length: u32,
        (model, stored): (u16, u32),
    ) -> Self {
        Self { name, generation, seal, model, stored, length, ..Self::default() }
    }

    pub fn at(self, location: Location) -> Self {
        Self { location: location.pack(), ..self }
    }

    pub fn location(&self) -> Option<Location> {
        Location::unpack(self.location)
    }

    /// Whether it is a block that is served, or is being written.
    pub fn is_block(&self) -> bool {
        matches!(self.life, Life::Writing | Life::Written | Life::Listed) && self.has_name()
    }

    /// Whether it is a block that is no longer served, and whose tombstone is still to be written.
    pub fn is_dead_block(&self) -> bool {
        self.life == Life::Dead && self.has_name()
    }

    fn has_name(&self) -> bool {
        matches!(self.location(), Some(Location::Whole(_) | Location::Split(_)))
    }

    /// The pages that it holds itself. A split block's are held by its pieces.
    fn run(&self) -> Range<u64> {
        match self.location() {
            Some(Location::Whole(start) | Location::Piece(start)) => {
                start..start + pages_for(self.length)
            }
            Some(Location::Split(_)) | None => 0..0,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Room {
    pub pages: u64,
    pub slots: usize,
}

/// Its methods take and give the shard's slots, of which it has those from `base` on.
#[derive(Debug)]
pub(super) struct Table {
    base: usize,
    capacity: usize,
    /// It grows by a page at a time, so that a start reads no more than has been used.
    entries: Vec<Entry>,
    next_free: u32,
    used_slots: usize,
    runs: FreeRuns,
    pub scrub: Scrub,
    /// What dead entries, and pages that are being zeroed, will give back.
    dying: Room,
    /// How many reads and writes are at work on a slot's pages.
    pins: BTreeMap<usize, u32>,
    pub dirty: DirtyPages,
    /// Pages of blocks that have been written since a checkpoint last began.
    pub new_pages: u64,
}

impl Table {
    /// It has no room until [`Self::rebuild`].
    pub fn new(slots: Range<usize>) -> Self {
        Self {
            base: slots.start,
            capacity: slots.len(),
            entries: Vec::with_capacity(slots.len()),
            next_free: END,
            used_slots: 0,
            runs: FreeRuns::default(),
            scrub: Scrub::default(),
            dying: Room::default(),
            pins: BTreeMap::new(),
            new_pages: 0,
            dirty: DirtyPages::new(slots.len() / ENTRIES_PER_PAGE),
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The slots that have been used.
    pub fn slots(&self) -> Range<usize> {
        self.base..self.base + self.entries.len()
    }

    pub fn slots_of_page(&self, page: usize) -> Range<usize> {
        let first = self.base + page * ENTRIES_PER_PAGE;
        first..first + ENTRIES_PER_PAGE
    }

    pub fn free(&self) -> Room {
        Room { pages: self.runs.pages(), slots: self.capacity - self.used_slots }
    }

    /// The free pages that a block of so many can use.
    pub fn free_pages_for(&self, pages: u64) -> u64 {
        self.runs.pages_for(pages)
    }

    pub fn dying(&self) -> Room {
        self.dying
    }

    /// The slots that a block of so many pages would take now. `None` if its pages are not free.
    pub fn slots_for(&self, pages: u64) -> Option<usize> {
        self.runs.count_for(pages).map(|runs| if runs == 1 { 1 } else { 1 + runs })
    }

    /// Takes room, which the caller has seen to be free, for a block that is about to be written.
    pub fn insert(&mut self, block: Entry, names: &mut Names) -> usize {
        let block = Entry { life: Life::Writing, ..block };
        let runs = self.runs.take(pages_for(block.length));
        runs.iter().for_each(|run| self.scrub.note_taken(run));
        let location = match &runs[..] {
            [whole] => Location::Whole(whole.start),
            pieces => Location::Split(
                pieces
                    .iter()
                    .rev()
                    .fold(END, |next, run| {
                        let length = ((run.end - run.start) * PAGE).try_into().unwrap_or(u32::MAX);
                        let piece =
                            Entry { seal: next, length, ..block }.at(Location::Piece(run.start));
                        narrow(self.occupy(piece) - self.base)
                    })
                    .into(),
            ),
        };
        let slot = self.occupy(block.at(location));
        names.insert(block.name, slot);
        slot
    }

    /// A block's own slot, and then those of its pieces.
    pub fn slots_of_block(&self, slot: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(slot), |&slot| self.next_piece(slot))
    }

    pub fn last_page(&self, slot: usize) -> Option<u64> {
        self[self.slots_of_block(slot).last()?].run().next_back()
    }

    /// Keeps a block's pages from being used again. Gives each of its slots with its pages.
    pub fn pin(&mut self, slot: usize) -> Vec<(usize, Range<u64>)> {
        let held: Vec<_> = self.slots_of_block(slot).map(|slot| (slot, self[slot].run())).collect();
        held.iter().for_each(|&(slot, _)| *self.pins.entry(slot).or_default() += 1);
        held
    }

    pub fn unpin(&mut self, slot: usize) {
        match self.pins.remove(&slot) {
            Some(pins @ 2..) => drop(self.pins.insert(slot, pins - 1)),
            _ if self[slot].life == Life::Tombstoned => self.release(slot),
            _ => {}
        }
    }

    /// The slot's pages are on the device. Nothing happens if it has been killed meanwhile.
    pub fn mark_written(&mut self, slot: usize) {
        if self[slot].life == Life::Writing {
            let run = self[slot].run();
            self.new_pages += run.end - run.start;
            self.scrub.note_overwritten(run);
            self.set_life(slot, Life::Written);
            self.mark(slot, Need::Entries);
        }
    }

    /// Takes up to `most` free pages that are to be zeroed, until [`Self::mark_zeroed`].
    pub fn take_to_zero(&mut self, most: u64) -> Option<Range<u64>> {
        let mut due = self.scrub.due().take(RUNS_TRIED);
        let run = due.find_map(|run| self.runs.take_within(run, most))?;
        self.dying.pages += run.end - run.start;
        Some(run)
    }

    pub fn mark_zeroed(&mut self, run: Range<u64>) {
        self.dying.pages -= run.end - run.start;
        self.scrub.note_overwritten(run.clone());
        self.runs.free(run);
    }

    pub fn set_model(&mut self, slot: usize, model: u16) {
        self.entries[slot - self.base].model = model;
    }

    /// False if the slot's page had that need already.
    pub fn mark(&mut self, slot: usize, need: Need) -> bool {
        self.dirty.mark((slot - self.base) / ENTRIES_PER_PAGE, need)
    }

    /// Stops serving a block, and asks for its tombstones.
    pub fn kill(&mut self, slot: usize, names: &mut Names) {
        let mut next = Some(slot);
        while let Some(slot) = next {
            next = self.next_piece(slot);
            self.kill_slot(slot, names);
        }
    }

    /// The slot is going into a page for the device. Gives its entry, unless it is empty there.
    pub fn stage(&mut self, slot: usize) -> Option<&Entry> {
        match self[slot].life {
            Life::Written => self.set_life(slot, Life::Listed),
            Life::Dead => self.set_life(slot, Life::WritingTombstone),
            _ => {}
        }
        Some(&self[slot]).filter(|entry| {
            entry.life == Life::Listed
                || (fault_point!(ListDeadEntries) && entry.life != Life::Writing)
        })
    }

    /// Both copies of a page that was staged are durable.
    pub fn mark_durable(&mut self, page: usize, names: &mut Names) {
        for slot in self.slots_of_page(page) {
            if self[slot].life == Life::WritingTombstone {
                self.write_tombstone(slot, names);
            }
        }
    }

    /// Adds the next slot as a start has read it.
    pub fn load(&mut self, entry: Option<Entry>) {
        self.entries
            .push(entry.map_or(Entry::default(), |own| Entry { life: Life::Listed, ..own }));
    }

    /// Works out what is free, once every slot is loaded. What a crash left in part, or what makes
    /// no sense in a zone of `data_pages`, is dropped.
    pub fn rebuild(
        &mut self,
        zone @ (_, data_pages): (Superblock, u64),
        has_missed_erasures: bool,
        names: &mut Names,
    ) {
        let has_pages = |&slot: &usize| !self[slot].run().is_empty();
        let mut by_start: Vec<u32> = self.slots().filter(has_pages).map(narrow).collect();
        by_start.sort_unstable_by_key(|&slot| self[slot as usize].run().start);
        let mut end = 0;
        for slot in by_start.into_iter().map(|slot| slot as usize) {
            let run = self[slot].run();
            if run.start < end || run.end > data_pages {
                self.entries[slot - self.base] = Entry::default();
                self.mark(slot, Need::Entries);
            } else {
                self.runs.free(end..run.start);
                end = run.end;
            }
        }
        self.runs.free(end..data_pages);
        self.scrub = Scrub::new(zone, self.runs.iter(), has_missed_erasures);

        let mut is_claimed = vec![false; self.entries.len()];
        for slot in self.slots().rev() {
            let entry = self[slot];
            if entry.life == Life::Free {
                self.link_free(slot);
                continue;
            }
            self.used_slots += 1;
            if entry.has_name() {
                names.insert(entry.name, slot);
                if self.has_all_pieces(slot, &is_claimed) {
                    self.slots_of_block(slot).for_each(|slot| is_claimed[slot - self.base] = true);
                }
            }
        }
        for slot in self.slots() {
            if self[slot].life == Life::Listed && !is_claimed[slot - self.base] {
                self.kill_slot(slot, names);
            }
        }
    }

    fn has_all_pieces(&self, slot: usize, is_claimed: &[bool]) -> bool {
        let (block, mut left) = (&self[slot], pages_for(self[slot].length));
        let fits = |piece: usize| {
            let entry = &self[piece];
            let pages = pages_for(entry.length);
            let is_own = matches!(entry.location(), Some(Location::Piece(_)))
                && (entry.generation == block.generation && !is_claimed[piece - self.base]);
            is_own && left.checked_sub(pages).map(|rest| left = rest).is_some()
        };
        matches!(block.location(), Some(Location::Whole(_)))
            || (self.slots_of_block(slot).skip(1).all(fits) && left == 0)
    }

    fn next_piece(&self, slot: usize) -> Option<usize> {
        let next = match self[slot].location()? {
            Location::Whole(_) => END.into(),
            Location::Split(first) => first,
            Location::Piece(_) => self[slot].seal.into(),
        };
        usize::try_from(next).ok().filter(|&next| next < self.entries.len()).map(|n| self.base + n)
    }

    fn occupy(&mut self, entry: Entry) -> usize {
        if self.next_free == END {
            let page = self.entries.len() / ENTRIES_PER_PAGE;
            self.entries.extend([Entry::default(); ENTRIES_PER_PAGE]);
            self.slots_of_page(page).rev().for_each(|slot| self.link_free(slot));
            // Whatever the device has there must be gone before the superblock takes it in.
            self.dirty.mark(page, Need::Entries);
        }
        let free = self.next_free as usize;
        self.next_free = std::mem::replace(&mut self.entries[free], entry).seal;
        self.used_slots += 1;
        self.base + free
    }

    fn kill_slot(&mut self, slot: usize, names: &mut Names) {
        let run = self[slot].run();
        self.dying.pages += run.end - run.start;
        self.dying.slots += 1;
        self.scrub.note_dead(run, self[slot].name.account);
        if self[slot].life == Life::Listed {
            self.set_life(slot, Life::Dead);
            self.mark(slot, Need::Entries);
        } else {
            self.write_tombstone(slot, names);
        }
    }

    fn write_tombstone(&mut self, slot: usize, names: &mut Names) {
        if self[slot].has_name() {
            names.remove(self[slot].name, slot);
        }
        self.set_life(slot, Life::Tombstoned);
        if !self.pins.contains_key(&slot) || fault_point!(ReuseFlashUnderRead) {
            self.release(slot);
        }
    }

    fn release(&mut self, slot: usize) {
        let run = self[slot].run();
        self.dying.pages -= run.end - run.start;
        self.dying.slots -= 1;
        self.used_slots -= 1;
        self.runs.free(run);
        self.link_free(slot);
    }

    fn link_free(&mut self, slot: usize) {
        let next = std::mem::replace(&mut self.next_free, narrow(slot - self.base));
        self.entries[slot - self.base] = Entry { seal: next, ..Entry::default() };
    }

    fn set_life(&mut self, slot: usize, life: Life) {
        self.entries[slot - self.base].life = life;
    }
}

impl Index<usize> for Table {
    type Output = Entry;

    fn index(&self, slot: usize) -> &Entry {
        &self.entries[slot - self.base]
    }
}
