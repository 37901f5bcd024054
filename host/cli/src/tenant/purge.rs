//! `kvdock tenant purge`, of a whole tenant or of what a model's name stands for.

use std::collections::BTreeSet;

use anyhow::bail;
use kvdock_fleet::admin::{Models, Request};
use kvdock_fleet::{TenantChange, model_ids};

use super::apply;
use crate::cluster::who_is_behind;
use crate::control::Control;
use crate::erase::{Wait, ending};
use crate::output::{Output, Value};

/// So many of the longest ids fit in a request.
const IDS_AT_ONCE: usize = 200;
const NAMES_SHOWN: usize = 10;

pub fn run(
    control: &Control,
    tenant: &str,
    model: Option<&str>,
    wait: &Wait,
) -> anyhow::Result<Output> {
    let mut fields = vec![("tenant", Value::Text(tenant.into()))];
    let (which, behind) = match model {
        None => {
            let change = TenantChange::Purge { model: None, ids: Vec::new(), salt: 0 };
            (String::new(), apply(control, tenant, change)?)
        }
        Some(model) => {
            let (matched, behind) = purge_model(control, tenant, model)?;
            let which =
                format!(" of model {model:?}, which matched {}", matched.join(", ").escape_debug());
            fields.push(("matched", Value::List(matched)));
            (which, behind)
        }
    };
    let has_waited = wait.run_unless(&behind, control)?;
    let sentence =
        format!("tenant {tenant} is purged{which}{}{}", ending(has_waited), who_is_behind(&behind));
    fields.extend([("behind", Value::List(behind)), ("bytes_gone", Value::Flag(has_waited))]);
    Ok(Output::table(fields).with_sentence(sentence))
}

/// Gives the weights that it has matched, and the nodes that are behind.
fn purge_model(
    control: &Control,
    tenant: &str,
    model: &str,
) -> anyhow::Result<(Vec<String>, Vec<String>)> {
    let request = Request::Models { tenant: tenant.to_ascii_lowercase() };
    let answers = control.ask_each::<Models>(&request);
    let known: Vec<_> =
        answers.into_iter().filter_map(|(_, answer)| answer.ok()).flatten().collect();
    let own_ids = model_ids(model);
    let matches = known.iter().filter(|(weights, names)| {
        own_ids.contains(weights) || names.iter().any(|name| name.eq_ignore_ascii_case(model))
    });
    let matched =
        Vec::from_iter(matches.map(|(weights, _)| weights.clone()).collect::<BTreeSet<_>>());
    // It is made in any case, since a store may hold blocks that no running node has seen used.
    let mut behind = Vec::new();
    for ids in matched.chunks(IDS_AT_ONCE).chain(matched.is_empty().then_some(&[][..])) {
        let change = TenantChange::Purge { model: Some(model.into()), ids: ids.into(), salt: 0 };
        behind = apply(control, tenant, change)?;
    }
    if matched.is_empty() {
        let names: BTreeSet<_> = known.iter().flat_map(|(_, names)| names).collect();
        let names: Vec<_> = names.into_iter().take(NAMES_SHOWN).collect();
        let hint = match names.is_empty() {
            true => String::new(),
            false => format!(" It has used {names:?}."),
        };
        bail!(
            "{model:?} matches no model that tenant {tenant} has used.{hint} Give a model's name, its \
             `weights` from `kvdock explain --identities`, or a namespace's name. Any block that \
             is stored under exactly that id or namespace is purged all the same"
        );
    }
    Ok((matched, behind))
}
