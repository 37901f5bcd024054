//! Picks a fixed share of all keys, and passes each use of those on to the [`Curve`](crate::Curve).

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use kvdock_proto::Item;

/// Past so many that have not been taken, uses go uncounted.
const MAX_SAMPLES: usize = 65_536;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub name: u64,
    pub length: u32,
    /// The last sampled block before it in its chain.
    pub after: Option<u64>,
    /// Whether it is a load or a store, and not a refresh.
    pub counts: bool,
    /// The session's loads and stores since its last sample, with this one.
    pub blocks: u32,
}

/// What the sampler remembers of a session.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Trail {
    last: Option<u64>,
    depth: u32,
    blocks: u32,
}

#[derive(Debug, Default)]
struct Shared {
    /// One key in two to this power is sampled.
    shift: AtomicU32,
    samples: Mutex<Vec<Sample>>,
}

/// A node's shards share one.
#[derive(Clone, Debug, Default)]
pub struct Sampler(Arc<Shared>);

impl Sampler {
    pub(crate) fn observe<'a>(
        &self,
        items: impl Iterator<Item = &'a Item>,
        counts: bool,
        trail: &mut Trail,
    ) {
        let (shift, mut samples) = (self.shift(), None);
        for &Item { key, length, depth, .. } in items {
            let name = u64::from_le_bytes(key.0.as_chunks().0[1]);
            let is_same_chain = std::mem::replace(&mut trail.depth, depth) < depth;
            trail.last = trail.last.filter(|_| is_same_chain);
            trail.blocks = trail.blocks.saturating_add(counts.into());
            if is_sampled(name, shift) {
                let (after, blocks) = (trail.last.replace(name), std::mem::take(&mut trail.blocks));
                let samples = samples.get_or_insert_with(|| self.lock());
                if samples.len() < MAX_SAMPLES {
                    samples.push(Sample { name, length, after, counts, blocks });
                }
            }
        }
    }

    /// `spare` is empty. It takes the place of the samples, so that a shard need not allocate.
    pub(crate) fn take(&self, spare: &mut Vec<Sample>) {
        spare.reserve(MAX_SAMPLES);
        std::mem::swap(&mut *self.lock(), spare);
    }

    pub(crate) fn shift(&self) -> u32 {
        self.0.shift.load(Ordering::Relaxed)
    }

    pub(crate) fn halve(&self) {
        self.0.shift.fetch_add(1, Ordering::Relaxed);
    }

    fn lock(&self) -> std::sync::MutexGuard<'_, Vec<Sample>> {
        self.0.samples.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// It goes by bits that the ghost list does not, so that the sampled names spread over that.
pub(crate) fn is_sampled(name: u64, shift: u32) -> bool {
    name.wrapping_mul(0x9e37_79b9_7f4a_7c15).leading_zeros() >= shift
}
