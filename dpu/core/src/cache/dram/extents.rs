//! Hands out the arena as lists of extents, so that any free bytes can serve any block.
//!
//! Free runs merge with their neighbours and wait in lists by size. Every step takes constant time.

use std::ops::Range;

use crate::NONE;

/// Extents are whole units. 512 bytes keeps the rounding of a 4 KiB block near a tenth.
pub(crate) const UNIT: u64 = 512;

/// Each unit has three words, of which only a run's first and last unit use any.
type Tag = [u32; 3];
/// The run's length in units, plus [`FREE`]. Set at both ends, so that neighbours find it.
const LENGTH: usize = 0;
/// The next run of the same free list, or of the same block.
const NEXT: usize = 1;
const PREVIOUS: usize = 2;
const FREE: u32 = 1 << 31;

/// The first unit of an extent that is in use. It leads to the rest of its block.
pub(crate) type ExtentId = u32;

#[derive(Debug)]
pub(crate) struct Extents {
    tags: Vec<Tag>,
    free_lists: [u32; 128],
    /// One bit for each free list that has a run.
    occupied: u128,
    free_units: u32,
}

impl Extents {
    pub const BYTES_PER_UNIT: u64 = size_of::<Tag>() as u64;

    pub fn new(units: u32) -> Self {
        let tags = vec![[0; 3]; units as usize];
        let mut extents = Self { tags, free_lists: [NONE; 128], occupied: 0, free_units: 0 };
        if units > 0 {
            extents.add_free(0, units);
        }
        extents
    }

    pub fn free_units(&self) -> u32 {
        self.free_units
    }

    /// Whether `units` can be had in one piece.
    pub fn has_run_of(&self, units: u32) -> bool {
        self.run_of(units).is_some()
    }

    /// Takes `units`, from one run if one fits and otherwise from the longest ones.
    pub fn allocate(&mut self, mut units: u32) -> Option<ExtentId> {
        if units > self.free_units {
            return None;
        }
        let (mut first, mut last) = (None, None);
        while units > 0 {
            let longest = self.free_lists[self.occupied.ilog2() as usize];
            let run = self.run_of(units).unwrap_or(longest);
            let available = self.remove_free(run);
            let taken = available.min(units);
            if taken < available {
                self.add_free(run + taken, available - taken);
            }
            self.mark(run, taken, 0);
            self.tags[run as usize][NEXT] = NONE;
            match last.replace(run) {
                Some(before) => self.tags[before as usize][NEXT] = run,
                None => first = Some(run),
            }
            units -= taken;
        }
        first
    }

    /// Frees `extent` and all that follow it.
    pub fn free(&mut self, mut extent: ExtentId) {
        while extent != NONE {
            let [mut units, next, _] = self.tags[extent as usize];
            let mut start = extent;
            if self.free_length_at(extent + units).is_some() {
                units += self.remove_free(extent + units);
            }
            if let Some(before) = extent.checked_sub(1).and_then(|end| self.free_length_at(end)) {
                start -= before;
                units += self.remove_free(start);
            }
            self.add_free(start, units);
            extent = next;
        }
    }

    /// An extent's bytes in the arena, and the next extent of its block.
    pub fn get(&self, extent: ExtentId) -> (Range<u64>, ExtentId) {
        let [units, next, _] = self.tags[extent as usize];
        (u64::from(extent) * UNIT..u64::from(extent + units) * UNIT, next)
    }

    fn run_of(&self, units: u32) -> Option<u32> {
        let class = size_class(units);
        let peer = self.free_lists[class];
        if self.free_length_at(peer).is_some_and(|length| length >= units) {
            return Some(peer);
        }
        let longer = self.occupied >> (class + 1);
        (longer != 0).then(|| self.free_lists[class + 1 + longer.trailing_zeros() as usize])
    }

    /// The length of the free run that starts or ends at `unit`.
    fn free_length_at(&self, unit: u32) -> Option<u32> {
        self.tags.get(unit as usize)?[LENGTH].checked_sub(FREE)
    }

    fn mark(&mut self, run: u32, units: u32, flag: u32) {
        self.tags[run as usize][LENGTH] = units | flag;
        self.tags[(run + units - 1) as usize][LENGTH] = units | flag;
    }

    fn add_free(&mut self, run: u32, units: u32) {
        let class = size_class(units);
        let next = std::mem::replace(&mut self.free_lists[class], run);
        self.tags[run as usize] = [0, next, NONE];
        self.mark(run, units, FREE);
        if next != NONE {
            self.tags[next as usize][PREVIOUS] = run;
        }
        self.occupied |= 1 << class;
        self.free_units += units;
    }

    fn remove_free(&mut self, run: u32) -> u32 {
        let [length, next, previous] = self.tags[run as usize];
        let units = length - FREE;
        let class = size_class(units);
        if next != NONE {
            self.tags[next as usize][PREVIOUS] = previous;
        }
        if previous != NONE {
            self.tags[previous as usize][NEXT] = next;
        } else {
            self.free_lists[class] = next;
            if next == NONE {
                self.occupied &= !(1 << class);
            }
        }
        self.free_units -= units;
        units
    }
}

/// Four classes to each power of two.
fn size_class(units: u32) -> usize {
    let power = units.ilog2();
    let quarter = ((u64::from(units) << 2) >> power) & 3;
    power as usize * 4 + quarter as usize
}
