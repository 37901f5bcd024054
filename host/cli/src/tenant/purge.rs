//! `kvdock tenant purge --model`: finds what a name stands for, and purges that.

use std::collections::BTreeSet;

use anyhow::bail;
use kvdock_fleet::admin::{Models, Request};
use kvdock_fleet::{TenantChange, model_ids};

use super::apply;
use crate::cluster::who_is_behind;
use crate::control::Control;
use crate::output::{Output, Value};

/// So many of the longest ids fit in a request.
const IDS_AT_ONCE: usize = 200;
const NAMES_SHOWN: usize = 10;

pub fn model(control: &Control, tenant: &str, model: &str) -> anyhow::Result<Output> {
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
    let sentence = format!(
        "tenant {tenant} is purged of model {model:?}, which matched {}{}",
        matched.join(", ").escape_debug(),
        who_is_behind(&behind)
    );
    let fields = [
        ("tenant", Value::Text(tenant.into())),
        ("matched", Value::List(matched)),
        ("behind", Value::List(behind)),
    ];
    Ok(Output::table(fields).with_sentence(sentence))
}
