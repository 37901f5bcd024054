//! The blocks that wait to be read from the bucket, and those on their way to their shards.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use kvdock_core::{Address, TenantId};

use crate::Block;
use crate::catalogue::{Catalogue, Location};

const MAX_ASKED: usize = 16_384;
/// Blocks, and about how many bytes, between the bucket and their shards.
const MAX_UNDER_WAY: (usize, u64) = (16, 32 << 20);

#[derive(Debug, Default)]
pub(crate) struct RestoreQueue {
    /// In the order of their misses, which within a chain is the order of need.
    asked: VecDeque<Address>,
    is_asked: BTreeSet<Address>,
    /// Taken from the end, once no host is asking.
    warming: Vec<Address>,
    /// Those whose pack is still being written.
    postponed: BTreeSet<Address>,
    under_way: BTreeMap<Address, u32>,
    pub arrived: VecDeque<(Address, Location, Bytes)>,
    pub not_before: u64,
}

impl RestoreQueue {
    pub fn ask(&mut self, address: &Address) {
        if self.asked.len() < MAX_ASKED && self.is_asked.insert(*address) {
            self.asked.push_back(*address);
        }
    }

    /// Plans to restore up to `bytes` of the newest blocks of these tenants.
    pub fn warm(&mut self, catalogue: &Catalogue, tenants: &[TenantId], mut bytes: u64) {
        let is_own = |(address, _): &(&Address, _)| tenants.contains(&address.tenant) && bytes > 0;
        let mut blocks: Vec<_> = catalogue.blocks.iter().filter(is_own).collect();
        blocks.sort_by_key(|(_, location)| std::cmp::Reverse(location.stamp));
        let mut fits = |(address, location): (&Address, &Location)| {
            bytes = bytes.checked_sub(u64::from(location.length).max(4096))?;
            Some(*address)
        };
        self.warming = blocks.into_iter().map_while(&mut fits).collect();
    }

    /// A block that was withdrawn on its way is dropped here. One that was repacked is read again.
    pub fn poll(&mut self, catalogue: &Catalogue) -> Option<(Address, Block)> {
        loop {
            let (address, location, bytes) = self.arrived.pop_front()?;
            if catalogue.blocks.get(&address) == Some(&location) {
                return Some((address, location.block(bytes)));
            }
            self.finish(&address);
            self.ask(&address);
        }
    }

    pub fn finish(&mut self, address: &Address) {
        self.under_way.remove(address);
    }

    /// The next block to read. It puts off the pack with the stamp `unwritten`, which is not there yet.
    pub fn next(
        &mut self,
        catalogue: &Catalogue,
        unwritten: Option<u64>,
    ) -> Option<(Address, Location)> {
        if unwritten.is_none() {
            std::mem::take(&mut self.postponed).iter().for_each(|address| self.ask(address));
        }
        let bytes: u64 = self.under_way.values().map(|&length| u64::from(length)).sum();
        while self.under_way.len() < MAX_UNDER_WAY.0 && bytes < MAX_UNDER_WAY.1 {
            let address = self.asked.pop_front().or_else(|| self.warming.pop())?;
            self.is_asked.remove(&address);
            let Some(&location) = catalogue.blocks.get(&address) else { continue };
            if Some(location.stamp) == unwritten {
                self.postponed.insert(address);
            } else if let Entry::Vacant(place) = self.under_way.entry(address) {
                place.insert(location.length);
                return Some((address, location));
            }
        }
        None
    }
}
