//! Where in the host's memory the blocks of a connection's requests are.

use std::collections::VecDeque;
use std::ops::{Index, Range};

use kvdock_proto::{MAX_SG_ENTRIES, SgEntry, SgList};

const CAPACITY: usize = 2 * MAX_SG_ENTRIES;

/// The entries of the requests in flight, and after them those offered for the next. Each has a
/// number that stays the same.
#[derive(Debug)]
pub(super) struct SgQueue {
    sg_list: VecDeque<SgEntry>,
    /// The numbers of those in flight.
    taken: Range<usize>,
}

impl Default for SgQueue {
    fn default() -> Self {
        Self { sg_list: VecDeque::with_capacity(CAPACITY), taken: 0..0 }
    }
}

impl SgQueue {
    pub const BYTES: usize = CAPACITY * size_of::<SgEntry>();

    pub fn has_room(&self) -> bool {
        self.taken.len() + MAX_SG_ENTRIES <= CAPACITY
    }

    pub fn offer(&mut self, sg_list: SgList<'_>) {
        self.sg_list.truncate(self.taken.len());
        self.sg_list.extend(sg_list.iter());
    }

    pub fn offered(&self, position: usize) -> Option<&SgEntry> {
        self.sg_list.get(self.taken.len() + position)
    }

    /// Gives the numbers of those offered, which are now in flight.
    pub fn take(&mut self) -> Range<usize> {
        let end = self.taken.start + self.sg_list.len();
        std::mem::replace(&mut self.taken.end, end)..end
    }

    pub fn release(&mut self, count: usize) {
        self.sg_list.drain(..count);
        self.taken.start += count;
    }
}

impl Index<usize> for SgQueue {
    type Output = SgEntry;

    fn index(&self, number: usize) -> &SgEntry {
        &self.sg_list[number - self.taken.start]
    }
}
