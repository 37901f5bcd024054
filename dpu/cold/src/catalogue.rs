//! Which pack each block is in.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use kvdock_core::{Address, Provenance, Selector, TenantId};
use kvdock_proto::{BlockKey, Checksum, SaltTag, fault_point};

use crate::Block;
use crate::format::{Listed, Name, Tombstones};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    pub stamp: u64,
    pub offset: u64,
    pub length: u32,
    pub checksum: Checksum,
    pub provenance: Provenance,
}

impl Location {
    pub fn block(&self, bytes: Bytes) -> Block {
        Block { checksum: self.checksum, provenance: self.provenance, bytes }
    }
}

/// A pack's stamp and its tenant.
pub(crate) type PackId = (u64, TenantId);

#[derive(Debug, Default)]
pub(crate) struct Catalogue {
    pub blocks: BTreeMap<Address, Location>,
    /// How many of its blocks each pack still has.
    pub packs: BTreeMap<PackId, usize>,
    /// The packs that hold the bytes of some block that they no longer have.
    pub soiled: BTreeSet<PackId>,
    /// Whether some pack may have none.
    pub has_empty_packs: bool,
    /// Blocks that have come or gone since their shards were last told.
    pub changed: VecDeque<Address>,
}

impl Catalogue {
    /// A block that is already known stays where it is. One past `pack_bytes` is left out.
    pub fn add_pack(&mut self, (stamp, tenant): PackId, listed: &[Listed], pack_bytes: u64) {
        let (mut offset, mut count) = (0, 0);
        for &Listed { name: (identity, key), length, checksum, provenance } in listed {
            let location = Location { stamp, offset, length, checksum, provenance };
            offset += u64::from(length);
            if let Entry::Vacant(place) = self.blocks.entry(Address { tenant, identity, key })
                && offset <= pack_bytes
            {
                self.changed.push_back(*place.key());
                place.insert(location);
                count += 1;
            }
        }
        self.packs.insert((stamp, tenant), count);
        self.soiled.extend((count < listed.len() || count == 0).then_some((stamp, tenant)));
        self.has_empty_packs |= count == 0;
    }

    /// Removes the tenant's blocks that the tombstones name, from packs below `stamp`.
    pub fn apply(&mut self, tenant: TenantId, tombstones: &Tombstones, stamp: u64) {
        let Tombstones::Of(names) = tombstones else {
            return self.remove_where(tenant, None, |at| at.stamp < stamp);
        };
        let mut models = BTreeSet::new();
        for &name @ (identity, key) in names {
            match Selector::named(Some(&name)) {
                None => self.remove(Address { tenant, identity, key }, stamp),
                Some(_) if fault_point!(KeepErasedPacks) => {}
                Some(Selector::CacheSalt(salt)) => {
                    self.remove_where(tenant, Some(salt), |at| at.stamp < stamp);
                }
                Some(selector) => _ = models.insert(selector),
            }
        }
        if !models.is_empty() {
            self.remove_where(tenant, None, |at| {
                at.stamp < stamp && models.contains(&Selector::Model(at.provenance.model))
            });
        }
    }

    /// Removes those that `picks` takes of the tenant's blocks, or of its blocks of one salt.
    pub fn remove_where(
        &mut self,
        tenant: TenantId,
        salt: Option<SaltTag>,
        picks: impl Fn(&Location) -> bool,
    ) {
        let [first, last] = [0, 255].map(|end| {
            let key = BlockKey([end; 32]);
            Address { tenant, identity: [end; 32], key: salt.map_or(key, |salt| salt.put_in(key)) }
        });
        let picked = self.blocks.range(first..=last).filter(|(_, at)| picks(at));
        for address in picked.map(|(address, _)| *address).collect::<Vec<_>>() {
            self.remove(address, u64::MAX);
        }
    }

    /// Takes a block out of its pack, if that is below `stamp`.
    pub fn remove(&mut self, address: Address, stamp: u64) {
        if let Entry::Occupied(found) = self.blocks.entry(address)
            && found.get().stamp < stamp
            && let pack = (found.remove().stamp, address.tenant)
            && let Some(count) = self.packs.get_mut(&pack)
        {
            self.changed.push_back(address);
            self.soiled.insert(pack);
            *count -= 1;
            self.has_empty_packs |= *count == 0;
        }
    }

    /// Where a block is, if it is in this pack.
    pub fn find_in(&self, (stamp, tenant): PackId, (identity, key): Name) -> Option<Location> {
        self.blocks.get(&Address { tenant, identity, key }).copied().filter(|at| at.stamp == stamp)
    }

    /// Empties the packs with a lower stamp, and gives the number of their blocks.
    pub fn void_below(&mut self, stamp: u64) -> usize {
        let before = self.blocks.len();
        self.remove_unless(|_, location, _| location.stamp >= stamp);
        for (&pack, count) in self.packs.range_mut(..(stamp, 0)) {
            self.soiled.insert(pack);
            (*count, self.has_empty_packs) = (0, true);
        }
        before - self.blocks.len()
    }

    /// Takes out the packs that are empty or older than `oldest`. With more than `max_blocks`,
    /// the oldest go until a sixteenth of that is free.
    pub fn trim(&mut self, oldest: u64, max_blocks: usize) -> Vec<PackId> {
        let is_over = self.blocks.len() > max_blocks;
        let has_expired = self.packs.first_key_value().is_some_and(|(pack, _)| pack.0 < oldest);
        if !(std::mem::take(&mut self.has_empty_packs) || is_over || has_expired) {
            return Vec::new();
        }
        let most = if is_over { max_blocks - max_blocks / 16 } else { max_blocks };
        let (mut left, mut gone) = (self.blocks.len(), Vec::new());
        self.packs.retain(|&pack, &mut count| {
            let stays = count > 0 && pack.0 >= oldest && left <= most;
            if !stays {
                left -= count;
                gone.push(pack);
                self.soiled.remove(&pack);
            }
            stays
        });
        if left < self.blocks.len() {
            self.remove_unless(|address, at, packs| {
                packs.contains_key(&(at.stamp, address.tenant))
            });
        }
        gone
    }

    /// Forgets every pack.
    pub fn clear(&mut self) {
        self.remove_unless(|_, _, _| false);
        self.packs.clear();
        self.soiled.clear();
    }

    fn remove_unless(
        &mut self,
        stays: impl Fn(&Address, &Location, &BTreeMap<PackId, usize>) -> bool,
    ) {
        self.blocks.retain(|address, at| {
            let stays = stays(address, at, &self.packs);
            self.changed.extend((!stays).then_some(address));
            stays
        });
    }
}
