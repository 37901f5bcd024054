//! Chooses which blocks make way for a new one.

use kvdock_proto::Status;

use super::{Account, Slot, Store, UNIT, charge, units};
use crate::TenantId;

/// A block is split over several extents only once this fraction of the arena is free besides.
/// In a wholly full arena freed runs never meet, and blocks would splinter further for ever.
const SLACK_DIVISOR: u64 = 50;

impl Store {
    /// Evicts until `tenant` can take `bytes`. A request that plainly cannot fit evicts nothing.
    pub(super) fn make_room(&mut self, tenant: TenantId, bytes: u64) -> Result<(), Status> {
        let Account { charged, evictable, cap, .. } = self.accounts[tenant];
        if charged - evictable + bytes > cap {
            return Err(if cap < self.arena_bytes { Status::OverQuota } else { Status::Full });
        }
        if self.free_bytes() < bytes && self.free_bytes() + self.reclaimable(tenant) < bytes {
            return Err(Status::Full);
        }
        while self.accounts[tenant].charged + bytes > cap {
            let (victim, _) = self.recency.oldest(tenant).ok_or(Status::OverQuota)?;
            self.evict(victim);
        }
        while self.free_bytes() < bytes {
            let own = || Some(self.recency.oldest(tenant)?.0);
            let victim = self.oldest_unguaranteed(tenant, bytes).or_else(own);
            self.evict(victim.ok_or(Status::Full)?);
        }
        let slack = self.arena_bytes / SLACK_DIVISOR;
        while !self.extents.has_run_of(units(bytes))
            && self.free_bytes() < bytes + slack
            && let Some(victim) = self.oldest_unguaranteed(tenant, bytes)
            && charge(self.blocks[victim].length) <= slack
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

    /// The least recently used block whose tenant keeps its guaranteed share without it.
    fn oldest_unguaranteed(&self, taker: TenantId, taken: u64) -> Option<Slot> {
        let candidate = |(tenant, account): (TenantId, &Account)| {
            let (slot, stamp) = self.recency.oldest(tenant)?;
            let gained = if tenant == taker { taken } else { 0 };
            let left = account.charged + gained - charge(self.blocks[slot].length);
            (left >= account.guaranteed).then_some((stamp, slot))
        };
        Some(self.accounts.iter().enumerate().filter_map(candidate).min()?.1)
    }

    fn evict(&mut self, slot: Slot) {
        self.account_of(slot).evictions += 1;
        self.discard(slot);
    }
}
