//! Each tenant's evictable blocks, least recently used first.

use crate::{NONE, TenantId, narrow};

#[derive(Clone, Copy, Debug)]
struct Node {
    older: u32,
    newer: u32,
    /// Orders blocks across tenants.
    stamp: u64,
}

#[derive(Clone, Copy, Debug)]
struct Ends {
    oldest: u32,
    newest: u32,
}

#[derive(Debug)]
pub(crate) struct Recency {
    nodes: Vec<Node>,
    lists: Vec<Ends>,
    uses: u64,
}

impl Recency {
    pub const BYTES_PER_SLOT: u64 = size_of::<Node>() as u64;

    pub fn new(slots: usize, tenants: usize) -> Self {
        let lists = vec![Ends { oldest: NONE, newest: NONE }; tenants];
        Self { nodes: Vec::with_capacity(slots), lists, uses: 0 }
    }

    /// The tenant's least recently used slot, and its stamp.
    pub fn oldest(&self, tenant: TenantId) -> Option<(usize, u64)> {
        let slot = self.lists[tenant].oldest as usize;
        Some((slot, self.nodes.get(slot)?.stamp))
    }

    pub fn push(&mut self, tenant: TenantId, slot: usize) {
        self.uses += 1;
        let list = &mut self.lists[tenant];
        let node = Node { older: list.newest, newer: NONE, stamp: self.uses };
        if self.nodes.len() <= slot {
            self.nodes.resize(slot + 1, node);
        }
        self.nodes[slot] = node;
        match self.nodes.get_mut(list.newest as usize) {
            Some(older) => older.newer = narrow(slot),
            None => list.oldest = narrow(slot),
        }
        list.newest = narrow(slot);
    }

    /// Moves `slot` to just before `other` in the order of eviction.
    pub fn move_before(&mut self, tenant: TenantId, slot: usize, other: usize) {
        self.remove(tenant, slot);
        let node = Node { newer: narrow(other), ..self.nodes[other] };
        self.nodes[slot] = node;
        self.nodes[other].older = narrow(slot);
        match self.nodes.get_mut(node.older as usize) {
            Some(older) => older.newer = narrow(slot),
            None => self.lists[tenant].oldest = narrow(slot),
        }
    }

    pub fn remove(&mut self, tenant: TenantId, slot: usize) {
        let Node { older, newer, .. } = self.nodes[slot];
        match self.nodes.get_mut(older as usize) {
            Some(node) => node.newer = newer,
            None => self.lists[tenant].oldest = newer,
        }
        match self.nodes.get_mut(newer as usize) {
            Some(node) => node.older = older,
            None => self.lists[tenant].newest = older,
        }
    }
}
