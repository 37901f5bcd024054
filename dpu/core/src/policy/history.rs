//! Remembers how evicted blocks were used, in a table of fixed size that forgets the oldest.

use super::Standing;

const WAYS: usize = 4;
const REUSE_BITS: u32 = 3;

/// An epoch, and a tag above the reuses. All zeroes is an empty place.
type Place = [u32; 2];

#[derive(Debug)]
pub(super) struct History {
    buckets: Vec<[Place; WAYS]>,
}

impl History {
    pub const BYTES_PER_BLOCK: u64 = size_of::<Place>() as u64;

    pub fn new(blocks: usize) -> Self {
        Self { buckets: vec![[[0; 2]; WAYS]; (blocks / WAYS).max(1)] }
    }

    pub fn insert(&mut self, name: u64, standing: Standing, now: u32) {
        let (bucket, tag) = self.locate(name);
        let staleness = |place: &&mut Place| (place[1] == 0, now.wrapping_sub(place[0]));
        if let Some(place) = self.buckets[bucket].iter_mut().max_by_key(staleness) {
            *place = [standing.epoch, tag << REUSE_BITS | u32::from(standing.reuses)];
        }
    }

    pub fn contains(&self, name: u64) -> bool {
        let (bucket, tag) = self.locate(name);
        self.buckets[bucket].iter().any(|place| place[1] >> REUSE_BITS == tag)
    }

    pub fn take(&mut self, name: u64) -> Option<Standing> {
        let (bucket, tag) = self.locate(name);
        let place = self.buckets[bucket].iter_mut().find(|place| place[1] >> REUSE_BITS == tag)?;
        let [epoch, tagged] = std::mem::take(place);
        Some(Standing { epoch, reuses: (tagged % (1 << REUSE_BITS)) as u8 })
    }

    #[allow(clippy::cast_possible_truncation)] // Each half of the name has its own use.
    fn locate(&self, name: u64) -> (usize, u32) {
        let bucket = ((name >> 32) * self.buckets.len() as u64) >> 32;
        (bucket as usize, (name as u32 >> REUSE_BITS).max(1))
    }
}
