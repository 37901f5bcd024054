//! A tenant's view of the shard. It says nothing of other tenants.

use kvdock_proto::Message;
use kvdock_proto::counters::{Counter, Tier, Totals};

use super::Shard;
use crate::cache::dram::Account;
use crate::server::in_flight::{InFlight, Phase};
use crate::{SessionHandle, TenantId};

/// What a tenant has in a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub blocks: u64,
    pub used_bytes: u64,
    pub evictions: u64,
    /// Items that have been taken in.
    pub received: u64,
}

impl Shard {
    /// The main gauges, in constant time.
    pub fn usage(&self, tenant: TenantId) -> Usage {
        let &Account { blocks, share, evictions, .. } = self.cache.dram.account(tenant);
        Usage {
            blocks,
            used_bytes: share.held,
            evictions,
            received: self.counters[tenant][Counter::ItemsReceived],
        }
    }

    /// The tenant's gauges and counters, by name.
    pub fn stats(&self, tenant: TenantId) -> Vec<(String, u64)> {
        let (counters, flash, cold) =
            (&self.counters[tenant], self.cache.flash(), &self.cache.cold);
        let mut totals = self.gauges(tenant);
        totals += &counters.totals;
        totals += &self.cache.stats(tenant);
        if let Some(flash) = flash {
            totals += &flash.stats(tenant);
        }
        let shown = Counter::ALL.iter().filter(|counter| match counter.tier() {
            Tier::Dram => true,
            Tier::Flash => flash.is_some(),
            Tier::Cold => cold.has_cold_tier(),
        });
        let shown = shown.map(|&counter| (counter.name().into(), totals[counter]));
        shown.chain(counters.occurrences()).collect()
    }

    fn gauges(&self, tenant: TenantId) -> Totals {
        let account = self.cache.dram.account(tenant);
        let requests = |phase| {
            let all = self.requests.ids().map(|id| &self.requests[id]);
            all.filter(move |in_flight| {
                in_flight.phase == phase && in_flight.origin.tenant == tenant
            })
        };
        let pinned_bytes = |in_flight: &InFlight| -> u64 {
            let charge = |&slot| self.cache.dram.charge(self.cache.dram[slot].length);
            in_flight.pins.iter().flatten().map(charge).sum()
        };
        let sessions = self.sessions.iter().filter(|(_, session)| session.tenant == tenant);
        let moving = requests(Phase::Transferring).chain(requests(Phase::Waiting));
        let connected = sessions.clone().filter(|(_, session)| session.link.is_some());
        let mut gauges = Totals::default();
        gauges[Counter::Blocks] = account.blocks;
        gauges[Counter::BlockBytes] = account.block_bytes;
        gauges[Counter::UsedBytes] = account.share.held;
        gauges[Counter::CapacityBytes] = account.share.cap;
        gauges[Counter::GuaranteedBytes] = account.share.guaranteed;
        gauges[Counter::PinnedBytes] = account.pinned();
        gauges[Counter::QuarantinedBytes] = requests(Phase::Quarantined).map(pinned_bytes).sum();
        gauges[Counter::ItemsMoving] = moving.map(|in_flight| in_flight.items.len() as u64).sum();
        gauges[Counter::Reservations] = self.reservations.count(tenant) as u64;
        gauges[Counter::Connections] = connected.count() as u64;
        gauges[Counter::Sessions] = sessions.count() as u64;
        gauges[Counter::Namespaces] = self.cache.dram.namespaces.count(tenant) as u64;
        gauges[Counter::Evictions] = account.evictions;
        gauges
    }

    /// The answer to a session's stats query, unless the session has left that link.
    pub fn stats_reply(&self, handle: SessionHandle, id: u64) -> Option<Message<'static>> {
        let (session, _) = self.session(handle)?;
        let counters = self.stats(session.tenant);
        Some(Message::Stats { session: session.id, id, counters })
    }
}
