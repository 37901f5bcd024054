//! The table of models, for `kvdock stats` and `kvdock top`.

use std::collections::BTreeMap;

use kvdock_fleet::admin::{ByModel, Request};
use kvdock_proto::counters::ModelUse;

use crate::control::Control;
use crate::output::{Row, Value};

/// By node, tenant and name. A node that does not answer is left out.
#[derive(Default)]
pub struct Models(BTreeMap<String, ByModel>);

impl Models {
    pub fn read(control: &Control) -> Self {
        let answers = control.ask_each(&Request::ByModel).into_iter();
        Self(answers.filter_map(|(node, answer)| Some((node, answer.ok()?))).collect())
    }

    /// One tenant's, since each node's start.
    pub fn totals(&self, tenant: &str) -> Value {
        let own = self.sums(|_, _, _, own| own).into_iter().filter(|((own, _), _)| *own == tenant);
        let row = |((_, name), own): ((_, &str), ModelUse)| {
            let counts =
                [("lookups", own.lookups), ("hits", own.hits), ("tokens_saved", own.tokens_saved)];
            let counts = counts.map(|(name, count)| (name, Value::Count(count)));
            described(name, own).into_iter().chain(counts).collect()
        };
        Value::Rows(own.map(row).collect())
    }

    pub fn rates(&self, before: &Self, seconds: f64) -> Value {
        let growth = |node: &str, tenant: &str, name: &str, now: ModelUse| {
            let earlier = |node: &ByModel| node.get(tenant).and_then(|own| own.get(name).copied());
            let before = before.0.get(node).map_or(now, |node| earlier(node).unwrap_or_default().0);
            ModelUse {
                lookups: now.lookups.saturating_sub(before.lookups),
                hits: now.hits.saturating_sub(before.hits),
                tokens_saved: now.tokens_saved.saturating_sub(before.tokens_saved),
                ..now
            }
        };
        let row = |((tenant, name), own): ((&str, &str), ModelUse)| {
            let rates = [("lookups_per_s", own.lookups), ("tokens_saved_per_s", own.tokens_saved)];
            let rates = rates.map(|(name, count)| (name, Value::Number(count as f64 / seconds, 0)));
            let tenant = ("tenant", Value::Text(tenant.into()));
            [tenant].into_iter().chain(described(name, own)).chain(rates).collect()
        };
        Value::Rows(self.sums(growth).into_iter().map(row).collect())
    }

    /// Adds up over the nodes what `part` makes of each node's, tenant's and name's use.
    fn sums(
        &self,
        part: impl Fn(&str, &str, &str, ModelUse) -> ModelUse,
    ) -> BTreeMap<(&str, &str), ModelUse> {
        let mut sums = BTreeMap::<_, ModelUse>::new();
        for (node, tenants) in &self.0 {
            for (tenant, models) in tenants {
                for (name, own) in models {
                    *sums.entry((&**tenant, &**name)).or_default() +=
                        part(node, tenant, name, own.0);
                }
            }
        }
        sums
    }
}

fn described(name: &str, own: ModelUse) -> Row {
    let ratio = (own.lookups > 0).then(|| Value::Number(own.hits as f64 / own.lookups as f64, 2));
    vec![
        ("model", Value::Text(name.into())),
        ("memory_bytes", Value::Bytes(own.memory_bytes)),
        ("flash_bytes", Value::Bytes(own.flash_bytes)),
        ("hit_ratio", Value::or_unknown(ratio)),
    ]
}
