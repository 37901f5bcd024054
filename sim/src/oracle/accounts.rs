//! Tenants' shares, the node's limits, and its counters.

use std::collections::BTreeMap;

use kvdock_core::{Shard, Usage};
use kvdock_proto::Op;
use kvdock_proto::counters::{Counter, Snapshot};

use super::{Oracle, promise};
use crate::record::{Mark, Record};
use crate::world::Context;

const MARKED: [(Counter, Mark); 10] = [
    (Counter::QuarantinedBytes, Mark::Quarantined),
    (Counter::LapsedReservations, Mark::LapsedReservation),
    (Counter::FlashRewrittenBytes, Mark::FlashRewrite),
    (Counter::FlashEvictions, Mark::FlashEviction),
    (Counter::FlashSkipped, Mark::FlashSkip),
    (Counter::FlashBadRecords, Mark::FlashBadRecord),
    (Counter::FlashFailedLogs, Mark::FlashFailure),
    (Counter::Erased, Mark::Erased),
    (Counter::FlashErased, Mark::FlashErased),
    (Counter::ColdRestored, Mark::ColdRestore),
];

/// These are zero once no host is at work.
const HELD: [Counter; 4] =
    [Counter::PinnedBytes, Counter::QuarantinedBytes, Counter::ItemsMoving, Counter::Reservations];

impl Oracle {
    pub fn usage(&self, shard: &Shard) -> Vec<Usage> {
        (0..self.plan.shard.tenants.len()).map(|tenant| shard.usage(tenant)).collect()
    }

    /// With `is_at_rest`, also that nothing is held.
    pub fn check_counters(
        &self,
        number: u16,
        shard: &Shard,
        is_at_rest: bool,
        record: &mut Record,
    ) {
        let (limits, mut sessions, mut retained) = (&self.plan.shard, 0, 0);
        for (tenant, &received) in self.received[usize::from(number)].iter().enumerate() {
            let pairs: BTreeMap<String, u64> = shard.stats(tenant).into_iter().collect();
            let stats = Snapshot(&pairs);
            let outcomes = Op::ALL.iter().flat_map(|&op| stats.outcomes(op));
            let outcomes: u64 = outcomes.map(|(_, count)| count).sum();
            let counted =
                outcomes + stats.count(Counter::ItemsRepeated) + stats.count(Counter::ItemsMoving);
            let adds_up = counted == received && stats.count(Counter::ItemsReceived) == received;
            promise!("faults_add_up", adds_up, "{received} items came in: {stats:?}");
            let leaks = is_at_rest && HELD.iter().any(|&held| stats.count(held) > 0);
            promise!("faults_add_up", !leaks, "something is held at rest: {stats:?}");
            let fits = stats.count(Counter::Reservations) <= limits.reservations_per_tenant as u64
                && limits.tenants[tenant]
                    .connections
                    .is_none_or(|most| stats.count(Counter::Connections) <= most);
            retained += stats.count(Counter::RetainedBlocks);
            let fits = fits && retained <= limits.retained_blocks as u64;
            sessions += stats.count(Counter::Sessions);
            promise!("bounded", fits && sessions <= limits.max_sessions as u64, "{stats:?}");
            for (counter, mark) in MARKED {
                if stats.count(counter) > 0 {
                    record.mark(mark);
                }
            }
        }
    }
}

impl Context {
    /// Compares a shard with how it was `before` it acted for `actor`.
    pub fn check_usage(&mut self, before: &[Usage], shard: &Shard, actor: usize) {
        let (limits, mut total) = (&self.oracle.plan.shard, 0);
        for (tenant, (before, share)) in before.iter().zip(&limits.tenants).enumerate() {
            let after = shard.usage(tenant);
            total += after.used_bytes;
            let fits = after.used_bytes <= share.cap && total <= limits.memory.arena_bytes();
            promise!("bounded", fits, "tenant {tenant} holds {after:?}");
            let evicted = after.evictions - before.evictions;
            if tenant != actor {
                let is_untouched = after.blocks + evicted == before.blocks;
                let keeps_share = evicted == 0 || after.used_bytes >= share.guaranteed;
                promise!(
                    "tenant_scope",
                    is_untouched && keeps_share,
                    "{before:?} became {after:?}"
                );
            }
            if evicted > 0 {
                self.record.mark(if tenant == actor {
                    Mark::Evicted
                } else {
                    Mark::EvictedByOther
                });
            }
        }
    }
}
