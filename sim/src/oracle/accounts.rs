//! Tenants' shares, the node's limits, and its counters.

use std::collections::BTreeMap;

use kvdock_core::{Shard, Usage};

use super::{Oracle, promise};
use crate::record::{Mark, Record};
use crate::world::Context;

const MARKED: [(&str, Mark); 8] = [
    ("quarantined_bytes", Mark::Quarantined),
    ("lapsed_holds", Mark::LapsedHold),
    ("flash_rewritten_bytes", Mark::FlashRewrite),
    ("flash_evictions", Mark::FlashEviction),
    ("flash_skipped", Mark::FlashSkip),
    ("flash_bad_records", Mark::FlashBadRecord),
    ("flash_failed_logs", Mark::FlashFailure),
    ("cold_restored", Mark::ColdRestore),
];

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
        let (limits, mut sessions) = (&self.plan.shard, 0);
        for (tenant, &received) in self.received[usize::from(number)].iter().enumerate() {
            let stats: BTreeMap<String, u64> = shard.stats(tenant).into_iter().collect();
            let is_outcome = |name: &str| name.contains('.') && !name.starts_with("closed.");
            let outcomes: u64 =
                stats.iter().filter(|(name, _)| is_outcome(name)).map(|s| s.1).sum();
            let counted = outcomes + stats["items_replayed"] + stats["items_moving"];
            let adds_up = counted == received && stats["items_received"] == received;
            promise!("faults_add_up", adds_up, "{received} items came in: {stats:?}");
            let held = ["pinned_bytes", "quarantined_bytes", "items_moving", "holds"];
            let leaks = is_at_rest && held.iter().any(|&name| stats[name] > 0);
            promise!("faults_add_up", !leaks, "something is held at rest: {stats:?}");
            let fits = stats["holds"] <= limits.reservations_per_tenant as u64
                && limits.tenants[tenant]
                    .connections
                    .is_none_or(|most| stats["connections"] <= most);
            sessions += stats["sessions"];
            promise!("bounded", fits && sessions <= limits.max_sessions as u64, "{stats:?}");
            for (name, mark) in MARKED {
                if stats.get(name).is_some_and(|&count| count > 0) {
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
