//! `kvdock top`: rates, from the difference between two readings of each node's counters.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::ensure;
use kvdock_fleet::admin::{Request, Usage};
use kvdock_proto::counters::{Counter, Histogram, Snapshot};
use kvdock_proto::{Op, Status};

use crate::control::Control;
use crate::models::Models;
use crate::output::{Output, Row, Value};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The time that each view covers
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration)]
    interval: Duration,
    /// Print one view and end, as it does with --json or without a terminal
    #[arg(long)]
    once: bool,
}

type Counters = BTreeMap<String, u64>;

struct Reading {
    at: Instant,
    /// None for a node that did not answer.
    nodes: BTreeMap<String, Option<Usage>>,
    models: Models,
}

impl Reading {
    fn take(control: &Control) -> Self {
        let nodes =
            control.ask_each(&Request::Usage).into_iter().map(|(name, usage)| (name, usage.ok()));
        Self { at: Instant::now(), nodes: nodes.collect(), models: Models::read(control) }
    }
}

/// Of one node or one tenant.
#[derive(Default)]
struct Load {
    now: Counters,
    growth: Counters,
}

impl Load {
    fn add(&mut self, before: Option<&Counters>, now: &Counters) {
        for (name, &value) in now {
            let growth = before
                .map_or(0, |before| value.saturating_sub(before.get(name).copied().unwrap_or(0)));
            for (sums, part) in [(&mut self.now, value), (&mut self.growth, growth)] {
                let sum = sums.entry(name.clone()).or_default();
                *sum = sum.saturating_add(part);
            }
        }
    }

    /// The upper bound of the bucket that it is in.
    fn get_p99_us(&self) -> Option<u64> {
        let counts = Snapshot(&self.growth).latency(Op::Get).counts.map(|count| count as f64);
        let mut left = counts.iter().sum::<f64>() * 0.99;
        let reaches = |&(_, count): &(u64, f64)| {
            left -= count;
            count > 0.0 && left <= 0.0
        };
        Histogram::BOUNDS_US.into_iter().zip(counts).find(reaches).map(|(bound, _)| bound)
    }

    fn figures(&self, seconds: f64) -> Row {
        let (now, growth) = (Snapshot(&self.now), Snapshot(&self.growth));
        let per_second = |counter| growth.count(counter) as f64 / seconds;
        let lookups = growth.outcomes(Op::Lookup).map(|(_, count)| count);
        let asked = lookups.fold(0, u64::saturating_add) as f64;
        let hits = growth.outcome(Op::Lookup, Status::Ok) as f64;
        let rate = |value: Value| if self.now.is_empty() { Value::Unknown } else { value };
        vec![
            ("lookups_per_s", rate(Value::Number(asked / seconds, 0))),
            ("hit_ratio", Value::or_unknown((asked > 0.0).then(|| Value::Number(hits / asked, 2)))),
            ("load_bytes_per_s", rate(Value::BytesPerSecond(per_second(Counter::BytesServed)))),
            ("store_bytes_per_s", rate(Value::BytesPerSecond(per_second(Counter::BytesStored)))),
            ("load_p99_us", Value::or_unknown(self.get_p99_us().map(Value::Count))),
            ("evictions_per_s", rate(Value::Number(per_second(Counter::Evictions), 0))),
            ("memory_bytes", Value::or_unknown(now.get(Counter::UsedBytes).map(Value::Bytes))),
            ("flash_bytes", Value::or_unknown(now.get(Counter::FlashUsedBytes).map(Value::Bytes))),
            ("connections", Value::or_unknown(now.get(Counter::Connections).map(Value::Count))),
        ]
    }
}

pub fn run(mut control: Control, arguments: &Arguments, json: bool) -> anyhow::Result<Output> {
    ensure!(arguments.interval >= Duration::from_millis(100), "--interval must be at least 100ms");
    let is_live = !arguments.once && !json && std::io::stdout().is_terminal();
    let mut before = Reading::take(&control);
    loop {
        std::thread::sleep(arguments.interval.saturating_sub(before.at.elapsed()));
        let now = Reading::take(&control);
        let view = view(&control, &before, &now);
        if !is_live {
            return Ok(view);
        }
        write!(std::io::stdout(), "{CLEAR_SCREEN}")?;
        view.print(false);
        // With every node out of reach, the view says so of each.
        (control, before) = (control.reopen().unwrap_or(control), now);
    }
}

fn view(control: &Control, before: &Reading, now: &Reading) -> Output {
    let seconds = (now.at - before.at).as_secs_f64();
    let (mut nodes, mut tenants) = (Vec::new(), BTreeMap::<&str, Load>::new());
    for (name, usage) in &now.nodes {
        let mut load = Load::default();
        for (tenant, counters) in usage.iter().flatten() {
            let before = before.nodes.get(name).and_then(|usage| usage.as_ref()?.get(tenant));
            load.add(before, counters);
            tenants.entry(tenant).or_default().add(before, counters);
        }
        let state =
            match control.status.table.member(name).map_or("serving", |member| member.phase()) {
                "serving" if usage.is_none() => "unreachable",
                standing => standing,
            };
        let names = [("node", Value::Text(name.clone())), ("state", Value::Text(state.into()))];
        nodes.push(names.into_iter().chain(load.figures(seconds)).collect());
    }
    let tenant = |(name, load): (&str, Load)| {
        [("tenant", Value::Text(name.into()))].into_iter().chain(load.figures(seconds)).collect()
    };
    let tenants = Value::Rows(tenants.into_iter().map(tenant).collect());
    Output::table([
        ("epoch", Value::Count(control.status.table.epoch)),
        ("nodes", Value::Rows(nodes)),
        ("tenants", tenants),
        ("models", now.models.rates(&before.models, seconds)),
    ])
}
