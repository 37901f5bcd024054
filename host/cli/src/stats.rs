//! `kvdock stats`: one tenant's counters and models, summed over the nodes.

use std::collections::BTreeMap;

use anyhow::ensure;
use kvdock_fleet::admin::{Request, Usage};
use kvdock_proto::counters::Histogram;

use crate::control::Control;
use crate::models::Models;
use crate::node::Node;
use crate::output::{Output, Value};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Another tenant than the token's, for an operator
    #[arg(long, value_name = "NAME", value_parser = crate::tenant::arguments::tenant_name)]
    tenant: Option<String>,
}

pub fn run(
    node: &Node,
    control: anyhow::Result<Control>,
    arguments: &Arguments,
) -> anyhow::Result<Output> {
    let (own, stats) = (node.client().tenant(), node.stats());
    let tenant = arguments.tenant.clone().unwrap_or(own.into());
    // The data path may work where no control connection is to be had.
    let models = control.as_ref().map(Models::read).unwrap_or_default();
    let counters =
        if tenant == own { stats.counters.clone() } else { counters_of(&control?, &tenant)? };
    let mut fields = vec![
        ("server".into(), Value::Text(node.server().into())),
        ("tenant".into(), Value::Text(tenant.clone())),
        ("link".into(), node.link()),
        ("shards".into(), Value::Count(stats.shards as u64)),
        ("largest_block_bytes".into(), Value::Bytes(node.largest_block())),
    ];
    if !stats.passed_over.is_empty() {
        fields.insert(3, ("passed_over".into(), Value::Text(stats.passed_over.join("; "))));
    }
    if stats.epoch > 0 || stats.nodes > 1 {
        fields.push(("epoch".into(), Value::Count(stats.epoch)));
        fields.push(("nodes".into(), Value::Count(stats.nodes as u64)));
        fields.push(("unreachable".into(), Value::List(stats.unreachable.clone())));
    }
    // Totals first, then the counts by operation and cause.
    let (causes, totals): (Vec<_>, Vec<_>) =
        counters.into_iter().partition(|(name, _)| name.contains('.'));
    for (name, value) in totals.into_iter().chain(causes) {
        let value = if name.contains("bytes") { Value::Bytes(value) } else { Value::Count(value) };
        fields.push((name, value));
    }
    fields.push(("models".into(), models.totals(&tenant)));
    Ok(Output::table(fields))
}

fn counters_of(control: &Control, tenant: &str) -> anyhow::Result<BTreeMap<String, u64>> {
    let (mut sums, mut is_shown) = (BTreeMap::<String, u64>::new(), false);
    for mut usage in control.ask_each::<Usage>(&Request::Usage).into_iter().flat_map(|own| own.1) {
        let Some(counters) = usage.remove(tenant) else { continue };
        is_shown = true;
        for (name, value) in counters.into_iter().filter(|(name, _)| !Histogram::has_counter(name))
        {
            sums.entry(name).and_modify(|sum| *sum = sum.saturating_add(value)).or_insert(value);
        }
    }
    ensure!(
        is_shown,
        "there is no tenant {tenant:?}, or this is not an operator's token; see `kvdock tenant list`"
    );
    Ok(sums)
}
