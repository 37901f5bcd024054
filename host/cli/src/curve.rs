//! `kvdock curve`: the hit ratio that the nodes would have at other capacities.

use std::time::Duration;

use anyhow::{Context, ensure};
use kvdock_fleet::admin::{CurvePoint, Request};

use crate::control::Control;
use crate::output::{Output, Row, Value};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Watch the traffic for this long, such as 10m [default: all since each node's start]
    #[arg(long = "for", value_name = "TIME", value_parser = crate::time::parse)]
    time: Option<Duration>,
}

pub fn run(control: &Control, arguments: &Arguments) -> anyhow::Result<Output> {
    let mut points = read(control)?;
    if let Some(time) = arguments.time {
        std::thread::sleep(time);
        for (before, now) in points.iter_mut().zip(read(control)?) {
            ensure!(now.blocks >= before.blocks, "a node has restarted meanwhile; try again");
            let (blocks, misses) =
                (now.blocks - before.blocks, now.misses.saturating_sub(before.misses));
            *before = CurvePoint { blocks, misses, ..now };
        }
    }
    let hits = |point: &CurvePoint| point.blocks.saturating_sub(point.misses) as f64;
    let own = points.iter().find(|point| point.times == 1.0).copied().unwrap_or_default();
    let row = |point: &CurvePoint| -> Row {
        let share = |part: f64, whole: f64| {
            Value::or_unknown((whole > 0.0).then(|| Value::Number(part / whole, 3)))
        };
        vec![
            ("times", Value::Number(point.times, 2)),
            ("capacity_bytes", Value::Bytes(point.capacity_bytes)),
            ("filled", share(point.used_bytes as f64, point.capacity_bytes as f64)),
            ("hit_ratio", share(hits(point), point.blocks as f64)),
            ("more_hits", Value::Number(hits(point) - hits(&own), 0)),
        ]
    };
    Ok(Output::table([
        ("blocks", Value::Count(own.blocks)),
        ("curve", Value::Rows(points.iter().map(row).collect())),
    ]))
}

/// Summed over the nodes that are neither down nor drained.
fn read(control: &Control) -> anyhow::Result<Vec<CurvePoint>> {
    let mut sums: Vec<CurvePoint> = Vec::new();
    for (node, answer) in control.ask_each::<Vec<CurvePoint>>(&Request::Curve) {
        let member = control.status.table.member(&node);
        if member.is_some_and(|member| member.is_down || member.is_drained) {
            continue;
        }
        let points = answer.with_context(|| format!("node {node:?} gives no curve"))?;
        sums.resize(sums.len().max(points.len()), CurvePoint::default());
        for (sum, own) in sums.iter_mut().zip(points) {
            *sum = CurvePoint {
                times: own.times,
                capacity_bytes: sum.capacity_bytes.saturating_add(own.capacity_bytes),
                used_bytes: sum.used_bytes.saturating_add(own.used_bytes),
                blocks: sum.blocks.saturating_add(own.blocks),
                misses: sum.misses.saturating_add(own.misses),
            };
        }
    }
    Ok(sums)
}
