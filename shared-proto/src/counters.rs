//! A tenant's counters: their names on the wire, and the Prometheus metrics that show them.
//!
//! To add one, add a row to the table below. Then count it in the [`Totals`] of the shard or of a
//! tier, or, if it is a gauge, set it in their `stats` method. Everything else follows the table.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Index, IndexMut};

use crate::{Op, RefusalCode, Status};

macro_rules! counters {
    ($($variant:ident: $tier:ident, $name:literal, $metric:expr, $help:literal;)*) => {
        /// A counter or gauge that is one number for each tenant.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $(#[doc = $help] $variant,)*
        }

        impl Counter {
            /// Every counter, in the order that a node sends them.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name on the wire and in JSON.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// A node without this tier leaves the counter out.
            pub fn tier(self) -> Tier {
                match self { $(Self::$variant => Tier::$tier,)* }
            }

            /// How `/metrics` shows it.
            pub fn metric(self) -> Metric {
                use Metric::*;
                match self { $(Self::$variant => $metric,)* }
            }

            /// What it counts.
            pub fn help(self) -> &'static str {
                match self { $(Self::$variant => $help,)* }
            }
        }
    };
}

counters! {
    Blocks: Dram, "blocks", ByTier("blocks"), "Blocks held.";
    BlockBytes: Dram, "block_bytes", Unlisted, "The lengths of the blocks in memory.";
    UsedBytes: Dram, "used_bytes", ByTier("used_bytes"), "Bytes in use.";
    CapacityBytes: Dram, "capacity_bytes", ByTenant("tenant_cap_bytes"), "The most memory that the tenant can use.";
    GuaranteedBytes: Dram, "guaranteed_bytes", ByTenant("tenant_guaranteed_bytes"), "Memory that other tenants cannot take.";
    PinnedBytes: Dram, "pinned_bytes", ByTenant("pinned_bytes"), "Memory that transfers and reservations hold.";
    QuarantinedBytes: Dram, "quarantined_bytes", ByTenant("quarantined_bytes"), "Memory of transfers whose end is unknown.";
    ItemsMoving: Dram, "items_moving", Unlisted, "Items that are waiting or being transferred.";
    Reservations: Dram, "holds", Unlisted, "Keys that are reserved now.";
    Connections: Dram, "connections", ByTenant("connections"), "Open connections.";
    Sessions: Dram, "sessions", Unlisted, "Sessions, with those that wait to be resumed.";
    Namespaces: Dram, "namespaces", Unlisted, "Identities that have blocks or sessions.";
    RetainedBlocks: Dram, "retained_blocks", ByTenant("retained_blocks"), "Blocks that are retained or pinned, counted once for each session id.";
    Evictions: Dram, "evictions", ByTier("evictions_total"), "Blocks evicted.";

    FlashBlocks: Flash, "flash_blocks", ByTier("blocks"), "Blocks held.";
    FlashUsedBytes: Flash, "flash_used_bytes", ByTier("used_bytes"), "Bytes in use.";
    FlashCapacityBytes: Flash, "flash_capacity_bytes", Unlisted, "Room for all tenants' blocks on flash.";
    FlashCapacityBlocks: Flash, "flash_capacity_blocks", Unlisted, "The most blocks that the flash index takes.";
    FlashFailedLogs: Flash, "flash_failed_logs", Unlisted, "Shards' parts of flash devices that are out of use.";
    FlashReadBytes: Flash, "flash_read_bytes", ByTenant("flash_read_bytes_total"), "Bytes read from flash.";
    FlashWrittenBytes: Flash, "flash_written_bytes", ByTenant("flash_written_bytes_total"), "Bytes written to flash.";
    FlashRewrittenBytes: Flash, "flash_rewritten_bytes", ByTenant("flash_rewritten_bytes_total"), "Bytes written from DRAM that flash had lost or skipped.";
    FlashSkipped: Flash, "flash_skipped", ByTenant("flash_skipped_total"), "Blocks that were not written to flash.";
    FlashEvictions: Flash, "flash_evictions", ByTier("evictions_total"), "Blocks evicted.";
    FlashErased: Flash, "flash_erased", ByTier("erased_total"), "Blocks removed by an erase, a purge or the maximum age.";
    FlashBadRecords: Flash, "flash_bad_records", ByTenant("flash_bad_records_total"), "Flash records that failed their check.";
    FlashLookupHits: Flash, "flash_lookup_hits", Unlisted, "Lookups that found a block on flash and not in DRAM.";
    FlashGetHits: Flash, "flash_get_hits", Unlisted, "Gets that loaded a block from flash.";

    ColdRestored: Cold, "cold_restored", ByTenant("cold_restored_total"), "Blocks brought back from the cold tier.";

    ItemsReceived: Dram, "items_received", Unlisted, "Items of all requests that were taken in.";
    ItemsRepeated: Dram, "items_replayed", Unlisted, "Items of repeated requests, which got their first answer again.";
    LapsedReservations: Dram, "lapsed_holds", Unlisted, "Reservations that ran out of time.";
    ThrottledRequests: Dram, "throttled_requests", ByTenant("throttled_requests_total"), "Requests that waited for the tenant's limits.";
    Erased: Dram, "erased", ByTier("erased_total"), "Blocks removed by an erase, a purge or the maximum age.";
    BytesStored: Dram, "bytes_stored", ByTenant("stored_bytes_total"), "Bytes of blocks stored.";
    BytesServed: Dram, "bytes_served", ByTenant("served_bytes_total"), "Bytes of blocks loaded.";
    MovedIn: Dram, "moved_in", ByTenant("moved_in_total"), "Blocks taken over from another node.";
    MovedOut: Dram, "moved_out", ByTenant("moved_out_total"), "Blocks handed to another node.";
}

/// Where a node keeps blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// Every node has it.
    Dram,
    /// The node's own drives.
    Flash,
    /// An object store.
    Cold,
}

impl Tier {
    /// The value of the label `tier`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Dram => "dram",
            Self::Flash => "flash",
            Self::Cold => "cold",
        }
    }
}

/// A metric's labels, and its name after `kvdock_`. It is a Prometheus counter if the name ends in
/// `_total`, and otherwise a gauge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    /// No metric shows the counter as it is, though the node may work one out from it.
    Unlisted,
    /// With the label `tenant`.
    ByTenant(&'static str),
    /// With the labels `tenant` and `tier`, so that several tiers' counters can share it.
    ByTier(&'static str),
}

/// What one model holds, and how its requests have fared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ModelUse {
    pub memory_bytes: u64,
    pub flash_bytes: u64,
    /// Blocks that were looked up, and those that were found.
    pub lookups: u64,
    pub hits: u64,
    /// The prompt tokens of the blocks that were loaded.
    pub tokens_saved: u64,
}

impl AddAssign for ModelUse {
    fn add_assign(&mut self, other: Self) {
        self.memory_bytes = self.memory_bytes.saturating_add(other.memory_bytes);
        self.flash_bytes = self.flash_bytes.saturating_add(other.flash_bytes);
        self.lookups = self.lookups.saturating_add(other.lookups);
        self.hits = self.hits.saturating_add(other.hits);
        self.tokens_saved = self.tokens_saved.saturating_add(other.tokens_saved);
    }
}

/// A value for each [`Counter`].
#[derive(Clone, Debug)]
pub struct Totals([u64; Counter::ALL.len()]);

impl Default for Totals {
    fn default() -> Self {
        Self([0; Counter::ALL.len()])
    }
}

impl Index<Counter> for Totals {
    type Output = u64;

    #[inline]
    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl IndexMut<Counter> for Totals {
    #[inline]
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.0[counter as usize]
    }
}

impl AddAssign<&Self> for Totals {
    fn add_assign(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, part)| *sum += part);
    }
}

/// The name of the count of items of `op` that ended with `status`.
pub fn outcome_name(op: Op, status: Status) -> String {
    format!("{}.{}", op.name(), status.name())
}

/// The name of the count of connections that a shard ended or refused for this cause.
pub fn closed_name(cause: RefusalCode) -> String {
    format!("closed.{}", cause.name())
}

/// How long the requests of one operation took.
#[derive(Clone, Copy, Debug, Default)]
pub struct Histogram {
    /// Each request counts once, at the first of [`Self::BOUNDS_US`] that it is within. The last
    /// count is of those beyond every bound.
    pub counts: [u64; Self::BOUNDS_US.len() + 1],
    /// The time of all requests, in microseconds.
    pub sum_us: u64,
}

impl Histogram {
    /// The operations that have one.
    pub const OPS: [Op; 3] = [Op::Lookup, Op::Get, Op::Put];
    /// The buckets' upper bounds, in microseconds.
    pub const BOUNDS_US: [u64; 14] = [
        25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000,
        1_000_000,
    ];

    /// Counts one request.
    #[inline]
    pub fn observe(&mut self, micros: u64) {
        self.counts[Self::BOUNDS_US.partition_point(|&bound| bound < micros)] += 1;
        self.sum_us += micros;
    }

    /// Its form on the wire: `latency.OP.BOUND` for each bucket, then `.inf` and `.sum`.
    pub fn pairs(&self, op: Op) -> impl Iterator<Item = (String, u64)> + use<> {
        Self::names(op).zip(self.counts.into_iter().chain([self.sum_us]))
    }

    /// Whether a name is one of those.
    pub fn has_counter(name: &str) -> bool {
        name.starts_with("latency.")
    }

    fn names(op: Op) -> impl Iterator<Item = String> {
        let parts = Self::BOUNDS_US.iter().map(u64::to_string).chain(["inf".into(), "sum".into()]);
        parts.map(move |part| format!("latency.{}.{part}", op.name()))
    }
}

/// Reads the name and number pairs that a node has sent, with no name spelt out.
#[derive(Clone, Copy, Debug)]
pub struct Snapshot<'a>(pub &'a BTreeMap<String, u64>);

impl Snapshot<'_> {
    /// `None` if the node lacks the counter's tier.
    pub fn get(self, counter: Counter) -> Option<u64> {
        self.0.get(counter.name()).copied()
    }

    /// Zero if the node lacks the counter's tier.
    pub fn count(self, counter: Counter) -> u64 {
        self.get(counter).unwrap_or(0)
    }

    /// The items of `op` that ended with `status`.
    pub fn outcome(self, op: Op, status: Status) -> u64 {
        self.named(&outcome_name(op, status))
    }

    /// Each status that an item of `op` has ended with, and how many did.
    pub fn outcomes(self, op: Op) -> impl Iterator<Item = (Status, u64)> {
        self.0.iter().filter_map(move |(name, &count)| {
            let name = name.strip_prefix(op.name())?.strip_prefix('.')?;
            Some((*Status::ALL.iter().find(|status| status.name() == name)?, count))
        })
    }

    /// Each cause that a shard has ended or refused a connection for, and how often.
    pub fn closed(self) -> impl Iterator<Item = (RefusalCode, u64)> {
        let count = move |&cause| Some((cause, *self.0.get(&closed_name(cause))?));
        RefusalCode::ALL.iter().filter_map(count)
    }

    /// Empty unless `op` is one of [`Histogram::OPS`].
    pub fn latency(self, op: Op) -> Histogram {
        let mut histogram = Histogram::default();
        let values = histogram.counts.iter_mut().chain([&mut histogram.sum_us]);
        values.zip(Histogram::names(op)).for_each(|(value, name)| *value = self.named(&name));
        histogram
    }

    fn named(self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }
}
