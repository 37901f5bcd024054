//! Each tenant's evictable blocks, in lists that have the least recently used first.
//!
//! There is a list for each count of reuses. A released block leaves its list for one that is
//! emptied first. A retained block is *parked* once its turn comes, in a list that is emptied last.

use kvdock_proto::fault_point;

use super::{AccessRecord, CLASSES, Keep, Policy};
use crate::{NONE, TenantId, narrow};

/// An array of zeroes costs no memory until it is written to, which a struct's would.
type Node = [u32; 4];
const OLDER: usize = 0;
const NEWER: usize = 1;
const TICK: usize = 2;
/// The reuses, and above their byte the list.
const PLACE: usize = 3;

const RELEASED: usize = CLASSES;
/// One for each kind of [`Keep`].
const PARKED: usize = RELEASED + 1;
const LISTS: usize = PARKED + 2;

#[derive(Clone, Copy, Debug)]
struct Ends {
    oldest: u32,
    newest: u32,
}

#[derive(Clone, Copy, Debug)]
struct Lists {
    ends: [Ends; LISTS],
    blocks: u32,
    parked: u32,
}

const EMPTY: Lists =
    Lists { ends: [Ends { oldest: NONE, newest: NONE }; LISTS], blocks: 0, parked: 0 };

/// A rank and the reuses. The lowest goes first.
pub(crate) type Order = (i64, u8);

#[derive(Debug)]
pub(crate) struct Recency {
    nodes: Vec<Node>,
    lists: Vec<Lists>,
}

impl Recency {
    pub const BYTES_PER_SLOT: u64 = size_of::<Node>() as u64;

    pub fn new(slots: usize) -> Self {
        Self { nodes: vec![[0; 4]; slots], lists: Vec::new() }
    }

    /// The slot that the tenant should lose first. Parked blocks make way only for the tenant's own
    /// others, and only while they are at most half of its blocks.
    pub fn least(&self, tenant: TenantId, policy: &Policy) -> Option<(Order, usize)> {
        let Lists { ends, blocks, parked } = self.lists.get(tenant)?;
        let oldest = |list: &Ends| {
            let slot = Some(list.oldest).filter(|&slot| slot != NONE)? as usize;
            let access_record = self.access_record(slot);
            Some(((policy.rank(access_record), access_record.reuses), slot))
        };
        if let Some((_, slot)) = oldest(&ends[RELEASED]) {
            Some(((i64::MIN, 0), slot))
        } else if *parked > blocks / 2 && !fault_point!(RetainForEver) {
            ends[PARKED..].iter().find_map(oldest)
        } else {
            ends[..CLASSES].iter().filter_map(oldest).min()
        }
    }

    #[allow(clippy::cast_possible_truncation)] // The reuses are the lowest byte.
    pub fn access_record(&self, slot: usize) -> AccessRecord {
        AccessRecord { tick: self.nodes[slot][TICK], reuses: self.nodes[slot][PLACE] as u8 }
    }

    /// Whether these are two slots of one class, so that neither is released or parked.
    pub fn are_peers(&self, slot: usize, other: usize) -> bool {
        slot != other && self.list_of(slot) < CLASSES && self.list_of(slot) == self.list_of(other)
    }

    /// Notes the access record of a slot that is in no list yet.
    pub fn set_access_record(&mut self, slot: usize, access_record: AccessRecord) {
        self.nodes[slot] = [NONE, NONE, access_record.tick, access_record.reuses.into()];
    }

    /// Lists a slot as the most recent of its class, or so that it goes just `before` another slot
    /// of the tenant's, if that is of the same class.
    pub fn insert(
        &mut self,
        tenant: TenantId,
        slot: usize,
        access_record: AccessRecord,
        before: Option<usize>,
    ) {
        self.lists.resize(self.lists.len().max(tenant + 1), EMPTY);
        self.link((tenant, access_record.reuses.into()), slot, access_record, before);
    }

    pub fn remove(&mut self, tenant: TenantId, slot: usize) {
        let ([older, newer, ..], list) = (self.nodes[slot], self.list_of(slot));
        let Lists { ends, blocks, parked } = &mut self.lists[tenant];
        (*blocks, *parked) = (*blocks - 1, *parked - u32::from(list >= PARKED));
        match self.nodes.get_mut(older as usize) {
            Some(node) => node[NEWER] = newer,
            None => ends[list].oldest = newer,
        }
        match self.nodes.get_mut(newer as usize) {
            Some(node) => node[OLDER] = older,
            None => ends[list].newest = older,
        }
    }

    /// For a slot whose turn has come. True if it stays, because it is kept and has not been parked
    /// as such before.
    #[inline]
    pub fn park(&mut self, tenant: TenantId, slot: usize, keep: Option<Keep>) -> bool {
        let list = keep.map(|keep| PARKED + keep as usize).filter(|&to| to > self.list_of(slot));
        list.map(|list| self.move_to((tenant, list), slot, None)).is_some()
    }

    /// Has a slot go after those that were released earlier, but `before` that one.
    pub fn release(
        &mut self,
        tenant: TenantId,
        slot: usize,
        before: Option<usize>,
        only_if_parked: bool,
    ) {
        if !only_if_parked || self.list_of(slot) >= PARKED {
            self.move_to((tenant, RELEASED), slot, before.filter(|&other| other != slot));
        }
    }

    fn move_to(&mut self, list: (TenantId, usize), slot: usize, before: Option<usize>) {
        self.remove(list.0, slot);
        self.link(list, slot, self.access_record(slot), before);
    }

    #[inline]
    fn link(
        &mut self,
        (tenant, list): (TenantId, usize),
        slot: usize,
        AccessRecord { tick, reuses }: AccessRecord,
        before: Option<usize>,
    ) {
        let before = before.filter(|&other| self.list_of(other) == list);
        let Lists { ends, blocks, parked } = &mut self.lists[tenant];
        (*blocks, *parked) = (*blocks + 1, *parked + u32::from(list >= PARKED));
        let older = match before {
            Some(other) => std::mem::replace(&mut self.nodes[other][OLDER], narrow(slot)),
            None => std::mem::replace(&mut ends[list].newest, narrow(slot)),
        };
        match self.nodes.get_mut(older as usize) {
            Some(node) => node[NEWER] = narrow(slot),
            None => ends[list].oldest = narrow(slot),
        }
        let place = narrow(list) << u8::BITS | u32::from(reuses);
        self.nodes[slot] = [older, before.map_or(NONE, narrow), tick, place];
    }

    fn list_of(&self, slot: usize) -> usize {
        (self.nodes[slot][PLACE] >> u8::BITS) as usize
    }
}
