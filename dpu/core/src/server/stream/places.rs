//! Where in the host's memory the blocks of a connection's requests are.

use std::collections::VecDeque;
use std::ops::{Index, Range};

use kvdock_proto::{MAX_PLACES, Place, Places};

const CAPACITY: usize = 2 * MAX_PLACES;

/// The places of the requests in flight, and after them those offered for the next. Each has a
/// number that stays the same.
#[derive(Debug)]
pub(super) struct PlaceQueue {
    places: VecDeque<Place>,
    /// The numbers of those in flight.
    taken: Range<usize>,
}

impl Default for PlaceQueue {
    fn default() -> Self {
        Self { places: VecDeque::with_capacity(CAPACITY), taken: 0..0 }
    }
}

impl PlaceQueue {
    pub const BYTES: usize = CAPACITY * size_of::<Place>();

    pub fn has_room(&self) -> bool {
        self.taken.len() + MAX_PLACES <= CAPACITY
    }

    pub fn offer(&mut self, places: Places<'_>) {
        self.places.truncate(self.taken.len());
        self.places.extend(places.iter());
    }

    pub fn offered(&self, position: usize) -> Option<&Place> {
        self.places.get(self.taken.len() + position)
    }

    /// Gives the numbers of those offered, which are now in flight.
    pub fn take(&mut self) -> Range<usize> {
        let end = self.taken.start + self.places.len();
        std::mem::replace(&mut self.taken.end, end)..end
    }

    pub fn release(&mut self, count: usize) {
        self.places.drain(..count);
        self.taken.start += count;
    }
}

impl Index<usize> for PlaceQueue {
    type Output = Place;

    fn index(&self, number: usize) -> &Place {
        &self.places[number - self.taken.start]
    }
}
