//! A tenant's view of the shard. It says nothing of other tenants.

use kvdock_proto::Message;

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
            received: self.counters[tenant].received,
        }
    }

    /// The tenant's gauges and counters, by name.
    pub fn stats(&self, tenant: TenantId) -> Vec<(String, u64)> {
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
        let gauges = [
            ("blocks", account.blocks),
            ("block_bytes", account.block_bytes),
            ("used_bytes", account.share.held),
            ("capacity_bytes", account.share.cap),
            ("guaranteed_bytes", account.share.guaranteed),
            ("pinned_bytes", account.pinned()),
            ("quarantined_bytes", requests(Phase::Quarantined).map(pinned_bytes).sum()),
            ("items_moving", moving.map(|in_flight| in_flight.items.len() as u64).sum()),
            ("holds", self.reservations.count(tenant) as u64),
            (
                "connections",
                sessions.clone().filter(|(_, session)| session.link.is_some()).count() as u64,
            ),
            ("sessions", sessions.count() as u64),
            ("namespaces", self.cache.dram.namespaces.count(tenant) as u64),
            ("evictions", account.evictions),
        ];
        let counters = &self.counters[tenant];
        let hits = [
            ("flash_lookup_hits", counters.flash_lookups),
            ("flash_get_hits", counters.flash_gets),
        ];
        let flash = self
            .cache
            .flash()
            .into_iter()
            .flat_map(|flash| flash.stats(tenant).into_iter().chain(hits));
        let gauges = gauges.into_iter().chain(flash).chain(self.cache.cold.stats(tenant));
        let gauges = gauges.map(|(name, value)| (name.into(), value));
        gauges.chain(self.counters[tenant].list()).collect()
    }

    /// The answer to a session's stats query, unless the session has left that link.
    pub fn stats_reply(&self, handle: SessionHandle, id: u64) -> Option<Message<'static>> {
        let (session, _) = self.session(handle)?;
        let counters = self.stats(session.tenant);
        Some(Message::Stats { session: session.id, id, counters })
    }
}
