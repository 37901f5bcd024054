//! Chooses which blocks make way for a new one.

use kvdock_proto::Status;
use kvdock_proto::fault_point;

use super::{Account, Dram, MIN_CHARGE, Slot, UNIT, units};
use crate::TenantId;
use crate::cache::policy::{Candidate, Keep, Share, pick_victim};

/// A block is split over several extents only once this fraction of the arena is free besides.
/// In a wholly full arena freed runs never meet, and blocks would splinter further for ever.
const SLACK_DIVISOR: u64 = 50;

impl Dram {
    pub(in crate::cache) fn set_share(&mut self, tenant: TenantId, guaranteed: u64, cap: u64) {
        let share = &mut self.accounts[tenant].share;
        (share.guaranteed, share.cap) = (guaranteed, cap.min(self.arena_bytes));
    }

    pub(in crate::cache) fn set_active(&mut self, tenant: TenantId, is_active: bool) {
        self.accounts[tenant].share.is_active = is_active;
    }

    pub(in crate::cache) fn is_kept(&self, name: u64) -> bool {
        self.policy.kept(name).is_some()
    }

    pub(in crate::cache) fn set_kept(&mut self, name: u64, keep: Keep, is_kept: bool) {
        self.policy.set_kept(name, keep, is_kept);
    }

    /// As [`Recency::release`](crate::cache::policy::Recency::release), unless it is in use or retained.
    pub(in crate::cache) fn release(
        &mut self,
        slot: Slot,
        after: Option<(Slot, u64)>,
        only_if_parked: bool,
    ) {
        let (block, tenant) = (&self.blocks[slot], self.blocks[slot].tenant.into());
        if block.pins == 0 && self.policy.kept(block.ghost_key()).is_none() {
            self.recency.release(tenant, slot, self.listed(after, tenant), only_if_parked);
        }
    }

    /// Evicts up to `most` blocks of a tenant that is above its cap, as far as pins allow. False if
    /// there are more.
    pub(in crate::cache) fn trim(&mut self, tenant: TenantId, most: usize) -> bool {
        (0..most).any(|_| {
            let Share { held, cap, .. } = self.accounts[tenant].share;
            let victim = self.least(tenant).filter(|_| held > cap);
            victim.map(|victim| self.evict(victim.slot)).is_none()
        })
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
        let is_possible = bytes <= account.share.cap.min(self.arena_bytes / 4 * 3);
        is_possible.then(|| {
            bytes <= self.write_budget()
                && account.pinned() + bytes <= account.share.cap
                && bytes <= self.free_bytes() + self.reclaimable(tenant)
        })
    }

    /// Evicts until `tenant` can take `bytes`. A request that plainly cannot fit evicts nothing.
    pub(super) fn make_room(&mut self, tenant: TenantId, bytes: u64) -> Result<(), Status> {
        let account @ Account { share: Share { held, guaranteed, cap, .. }, .. } =
            self.accounts[tenant];
        if account.pinned() + bytes > cap {
            return Err(if cap < self.arena_bytes { Status::OverQuota } else { Status::Full });
        }
        if self.free_bytes() < bytes && self.free_bytes() + self.reclaimable(tenant) < bytes {
            return Err(Status::Full);
        }
        // One that is still being trimmed to a lower cap only must not grow.
        while self.accounts[tenant].share.held + bytes > cap.max(held) && !fault_point!(IgnoreCap) {
            self.evict(self.least(tenant).ok_or(Status::OverQuota)?.slot);
        }
        // Within its guarantee, a tenant does not pay with its blocks for another's pins.
        let overreaches =
            |(other, a): (TenantId, &Account)| other != tenant && a.pinned() > a.share.guaranteed;
        let keeps_own =
            held + bytes <= guaranteed && self.accounts.iter().enumerate().any(overreaches);
        while self.free_bytes() < bytes {
            let own = || Some(self.least(tenant).filter(|_| !keeps_own)?.slot);
            let victim = self.victim(tenant, bytes).or_else(own);
            self.evict(victim.ok_or(Status::Full)?);
        }
        let slack = self.arena_bytes / SLACK_DIVISOR;
        while !self.extents.has_run_of(units(bytes))
            && self.free_bytes() < bytes + slack
            && let Some(victim) = self.victim(tenant, bytes)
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
            let kept = if tenant == taker { 0 } else { account.share.guaranteed };
            account.evictable.min(account.share.held.saturating_sub(kept))
        };
        self.accounts.iter().enumerate().map(of).sum()
    }

    fn victim(&self, taker: TenantId, taken: u64) -> Option<Slot> {
        let shares = self.accounts.iter().map(|account| &account.share);
        pick_victim(shares, self.arena_bytes, (taker, taken), |tenant| self.least(tenant))
    }

    fn least(&self, tenant: TenantId) -> Option<Candidate> {
        let (order, slot) = self.recency.least(tenant, &self.policy)?;
        Some(Candidate { order, slot, bytes: self.charge(self.blocks[slot].length) })
    }

    /// A retained block is parked instead, so the caller looks again at what is free.
    fn evict(&mut self, slot: Slot) {
        let block = &self.blocks[slot];
        if self.recency.park(block.tenant.into(), slot, self.policy.kept(block.ghost_key())) {
            return;
        }
        self.account_of(slot).evictions += 1;
        self.policy.note_evicted(self.blocks[slot].ghost_key(), self.blocks[slot].access_record);
        self.discard(slot);
    }
}
