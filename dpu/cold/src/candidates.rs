//! Blocks that are worth keeping, and wait for room in a pack.
//!
//! A block is useless without those before it in its chain. So the shallowest go first, and when
//! the bucket cannot keep up it is the tails of chains that are left out.

use std::collections::{BTreeMap, BTreeSet};

use kvdock_core::Address;

const MOST: usize = 65_536;

#[derive(Debug, Default)]
pub(crate) struct Candidates {
    /// By depth and arrival, each with its length.
    queue: BTreeMap<(u32, u64), (Address, u32)>,
    queued: BTreeSet<Address>,
    arrivals: u64,
}

impl Candidates {
    pub fn push(&mut self, address: Address, length: u32, depth: u32) {
        if self.queued.insert(address) {
            self.arrivals += 1;
            self.queue.insert((depth, self.arrivals), (address, length));
        }
        if self.queue.len() > MOST
            && let Some((_, (deepest, _))) = self.queue.pop_last()
        {
            self.queued.remove(&deepest);
        }
    }

    pub fn pop(&mut self) -> Option<(Address, u32)> {
        let (_, (address, length)) = self.queue.pop_first()?;
        self.queued.remove(&address);
        Some((address, length))
    }
}
