//! Brings blocks back by range reads, and verifies them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use bytes::Bytes;
use kvdock_core::{Address, TenantId};
use kvdock_proto::Checksummer;

use crate::catalogue::{Catalogue, Location};
use crate::format::{Kind, Object, Tombstones};
use crate::state::ArchiveState;
use crate::{Block, Bucket, BucketError, Job, Report};

const MAX_ASKED: usize = 16_384;
/// Blocks, and about how many bytes, between the bucket and their shards.
const MAX_UNDER_WAY: (usize, u64) = (16, 32 << 20);
const PAUSE_MS: u64 = 1000;

#[derive(Debug, Default)]
pub(crate) struct Restores {
    /// In the order of their misses, which within a chain is the order of need.
    asked: VecDeque<Address>,
    is_asked: BTreeSet<Address>,
    /// Taken from the end, once no host is asking.
    warming: Vec<Address>,
    under_way: BTreeMap<Address, u32>,
    arrived: VecDeque<(Address, Location, Bytes)>,
    not_before: u64,
}

impl Restores {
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

    /// A block that was withdrawn on its way is dropped here.
    pub fn poll(&mut self, catalogue: &Catalogue) -> Option<(Address, Block)> {
        loop {
            let (address, location, bytes) = self.arrived.pop_front()?;
            if catalogue.blocks.get(&address) == Some(&location) {
                return Some((address, (location.checksum, bytes)));
            }
            self.finish(&address);
        }
    }

    pub fn finish(&mut self, address: &Address) {
        self.under_way.remove(address);
    }

    fn next(
        &mut self,
        catalogue: &Catalogue,
        unwritten: Option<u64>,
    ) -> Option<(Address, Location)> {
        let bytes: u64 = self.under_way.values().map(|&length| u64::from(length)).sum();
        while self.under_way.len() < MAX_UNDER_WAY.0 && bytes < MAX_UNDER_WAY.1 {
            let address = self.asked.pop_front().or_else(|| self.warming.pop())?;
            self.is_asked.remove(&address);
            if let Some(&location) = catalogue.blocks.get(&address)
                && (Some(location.stamp) != unwritten && !self.under_way.contains_key(&address))
            {
                self.under_way.insert(address, location.length);
                return Some((address, location));
            }
        }
        None
    }
}

pub(crate) fn is_intact(address: &Address, (checksum, bytes): &Block) -> bool {
    let mut found = Checksummer::new(&address.key, bytes.len().try_into().unwrap_or(u32::MAX));
    found.update(bytes);
    found.finish() == *checksum
}

pub(crate) fn poll_job(shared: &Rc<RefCell<ArchiveState>>, bucket: &impl Bucket) -> Option<Job> {
    let state = &mut *shared.borrow_mut();
    if !state.is_loaded
        || state.is_flushing
        || state.owner.is_lost()
        || state.now < state.restores.not_before
    {
        return None;
    }
    let unwritten = state.sealed.as_ref().map(|pack| pack.object.stamp);
    let (address, location) = state.restores.next(&state.catalogue, unwritten)?;
    let name =
        Object::new(Kind::Pack, location.stamp, &state.config.tenants[address.tenant]).name();
    let (shared, bucket) = (shared.clone(), bucket.clone());
    Some(Box::pin(async move {
        let range = location.offset..location.offset + u64::from(location.length);
        let read = if range.is_empty() { Ok(Bytes::new()) } else { bucket.get(&name, range).await };
        shared.borrow_mut().end_restore(address, location, &name, read);
    }))
}

impl ArchiveState {
    fn end_restore(
        &mut self,
        address: Address,
        location: Location,
        name: &str,
        read: Result<Bytes, BucketError>,
    ) {
        match read {
            Ok(bytes) if is_intact(&address, &(location.checksum, bytes.clone())) => {
                return self.restores.arrived.push_back((address, location, bytes));
            }
            Err(BucketError::Other(error)) => {
                self.restores.not_before = self.now + PAUSE_MS;
                self.report(Report::Trouble(format!("cannot read {name}: {error}")));
            }
            _ if self.catalogue.blocks.get(&address) == Some(&location) => {
                let lost = Tombstones::Of([(address.identity, address.key)].into());
                self.withdraw(address.tenant, lost);
                self.report(Report::Trouble(format!("a block of {name} is missing or damaged")));
            }
            _ => {}
        }
        self.restores.finish(&address);
    }
}
