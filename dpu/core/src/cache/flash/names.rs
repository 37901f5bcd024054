//! Finds a shard's entries by name, whichever zone they are in.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::format::Fingerprint;
use crate::hash_index::HashIndex;

/// A block, as flash knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    pub(super) account: u16,
    pub(super) fingerprint: Fingerprint,
}

impl Name {
    /// Multiplied, since two of its bytes are the same for all of an end user's blocks.
    pub(super) fn ghost_key(&self) -> u64 {
        self.fingerprint
            .last_chunk()
            .map_or(0, |mix| u64::from_le_bytes(*mix))
            .rotate_right(16)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}

#[derive(Debug)]
pub(super) struct Names {
    index: HashIndex,
    hasher: FixedState,
}

impl Names {
    pub fn new(slots: usize, hash_seed: u64) -> Self {
        Self { index: HashIndex::new(slots), hasher: FixedState::with_seed(hash_seed) }
    }

    /// The slots that have this name, among some that do not.
    pub fn candidates(&self, name: Name) -> impl Iterator<Item = usize> {
        let first = self.index.first(self.hasher.hash_one(name));
        std::iter::successors(first, |&slot| self.index.after(slot))
    }

    pub fn insert(&mut self, name: Name, slot: usize) {
        self.index.insert(self.hasher.hash_one(name), slot);
    }

    pub fn remove(&mut self, name: Name, slot: usize) {
        self.index.remove(self.hasher.hash_one(name), slot);
    }
}
