//! Each tenant's evictable blocks: one list for each count of reuses, least recently used first.

use super::{AccessRecord, CLASSES, Policy};
use crate::{NONE, TenantId, narrow};

/// An array of zeroes costs no memory until it is written to, which a struct's would.
type Node = [u32; 4];
const OLDER: usize = 0;
const NEWER: usize = 1;
const TICK: usize = 2;
const REUSES: usize = 3;

#[derive(Clone, Copy, Debug)]
struct Ends {
    oldest: u32,
    newest: u32,
}

const EMPTY: [Ends; CLASSES] = [Ends { oldest: NONE, newest: NONE }; CLASSES];

/// A rank and the reuses. The lowest goes first.
pub(crate) type Order = (i64, u8);

#[derive(Debug)]
pub(crate) struct Recency {
    nodes: Vec<Node>,
    lists: Vec<[Ends; CLASSES]>,
}

impl Recency {
    pub const BYTES_PER_SLOT: u64 = size_of::<Node>() as u64;

    pub fn new(slots: usize) -> Self {
        Self { nodes: vec![[0; 4]; slots], lists: Vec::new() }
    }

    /// The slot that the tenant should lose first.
    pub fn least(&self, tenant: TenantId, policy: &Policy) -> Option<(Order, usize)> {
        let oldest = self.lists.get(tenant)?.iter().filter(|list| list.oldest != NONE);
        let rank = |list: &Ends| {
            let access_record = self.access_record(list.oldest as usize);
            ((policy.rank(access_record), access_record.reuses), list.oldest as usize)
        };
        oldest.map(rank).min()
    }

    #[allow(clippy::cast_possible_truncation)] // It was a byte when it went in.
    pub fn access_record(&self, slot: usize) -> AccessRecord {
        AccessRecord { tick: self.nodes[slot][TICK], reuses: self.nodes[slot][REUSES] as u8 }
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
        let before =
            before.filter(|&other| self.access_record(other).reuses == access_record.reuses);
        self.lists.resize(self.lists.len().max(tenant + 1), EMPTY);
        let list = &mut self.lists[tenant][usize::from(access_record.reuses)];
        let older = match before {
            Some(other) => std::mem::replace(&mut self.nodes[other][OLDER], narrow(slot)),
            None => std::mem::replace(&mut list.newest, narrow(slot)),
        };
        match self.nodes.get_mut(older as usize) {
            Some(node) => node[NEWER] = narrow(slot),
            None => list.oldest = narrow(slot),
        }
        self.nodes[slot] =
            [older, before.map_or(NONE, narrow), access_record.tick, access_record.reuses.into()];
    }

    pub fn remove(&mut self, tenant: TenantId, slot: usize) {
        let [older, newer, _, reuses] = self.nodes[slot];
        let list = &mut self.lists[tenant][reuses as usize];
        match self.nodes.get_mut(older as usize) {
            Some(node) => node[NEWER] = newer,
            None => list.oldest = newer,
        }
        match self.nodes.get_mut(newer as usize) {
            Some(node) => node[OLDER] = older,
            None => list.newest = older,
        }
    }
}
