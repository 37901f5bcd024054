//! Leases and reservations: pins that outlive a request, and lapse.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use slab::Slab;

use crate::cache::dram::{BlockState, Dram, Slot};
use crate::hash_index::HashIndex;
use crate::{ShardConfig, TenantId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HoldKind {
    Lease,
    Reservation,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Hold {
    /// What the host names it by. A reservation's is its block's generation.
    pub ticket: u64,
    pub kind: HoldKind,
    pub session: u64,
    pub tenant: TenantId,
    pub slot: Slot,
    pub lapses_at: u64,
}

#[derive(Debug)]
pub(crate) struct Holds {
    table: Slab<Hold>,
    index: HashIndex,
    hasher: FixedState,
    counts: Vec<usize>,
    limit_per_tenant: usize,
}

impl Holds {
    pub fn new(config: &ShardConfig) -> Self {
        let slots = config.holds_per_tenant * config.tenants.len();
        Self {
            table: Slab::with_capacity(slots),
            index: HashIndex::new(slots),
            hasher: FixedState::with_seed(config.hash_seed),
            counts: vec![0; config.tenants.len()],
            limit_per_tenant: config.holds_per_tenant,
        }
    }

    pub fn add_tenant(&mut self) {
        self.counts.push(0);
        self.index = HashIndex::new(self.limit_per_tenant * self.counts.len());
        for (position, hold) in &self.table {
            self.index.insert(self.hasher.hash_one(hold.ticket), position);
        }
    }

    pub fn count(&self, tenant: TenantId) -> usize {
        self.counts[tenant]
    }

    pub fn has_room(&self, tenant: TenantId) -> bool {
        self.counts[tenant] < self.limit_per_tenant
    }

    pub fn any_of(&self, session: u64) -> bool {
        self.table.iter().any(|(_, hold)| hold.session == session)
    }

    pub fn tickets_where(&self, picks: impl Fn(&Hold) -> bool) -> Vec<u64> {
        self.table.iter().filter(|(_, hold)| picks(hold)).map(|(_, hold)| hold.ticket).collect()
    }

    /// Takes over a pin that the caller has on the hold's block.
    pub fn insert(&mut self, hold: Hold) {
        self.counts[hold.tenant] += 1;
        self.index.insert(self.hasher.hash_one(hold.ticket), self.table.insert(hold));
    }

    pub fn get(&self, ticket: u64) -> Option<&Hold> {
        Some(&self.table[self.position(ticket)?])
    }

    /// Ends a hold, if it is still there. An uncommitted block goes with its reservation.
    pub fn end(&mut self, ticket: u64, dram: &mut Dram) {
        if let Some(position) = self.position(ticket) {
            let hold = self.table.remove(position);
            self.index.remove(self.hasher.hash_one(ticket), position);
            self.counts[hold.tenant] -= 1;
            if dram[hold.slot].state != BlockState::Committed {
                dram.discard(hold.slot);
            }
            dram.unpin(hold.slot);
        }
    }

    /// Ends every hold that `is_over` picks.
    pub fn end_where(&mut self, dram: &mut Dram, mut is_over: impl FnMut(&Hold) -> bool) {
        // The slab fills from the front, so this stops long before its capacity.
        let (mut position, mut unseen) = (0, self.table.len());
        while unseen > 0 {
            if let Some(&hold) = self.table.get(position) {
                unseen -= 1;
                if is_over(&hold) {
                    self.end(hold.ticket, dram);
                }
            }
            position += 1;
        }
    }

    fn position(&self, ticket: u64) -> Option<usize> {
        self.index.find(self.hasher.hash_one(ticket), |at| self.table[at].ticket == ticket)
    }
}
