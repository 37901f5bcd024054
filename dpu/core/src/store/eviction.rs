//! Chooses which blocks make way for a new one.

use kvdock_proto::Status;

use super::{Account, MIN_CHARGE, Slot, Store, UNIT, units};
use crate::TenantId;

/// A block is split over several extents only once this fraction of the arena is free besides.
/// In a wholly full arena freed runs never meet, and blocks would splinter further for ever.
const SLACK_DIVISOR: u64 = 50;

/// Blocks further apart in time than this are not taken for one chain.
const CHAIN_GAP_MS: u64 = 1000;

/// The last block that a session moved. A host sends a chain in order, over many requests.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChainEnd {
    slot: Slot,
    generation: u64,
    depth: u32,
    at: u64,
}

impl Store {
    /// Unpins a block that was moved. If it continues the chain at `end`, it is to be evicted
    /// before that block, without which it is useless.
    pub fn unpin_in_chain(&mut self, slot: Slot, depth: u32, now: u64, end: &mut Option<ChainEnd>) {
        let this = ChainEnd { slot, generation: self.blocks[slot].generation, depth, at: now };
        let tenant = usize::from(self.blocks[slot].tenant);
        self.unpin(slot);
        let is_evictable = |link: ChainEnd| {
            let block = self.blocks.get(link.slot);
            block.is_some_and(|block| block.generation == link.generation && block.pins == 0)
        };
        if let Some(before) = end.replace(this)
            && (before.depth < depth && before.slot != slot && now - before.at <= CHAIN_GAP_MS)
            && (is_evictable(before) && is_evictable(this))
        {
            self.recency.move_before(tenant, slot, before.slot);
        }
    }

    /// Evicts down to a lower cap, as far as pins allow.
    pub fn set_share(&mut self, tenant: TenantId, guaranteed: u64, cap: u64) {
        let account = &mut self.accounts[tenant];
        (account.guaranteed, account.cap) = (guaranteed, cap.min(self.arena_bytes));
        while self.accounts[tenant].charged > cap
            && let Some((_, victim)) = self.recency.least(tenant, &self.policy)
        {
            self.evict(victim);
        }
    }

    /// The most that one request may set aside: three quarters of what is not pinned. Room is
    /// taken before any byte arrives, so a writer that stalls must leave some for the others.
    pub fn write_budget(&self) -> u64 {
        let unpinned = self.arena_bytes - self.accounts.iter().map(Account::pinned).sum::<u64>();
        unpinned - unpinned / 4 / MIN_CHARGE * MIN_CHARGE
    }

    /// Whether one request of `tenant` can take `bytes` now. `None` if it never can.
    pub fn has_room(&self, tenant: TenantId, bytes: u64) -> Option<bool> {
        let account = &self.accounts[tenant];
        let is_possible = bytes <= account.cap.min(self.arena_bytes / 4 * 3);
        is_possible.then(|| {
            bytes <= self.write_budget()
                && account.pinned() + bytes <= account.cap
                && bytes <= self.free_bytes() + self.reclaimable(tenant)
        })
    }

    /// Evicts until `tenant` can take `bytes`. A request that plainly cannot fit evicts nothing.
    pub(super) fn make_room(&mut self, tenant: TenantId, bytes: u64) -> Result<(), Status> {
        let account @ Account { charged, guaranteed, cap, .. } = self.accounts[tenant];
        if account.pinned() + bytes > cap {
            return Err(if cap < self.arena_bytes { Status::OverQuota } else { Status::Full });
        }
        if self.free_bytes() < bytes && self.free_bytes() + self.reclaimable(tenant) < bytes {
            return Err(Status::Full);
        }
        while self.accounts[tenant].charged + bytes > cap {
            let (_, victim) = self.recency.least(tenant, &self.policy).ok_or(Status::OverQuota)?;
            self.evict(victim);
        }
        // Within its guarantee, a tenant does not pay with its blocks for another's pins.
        let overreaches =
            |(other, a): (TenantId, &Account)| other != tenant && a.pinned() > a.guaranteed;
        let keeps_own =
            charged + bytes <= guaranteed && self.accounts.iter().enumerate().any(overreaches);
        while self.free_bytes() < bytes {
            let own = || Some(self.recency.least(tenant, &self.policy).filter(|_| !keeps_own)?.1);
            let victim = self.least_unguaranteed(tenant, bytes).or_else(own);
            self.evict(victim.ok_or(Status::Full)?);
        }
        let slack = self.arena_bytes / SLACK_DIVISOR;
        while !self.extents.has_run_of(units(bytes))
            && self.free_bytes() < bytes + slack
            && let Some(victim) = self.least_unguaranteed(tenant, bytes)
            && self.charge(self.blocks[victim].length) <= slack
        {
            self.evict(victim);
        }
        Ok(())
    }

    fn free_bytes(&self) -> u64 {
        u64::from(self.extents.free_units()) * UNIT
    }

    /// At most how many bytes `taker` could evict.
    fn reclaimable(&self, taker: TenantId) -> u64 {
        let of = |(tenant, account): (TenantId, &Account)| {
            let kept = if tenant == taker { 0 } else { account.guaranteed };
            account.evictable.min(account.charged.saturating_sub(kept))
        };
        self.accounts.iter().enumerate().map(of).sum()
    }

    /// The lowest-ranked block whose tenant keeps its guaranteed share without it.
    fn least_unguaranteed(&self, taker: TenantId, taken: u64) -> Option<Slot> {
        let candidate = |(tenant, account): (TenantId, &Account)| {
            let least = || self.recency.least(tenant, &self.policy);
            let (order, slot) = (account.evictable > 0).then(least)??;
            let gained = if tenant == taker { taken } else { 0 };
            let left = account.charged + gained - self.charge(self.blocks[slot].length);
            (left >= account.guaranteed).then_some((order, slot))
        };
        Some(self.accounts.iter().enumerate().filter_map(candidate).min()?.1)
    }

    fn evict(&mut self, slot: Slot) {
        self.account_of(slot).evictions += 1;
        self.policy.evict(self.blocks[slot].history_name(), self.blocks[slot].standing);
        self.discard(slot);
    }
}
