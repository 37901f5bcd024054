//! Which blocks hosts have retained or pinned, under which names and until when.
//!
//! Only the last tier that a load can wait for is told, since that is where a block is lost. A
//! retention is of keys, so it holds for a block that is stored later.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use kvdock_proto::{BlockKey, Item, Retained, Status, fault_point};

use super::cold::Address;
use super::dram::ghost_key;
use super::policy::Keep;
use super::tasks::SLICE;
use super::{Cache, Chain, name_in};
use crate::TenantId;
use crate::namespaces::NamespaceId;

/// A retention takes as much memory as so many of its blocks.
const OVERHEAD: usize = 8;
/// A retention ends in one turn, so it can have only so many blocks on a shard.
const MAX_BLOCKS: usize = 65_536;
/// So many of a tenant's retentions are searched for each retained block that moves.
const MOST_SEARCHED: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Id {
    name: u64,
    keep: Keep,
    identity: [u8; 32],
}

#[derive(Debug, Default)]
struct Retention {
    /// When it lapses. A pin does not, and has the time of its last renewal.
    time: u64,
    depths: BTreeMap<BlockKey, u32>,
}

#[derive(Debug, Default)]
struct Tenant {
    by_id: BTreeMap<Id, Retention>,
    /// In the order in which they make way for others.
    order: BTreeSet<(Keep, u64, Id)>,
    blocks: usize,
}

impl Tenant {
    fn size(&self) -> usize {
        self.blocks + self.by_id.len() * OVERHEAD
    }
}

#[derive(Debug)]
pub(super) struct Retentions {
    tenants: Vec<Tenant>,
    /// The sum of their sizes, and its limit.
    size: usize,
    most: usize,
}

impl Retentions {
    pub fn new(most: usize) -> Self {
        Self { tenants: Vec::new(), size: 0, most }
    }

    pub fn add_tenant(&mut self) {
        self.tenants.push(Tenant::default());
    }

    pub fn blocks(&self, tenant: TenantId) -> usize {
        self.tenants[tenant].blocks
    }
}

impl Cache {
    /// Adds the item to the retention that it names, which then lasts `ms` or, with none, is a pin.
    pub fn retain(
        &mut self,
        namespace: NamespaceId,
        item: &Item,
        ms: Option<u32>,
    ) -> Result<(), Status> {
        let address @ Address { tenant, identity, key } = self.address(namespace, item.key);
        let keep = if ms.is_some() { Keep::Retained } else { Keep::Pinned };
        let (id, time) = (Id { name: item.generation, keep, identity }, ms.unwrap_or(0));
        let known = self.retentions.tenants[tenant].by_id.get(&id);
        let is_new = known.is_none_or(|own| !own.depths.contains_key(&key));
        if is_new {
            if known.is_some_and(|own| own.depths.len() >= MAX_BLOCKS) {
                return Err(Status::TableFull);
            }
            self.make_room_to_retain(tenant, id)?;
            self.set_kept(&address, keep, true);
        }
        let own = &mut self.retentions.tenants[tenant];
        self.retentions.size -= own.size();
        let (retention, time) = (own.by_id.entry(id).or_default(), self.now + u64::from(time));
        own.order.remove(&(keep, std::mem::replace(&mut retention.time, time), id));
        own.order.insert((keep, time, id));
        retention.depths.insert(key, item.depth);
        own.blocks += usize::from(is_new);
        self.retentions.size += own.size();
        Ok(())
    }

    /// What holds a block: the pins, and then the retentions that last longest.
    pub fn retentions_of(&self, address: &Address) -> impl Iterator<Item = Retained> {
        let is_kept = match self.flash_name(address) {
            Some((flash, name)) => flash.is_kept(name),
            None => self.dram.is_kept(ghost_key(address.tenant, &address.key)),
        };
        let own = &self.retentions.tenants[address.tenant];
        let all = own.order.iter().rev().take(if is_kept { MOST_SEARCHED } else { 0 });
        all.filter(|(.., id)| id.identity == address.identity).filter_map(|&(keep, time, id)| {
            let depth = *own.by_id.get(&id)?.depths.get(&address.key)?;
            let lasts_ms = match keep {
                Keep::Pinned => 0,
                Keep::Retained => u32::try_from(time.checked_sub(self.now)?).ok()?.max(1),
            };
            Some(Retained { name: id.name, depth, lasts_ms })
        })
    }

    /// Retains a block that has moved here. It never shortens what a host has asked for since.
    pub fn retain_moved(&mut self, namespace: NamespaceId, key: BlockKey, retained: Retained) {
        let Address { tenant, identity, .. } = self.address(namespace, key);
        let id = Id { name: retained.name, keep: Keep::Retained, identity };
        let known = self.retentions.tenants[tenant].by_id.get(&id);
        let left = known.and_then(|own| own.time.checked_sub(self.now)?.try_into().ok());
        let ms = (retained.lasts_ms > 0).then(|| retained.lasts_ms.max(left.unwrap_or(0)));
        let item = Item { generation: retained.name, depth: retained.depth, ..Item::new(key) };
        // With no room for that, the block is still better here than not.
        let _ = self.retain(namespace, &item, ms);
    }

    /// Ends the tenant's retentions and pins of this name, and releases their blocks.
    pub fn release_named(&mut self, tenant: TenantId, name: u64) {
        let first = Id { name, keep: Keep::Retained, identity: [0; 32] };
        while let Some((&id, _)) = self.retentions.tenants[tenant].by_id.range(first..).next()
            && id.name == name
        {
            self.end_retention(tenant, id, false);
        }
    }

    /// Makes a block the first to be evicted, unless it is retained.
    pub fn release(&mut self, namespace: NamespaceId, item: &Item, chain: &mut Chain) {
        let (address, slot) =
            (self.address(namespace, item.key), self.dram.find(namespace, &item.key));
        let in_dram = slot.map(|slot| (slot, self.dram[slot].generation));
        let on_flash = self.flash_name(&address).map(|(_, name)| name);
        let position = chain.extend((in_dram, on_flash), item.depth, self.now);
        let flash = self.flash.as_mut().zip(on_flash);
        if flash.is_none_or(|(flash, name)| flash.release(name, position.after_on_flash(), false)) {
            slot.inspect(|&slot| self.dram.release(slot, position.after_in_dram(), false));
        }
    }

    /// After a slice of blocks, the rest wait for the next turn.
    pub(super) fn end_lapsed_retentions(&mut self) {
        let least = self.retentions.size.saturating_sub(SLICE);
        for tenant in 0..self.retentions.tenants.len() {
            while let Some(&(Keep::Retained, time, id)) =
                self.retentions.tenants[tenant].order.first()
                && (time <= self.now && self.retentions.size >= least)
            {
                self.end_retention(tenant, id, true);
            }
        }
    }

    pub fn end_all_retentions(&mut self, tenant: TenantId) {
        while let Some(&(.., id)) = self.retentions.tenants[tenant].order.first() {
            self.end_retention(tenant, id, true);
        }
    }

    /// The tenant with the most gives up the retention that would lapse first, or else its stalest
    /// pin. So no tenant can use up the table, and pins that are forgotten do not fill it for good.
    fn make_room_to_retain(&mut self, taker: TenantId, new: Id) -> Result<(), Status> {
        while self.retentions.size + OVERHEAD >= self.retentions.most
            && !fault_point!(UnboundedRetentions)
        {
            let tenants = self.retentions.tenants.iter().enumerate();
            let (tenant, own) =
                tenants.max_by_key(|(_, own)| own.size()).ok_or(Status::TableFull)?;
            let may_end = |id: &Id| tenant != taker || (*id != new && id.keep <= new.keep);
            let id = own.order.iter().take(2).map(|&(.., id)| id).find(may_end);
            self.end_retention(tenant, id.ok_or(Status::TableFull)?, true);
        }
        Ok(())
    }

    /// A retention that lapses leaves its blocks their usual turn, unless that has passed.
    fn end_retention(&mut self, tenant: TenantId, id: Id, has_lapsed: bool) {
        let own = &mut self.retentions.tenants[tenant];
        let Some(Retention { time, depths }) = own.by_id.remove(&id) else { return };
        own.order.remove(&(id.keep, time, id));
        own.blocks -= depths.len();
        self.retentions.size -= depths.len() + OVERHEAD;
        let mut blocks = Vec::from_iter(depths);
        blocks.sort_unstable_by_key(|&(_, depth)| Reverse(depth));
        for (key, _) in blocks {
            let address = Address { tenant, identity: id.identity, key };
            self.set_kept(&address, id.keep, false);
            let flash = self.flash.as_mut();
            if flash.is_none_or(|flash| flash.release(name_in(flash, &address), None, has_lapsed)) {
                self.slot_of(&address).inspect(|&slot| self.dram.release(slot, None, has_lapsed));
            }
        }
    }

    fn set_kept(&mut self, address: &Address, keep: Keep, is_kept: bool) {
        match &mut self.flash {
            Some(flash) => flash.set_kept(name_in(flash, address), keep, is_kept),
            None => self.dram.set_kept(ghost_key(address.tenant, &address.key), keep, is_kept),
        }
    }
}
