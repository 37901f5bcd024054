//! The node's figures, in Prometheus's text format.
//!
//! A label is one of a fixed set, or a tenant's or the node's name. None has a character to escape.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use kvdock_fleet::admin::Usage;
use kvdock_proto::Op;

use super::plane::Plane;
use crate::shard::latency::{BOUNDS_US, TIMED};

/// Each metric, its help, and the tenant's counter that it shows.
const PLAIN: [(&str, &str, &str); 14] = [
    ("stored_bytes_total", "Bytes of blocks stored.", "bytes_stored"),
    ("served_bytes_total", "Bytes of blocks loaded.", "bytes_served"),
    ("tenant_cap_bytes", "The most memory that the tenant can use.", "capacity_bytes"),
    ("tenant_guaranteed_bytes", "Memory that other tenants cannot take.", "guaranteed_bytes"),
    ("pinned_bytes", "Memory that transfers and leases hold.", "pinned_bytes"),
    ("quarantined_bytes", "Memory of transfers whose end is unknown.", "quarantined_bytes"),
    ("connections", "Open connections.", "connections"),
    (
        "throttled_requests_total",
        "Requests that waited for the tenant's limits.",
        "throttled_requests",
    ),
    ("cold_restored_total", "Blocks brought back from the cold tier.", "cold_restored"),
    ("flash_read_bytes_total", "Bytes read from flash.", "flash_read_bytes"),
    ("flash_written_bytes_total", "Bytes written to flash.", "flash_written_bytes"),
    (
        "flash_rewritten_bytes_total",
        "Bytes written from DRAM that flash had lost or skipped.",
        "flash_rewritten_bytes",
    ),
    ("flash_skipped_total", "Blocks that were not written to flash.", "flash_skipped"),
    ("flash_bad_records_total", "Flash records that failed their check.", "flash_bad_records"),
];
/// The same, where flash has a counter too, with `flash_` before its name.
const BY_TIER: [(&str, &str, &str); 3] = [
    ("blocks", "Blocks held.", "blocks"),
    ("used_bytes", "Bytes in use.", "used_bytes"),
    ("evictions_total", "Blocks evicted.", "evictions"),
];

#[derive(Default)]
struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    fn family(&mut self, name: &'static str, help: &str) -> &mut Self {
        let kind = match name.rsplit('_').next() {
            Some("total") => "counter",
            Some("seconds") => "histogram",
            _ => "gauge",
        };
        self.family = name;
        let _ = writeln!(self.text, "# HELP kvdock_{name} {help}\n# TYPE kvdock_{name} {kind}");
        self
    }

    fn put(&mut self, labels: &[(&str, &str)], value: impl Display) {
        self.put_part("", labels, value);
    }

    fn put_part(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let labels: Vec<_> =
            labels.iter().map(|(name, value)| format!("{name}={value:?}")).collect();
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        let _ = writeln!(self.text, "kvdock_{}{suffix}{labels} {value}", self.family);
    }
}

pub(super) async fn render(plane: &Plane) -> String {
    let usage = plane.shards.usage(plane.state().tenants.keys().cloned().collect()).await;
    let mut page = Page::default();
    node(&mut page, plane, &usage);
    for (name, help, counter) in PLAIN {
        page.family(name, help);
        each(&usage, counter).for_each(|(tenant, value)| page.put(&[("tenant", tenant)], value));
    }
    for (name, help, counter) in BY_TIER {
        page.family(name, help);
        for (tier, counter) in [("dram", counter), ("flash", &format!("flash_{counter}"))] {
            each(&usage, counter)
                .for_each(|(tenant, value)| page.put(&[("tenant", tenant), ("tier", tier)], value));
        }
    }
    outcomes(&mut page, &usage);
    latencies(&mut page, &usage);
    page.text
}

fn node(page: &mut Page, plane: &Plane, usage: &Usage) {
    let table = &plane.state().table;
    page.family("build_info", "The node's name and version.")
        .put(&[("version", env!("CARGO_PKG_VERSION")), ("node", &plane.name())], 1);
    page.family("ready", "1 if hosts can use the node.").put(&[], u8::from(plane.is_ready()));
    page.family("epoch", "The route table's epoch, or 0 outside a fleet.").put(&[], table.epoch);
    page.family("fleet_nodes", "Nodes in the route table.");
    let states = table.members.iter().map(kvdock_fleet::Member::phase);
    for state in ["serving", "drained", "down"] {
        page.put(&[("state", state)], states.clone().filter(|&own| own == state).count());
    }
    page.family("etcd_up", "1 while the node is in touch with etcd.");
    plane.etcd.iter().for_each(|_| page.put(&[], u8::from(plane.is_current.get())));
    page.family("capacity_bytes", "Room for blocks.")
        .put(&[("tier", "dram")], plane.shards.room.bytes);
    // Every tenant has the same figure.
    each(usage, "flash_capacity_bytes")
        .take(1)
        .for_each(|(_, bytes)| page.put(&[("tier", "flash")], bytes));
    page.family("flash_failed_logs", "Shards' parts of flash devices that are out of use.");
    each(usage, "flash_failed_logs").take(1).for_each(|(_, count)| page.put(&[], count));
    page.family(
        "cold_tier_owned",
        "0 if the bucket's prefix is another node's, and so is not used.",
    );
    plane.config.cold.iter().for_each(|_| page.put(&[], u8::from(!plane.has_lost_bucket.get())));
    page.family("emptied_total", "Times that blocks were dropped because they may not be current.");
    let mut emptied = plane.emptied.borrow().clone();
    emptied.entry("too_far_behind").or_default();
    emptied.into_iter().for_each(|(cause, count)| page.put(&[("cause", cause)], count));
    page.family("deferred_invalidations", "Blocks whose invalidation waits for an absent node.");
    let deferred = plane.state().missed.iter().map(|missed| missed.keys.len()).sum::<usize>();
    plane.etcd.iter().for_each(|_| page.put(&[], deferred));
    page.family("refused_handshakes_total", "Connections refused before they reached a shard.");
    let mut refused = plane.auth_table.lock().refused.clone();
    refused.entry("bad_token").or_default();
    refused.into_iter().for_each(|(cause, count)| page.put(&[("cause", cause)], count));
}

fn outcomes(page: &mut Page, usage: &Usage) {
    page.family("closed_connections_total", "Connections that a shard ended or refused.");
    under(usage, "closed").for_each(|(tenant, cause, count)| {
        page.put(&[("tenant", tenant), ("cause", cause)], count)
    });
    page.family("items_total", "Blocks asked about, by outcome.");
    for op in Op::ALL.iter().map(|op| op.name()) {
        under(usage, op).for_each(|(tenant, status, count)| {
            page.put(&[("tenant", tenant), ("op", op), ("status", status)], count)
        });
    }
    page.family("misses_total", "Blocks not found or not loaded.");
    for op in ["lookup", "get"] {
        let misses = under(usage, op).filter(|&(_, cause, _)| cause != "ok" && cause != "absent");
        let absent = usage.iter().map(|(tenant, counters)| {
            (&**tenant, "absent", count(counters, &format!("{op}.absent")))
        });
        absent.chain(misses).for_each(|(tenant, cause, count)| {
            page.put(&[("tenant", tenant), ("op", op), ("cause", cause)], count)
        });
    }
    page.family("hits_total", "Blocks found or loaded.");
    for ((tenant, counters), op) in usage.iter().flat_map(|own| [(own, "lookup"), (own, "get")]) {
        let (all, flash) =
            (count(counters, &format!("{op}.ok")), count(counters, &format!("flash_{op}_hits")));
        for (tier, hits) in [("dram", all.saturating_sub(flash)), ("flash", flash)] {
            page.put(&[("tenant", tenant), ("op", op), ("tier", tier)], hits);
        }
    }
}

fn latencies(page: &mut Page, usage: &Usage) {
    page.family("request_duration_seconds", "From a request's arrival until its reply has left.");
    let seconds = |micros: u64| micros as f64 / 1e6;
    for ((tenant, counters), op) in usage.iter().flat_map(|own| TIMED.map(|op| (own, op.name()))) {
        let (part, mut total) = (|name: &str| count(counters, &format!("latency.{op}.{name}")), 0);
        let bounds = BOUNDS_US.iter().map(|&bound| (bound.to_string(), seconds(bound).to_string()));
        for (name, bound) in bounds.chain([("inf".into(), "+Inf".into())]) {
            total += part(&name);
            page.put_part("_bucket", &[("tenant", tenant), ("op", op), ("le", &bound)], total);
        }
        page.put_part("_sum", &[("tenant", tenant), ("op", op)], seconds(part("sum")));
        page.put_part("_count", &[("tenant", tenant), ("op", op)], total);
    }
}

fn count(counters: &BTreeMap<String, u64>, name: &str) -> u64 {
    counters.get(name).copied().unwrap_or(0)
}

fn each<'a>(usage: &'a Usage, name: &'a str) -> impl Iterator<Item = (&'a str, u64)> {
    usage.iter().filter_map(move |(tenant, counters)| Some((&**tenant, *counters.get(name)?)))
}

/// The tenant, the rest of the name and the value of each counter that is named `group.…`.
fn under<'a>(usage: &'a Usage, group: &'a str) -> impl Iterator<Item = (&'a str, &'a str, u64)> {
    let all = usage
        .iter()
        .flat_map(|(tenant, counters)| counters.iter().map(move |counter| (tenant, counter)));
    all.filter_map(move |(tenant, (name, &value))| {
        Some((&**tenant, name.strip_prefix(group)?.strip_prefix('.')?, value))
    })
}
