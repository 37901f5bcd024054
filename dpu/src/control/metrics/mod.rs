//! What `/metrics` shows. It only reads: the control plane's state, and the shards' counters.
//!
//! A tenant's plain counters are listed in [`kvdock_proto::counters`], and need no code here. This
//! file has the node's own figures, and those that are worked out from several counters.

mod page;

use kvdock_fleet::admin::{ByModel, CurvePoint, Erasing};
use kvdock_proto::counters::{Counter, Histogram, Metric, ModelUse, Snapshot, Tier};
use kvdock_proto::{Op, RefusalCode, Status};

use self::page::Page;
use super::plane::Plane;
use super::{by_model, certificates, erasures};

/// Each tenant's name, and its counters summed over the shards.
type Tenants<'a> = &'a [(&'a str, Snapshot<'a>)];

/// The operations that can hit or miss, each with the counter of its hits on flash.
const READS: [(Op, Counter); 2] =
    [(Op::Lookup, Counter::FlashLookupHits), (Op::Get, Counter::FlashGetHits)];

pub(super) async fn render(plane: &Plane) -> prometheus::Result<String> {
    let usage = plane.shards.usage(plane.state().tenants.keys().cloned().collect()).await;
    let tenants: Vec<_> = usage.iter().map(|(name, all)| (&**name, Snapshot(all))).collect();
    let mut page = Page::default();
    fleet(&mut page, plane);
    node(&mut page, plane, &tenants);
    cold_tier(&mut page, plane);
    if let Ok(Erasing { tiers, .. }) = erasures::progress(plane, None).await {
        let family = page.family("erasing", "1 while the tier may hold erased or expired bytes.");
        for tier in erasures::TIERS.map(Tier::name) {
            family.put(&[("tier", tier)], tiers.contains(tier).into());
        }
    }
    listed_counters(&mut page, &tenants);
    outcomes(&mut page, &tenants);
    hits_and_misses(&mut page, &tenants);
    latencies(&mut page, &tenants);
    models(&mut page, &by_model::collect(plane, usage.keys().cloned().collect()).await);
    curve(&mut page, &plane.shards.curve());
    page.encode()
}

fn models(page: &mut Page, by_model: &ByModel) {
    let all = || {
        let tenants = by_model.iter();
        tenants.flat_map(|(tenant, own)| {
            own.iter().map(move |(name, own)| (&**tenant, &**name, own.0))
        })
    };
    let used = page.family("model_used_bytes", "Bytes of a model's blocks.");
    for (tenant, model, own) in all() {
        for (tier, bytes) in [(Tier::Dram, own.memory_bytes), (Tier::Flash, own.flash_bytes)] {
            used.put(&[("tenant", tenant), ("model", model), ("tier", tier.name())], bytes);
        }
    }
    let mut counter = |name, help, pick: fn(ModelUse) -> u64| {
        let family = page.family(name, help);
        all().for_each(|(tenant, model, own)| {
            family.put(&[("tenant", tenant), ("model", model)], pick(own))
        });
    };
    counter("model_lookups_total", "A model's blocks that were looked up.", |own| own.lookups);
    counter("model_hits_total", "A model's blocks that a lookup found.", |own| own.hits);
    counter(
        "model_tokens_saved_total",
        "Prompt tokens that were loaded, and so not computed.",
        |own| own.tokens_saved,
    );
}

fn curve(page: &mut Page, points: &[CurvePoint]) {
    page.family("curve_blocks_total", "Blocks loaded or stored, which the curve is of.")
        .put(&[], points.first().map_or(0, |point| point.blocks));
    let help = "An estimate of those that would have missed, with so many times the capacity.";
    let misses = page.family("curve_misses_total", help);
    points
        .iter()
        .for_each(|point| misses.put(&[("times", &point.times.to_string())], point.misses));
}

fn fleet(page: &mut Page, plane: &Plane) {
    let state = plane.state();
    page.family("build_info", "The node's name and version.")
        .put(&[("version", env!("CARGO_PKG_VERSION")), ("node", &plane.name())], 1);
    page.family("ready", "1 if hosts can use the node.").put(&[], plane.is_ready().into());
    page.family("epoch", "The route table's epoch, or 0 outside a fleet.")
        .put(&[], state.table.epoch);

    let nodes = page.family("fleet_nodes", "Nodes in the route table.");
    for phase in ["serving", "drained", "down"] {
        let members = state.table.members.iter().filter(|member| member.phase() == phase);
        nodes.put(&[("state", phase)], members.count() as u64);
    }

    let etcd_up = page.family("etcd_up", "1 while the node is in touch with etcd.");
    if plane.etcd.is_some() {
        etcd_up.put(&[], plane.is_current.get().into());
    }
    let deferred = page
        .family("deferred_invalidations", "Blocks whose invalidation waits for an absent node.");
    if plane.etcd.is_some() {
        deferred.put(&[], state.missed.iter().map(|missed| missed.keys.len() as u64).sum());
    }
}

fn node(page: &mut Page, plane: &Plane, tenants: Tenants<'_>) {
    // Every tenant reports the same value for these.
    let of_node = |counter| tenants.iter().find_map(|(_, counters)| counters.get(counter));
    let capacity = page.family("capacity_bytes", "Room for blocks.");
    capacity.put(&[("tier", Tier::Dram.name())], plane.shards.room.bytes);
    if let Some(bytes) = of_node(Counter::FlashCapacityBytes) {
        capacity.put(&[("tier", Tier::Flash.name())], bytes);
    }
    let failed = page.family("flash_failed_logs", Counter::FlashFailedLogs.help());
    if let Some(count) = of_node(Counter::FlashFailedLogs) {
        failed.put(&[], count);
    }

    let help = "When the first of the certificates in one of the node's files ends.";
    let family = page.family("certificate_expiry_timestamp_seconds", help);
    certificates::ends(plane)
        .into_iter()
        .for_each(|(file, end)| family.put(&[("file", file)], end));

    // One cause of each is there from the start, so that a query sees its first rise.
    let mut emptied = plane.emptied.borrow().clone();
    emptied.entry(kvdock_history::Doubt::TooFarBehind.name()).or_default();
    let help = "Times that blocks were dropped because they may not be current.";
    let family = page.family("emptied_total", help);
    emptied.into_iter().for_each(|(cause, count)| family.put(&[("cause", cause)], count));

    let mut refused = plane.auth_table.lock().refused.clone();
    refused.entry(RefusalCode::BadToken.name()).or_default();
    let help = "Connections refused before they reached a shard.";
    let family = page.family("refused_handshakes_total", help);
    refused.into_iter().for_each(|(cause, count)| family.put(&[("cause", cause)], count));
}

fn cold_tier(page: &mut Page, plane: &Plane) {
    let (health, is_owned) = (plane.bucket_health.get(), !plane.has_lost_bucket.get());
    for (name, help, value) in [
        (
            "cold_tier_owned",
            "0 if the bucket's prefix is another node's, and so is not used.",
            is_owned.into(),
        ),
        ("cold_tier_up", "1 while the bucket takes the node's writes.", health.is_up.into()),
        (
            "cold_tier_errors_total",
            "Failed requests to the bucket, and damaged blocks.",
            health.errors,
        ),
    ] {
        let family = page.family(name, help);
        if plane.config.cold.is_some() {
            family.put(&[], value);
        }
    }
}

fn listed_counters(page: &mut Page, tenants: Tenants<'_>) {
    for &counter in Counter::ALL {
        let (name, tier) = match counter.metric() {
            Metric::Unlisted => continue,
            Metric::ByTenant(name) => (name, None),
            Metric::ByTier(name) => (name, Some(("tier", counter.tier().name()))),
        };
        let family = page.family(name, counter.help());
        for &(tenant, counters) in tenants {
            if let Some(value) = counters.get(counter) {
                family.put(&[&[("tenant", tenant)], tier.as_slice()].concat(), value);
            }
        }
    }
}

fn outcomes(page: &mut Page, tenants: Tenants<'_>) {
    let closed =
        page.family("closed_connections_total", "Connections that a shard ended or refused.");
    for &(tenant, counters) in tenants {
        for (cause, count) in counters.closed() {
            closed.put(&[("tenant", tenant), ("cause", cause.name())], count);
        }
    }
    let items = page.family("items_total", "Blocks asked about, by outcome.");
    for &(tenant, counters) in tenants {
        for &op in Op::ALL {
            for (status, count) in counters.outcomes(op) {
                let labels = [("tenant", tenant), ("op", op.name()), ("status", status.name())];
                items.put(&labels, count);
            }
        }
    }
}

fn hits_and_misses(page: &mut Page, tenants: Tenants<'_>) {
    let reads = || tenants.iter().flat_map(|&tenant| READS.map(|read| (tenant, read)));
    let misses = page.family("misses_total", "Blocks not found or not loaded.");
    for ((tenant, counters), (op, _)) in reads() {
        // `absent` is there even at zero, so that a hit ratio can always be worked out.
        let absent = (Status::Absent, counters.outcome(op, Status::Absent));
        // A host repeats a request of an old epoch, so that is no miss.
        let others = counters.outcomes(op).filter(|(status, _)| {
            !matches!(status, Status::Ok | Status::Absent | Status::WrongEpoch)
        });
        for (cause, count) in others.chain([absent]) {
            misses.put(&[("tenant", tenant), ("op", op.name()), ("cause", cause.name())], count);
        }
    }
    let hits = page.family("hits_total", "Blocks found or loaded.");
    for ((tenant, counters), (op, flash_hits)) in reads() {
        let (all, on_flash) = (counters.outcome(op, Status::Ok), counters.count(flash_hits));
        for (tier, count) in [(Tier::Dram, all.saturating_sub(on_flash)), (Tier::Flash, on_flash)] {
            hits.put(&[("tenant", tenant), ("op", op.name()), ("tier", tier.name())], count);
        }
    }
}

fn latencies(page: &mut Page, tenants: Tenants<'_>) {
    let help = "From a request's arrival until its reply has left.";
    let family = page.histogram_family("request_duration_seconds", help);
    for &(tenant, counters) in tenants {
        for op in Histogram::OPS {
            family.put_histogram(&[("tenant", tenant), ("op", op.name())], &counters.latency(op));
        }
    }
}
