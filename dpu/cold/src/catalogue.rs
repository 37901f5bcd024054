//! Which pack each block is in.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use kvdock_core::{Address, TenantId};
use kvdock_proto::{BlockKey, Checksum};

use crate::format::{Listed, Tombstones};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    pub stamp: u64,
    pub offset: u64,
    pub length: u32,
    pub checksum: Checksum,
}

/// A pack's stamp and its tenant.
pub(crate) type PackId = (u64, TenantId);

#[derive(Debug, Default)]
pub(crate) struct Catalogue {
    pub blocks: BTreeMap<Address, Location>,
    /// How many of its blocks each pack still has.
    pub packs: BTreeMap<PackId, usize>,
    /// Whether some pack may have none.
    pub has_empty_packs: bool,
    /// Blocks that have come or gone since their shards were last told.
    pub changed: VecDeque<Address>,
}

impl Catalogue {
    /// A block that is already known stays where it is. One past `pack_bytes` is left out.
    pub fn add_pack(&mut self, (stamp, tenant): PackId, listed: &[Listed], pack_bytes: u64) {
        let (mut offset, mut count) = (0, 0);
        for &Listed { name: (identity, key), length, checksum } in listed {
            let location = Location { stamp, offset, length, checksum };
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
        self.has_empty_packs |= count == 0;
    }

    /// Removes the tenant's blocks that the tombstones name, from packs below `stamp`.
    pub fn apply(&mut self, tenant: TenantId, tombstones: &Tombstones, stamp: u64) {
        let address = |(identity, key)| Address { tenant, identity, key };
        let named: Vec<Address> = match tombstones {
            Tombstones::Of(names) => names.iter().copied().map(address).collect(),
            Tombstones::All => {
                let [first, last] = [0, 255].map(|end| address(([end; 32], BlockKey([end; 32]))));
                self.blocks.range(first..=last).map(|(address, _)| *address).collect()
            }
        };
        for address in named {
            if let Entry::Occupied(found) = self.blocks.entry(address)
                && found.get().stamp < stamp
                && let Some(count) = self.packs.get_mut(&(found.remove().stamp, tenant))
            {
                self.changed.push_back(address);
                *count -= 1;
                self.has_empty_packs |= *count == 0;
            }
        }
    }

    /// Empties the packs with a lower stamp, and gives the number of their blocks.
    pub fn void_below(&mut self, stamp: u64) -> usize {
        let before = self.blocks.len();
        self.remove_unless(|_, location, _| location.stamp >= stamp);
        for (_, count) in self.packs.range_mut(..(stamp, 0)) {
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
