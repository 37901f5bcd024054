//! Remembers how the most recently evicted blocks were used.
//!
//! It forgets in the very order of eviction. A table that forgot at random would give a chain's
//! tail more credit than its head, and the head's eviction would then void it.

use super::AccessRecord;
use crate::narrow;

const REUSE_BITS: u32 = 3;
const GHOSTS_PER_BUCKET: usize = 2;

/// An array of zeroes costs no memory until it is written to.
type Ghost = [u32; 3];
const TICK: usize = 0;
/// Part of the name, above the reuses. Zero once it has been taken.
const TAG: usize = 1;
/// The bucket's next older ghost, plus one.
const OLDER: usize = 2;

#[derive(Debug)]
pub(super) struct GhostList {
    ring: Vec<Ghost>,
    next: usize,
    /// Each one's newest ghost, plus one. A ghost is never unlinked: a search ends where it meets
    /// one that has been written over, since that is newer than the last.
    buckets: Vec<u32>,
}

impl GhostList {
    pub const BYTES_PER_BLOCK: u64 =
        (size_of::<Ghost>() + size_of::<u32>() / GHOSTS_PER_BUCKET) as u64;

    pub fn new(blocks: usize) -> Self {
        let buckets = vec![0; (blocks / GHOSTS_PER_BUCKET).max(1)];
        Self { ring: vec![[0; 3]; blocks.max(1)], next: 0, buckets }
    }

    pub fn insert(&mut self, name: u64, access_record: AccessRecord) {
        let (bucket, tag) = self.locate(name);
        let older = std::mem::replace(&mut self.buckets[bucket], narrow(self.next + 1));
        self.ring[self.next] =
            [access_record.tick, tag << REUSE_BITS | u32::from(access_record.reuses), older];
        self.next = (self.next + 1) % self.ring.len();
    }

    pub fn contains(&self, name: u64) -> bool {
        self.find(name).is_some()
    }

    pub fn take(&mut self, name: u64) -> Option<AccessRecord> {
        let found = self.find(name)?;
        let ghost = &mut self.ring[found];
        let reuses = (std::mem::take(&mut ghost[TAG]) % (1 << REUSE_BITS)) as u8;
        Some(AccessRecord { tick: ghost[TICK], reuses })
    }

    fn find(&self, name: u64) -> Option<usize> {
        let (bucket, tag) = self.locate(name);
        let age = |ghost: usize| (self.next + self.ring.len() - 1 - ghost) % self.ring.len();
        let linked = |link: u32| Some(link.checked_sub(1)? as usize);
        let older = |&ghost: &usize| {
            linked(self.ring[ghost][OLDER]).filter(|&older| age(older) > age(ghost))
        };
        std::iter::successors(linked(self.buckets[bucket]), older)
            .find(|&ghost| self.ring[ghost][TAG] >> REUSE_BITS == tag)
    }

    #[allow(clippy::cast_possible_truncation)] // Each half of the name has its own use.
    fn locate(&self, name: u64) -> (usize, u32) {
        let bucket = ((name >> 32) * self.buckets.len() as u64) >> 32;
        (bucket as usize, (name as u32 >> REUSE_BITS).max(1))
    }
}
