//! `kvdock explain`: why the first block that misses does so.

mod probe;
mod prompt;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use kvdock::{BlockId, CacheIdentity, KeySpace};
use kvdock_fleet::Table;
use kvdock_fleet::admin::{Fate, Identity, Request};
use kvdock_proto::Placement;

use self::probe::Probe;
use self::prompt::{Ids, Prompt, read_text};
use crate::control::Control;
use crate::node::Node;
use crate::output::{Output, Row, Value};

/// So many other identities are tried, the nearest first.
const MOST_RIVALS: usize = 64;
const NEVER_STORED: &str = "never_stored";

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("subject").required(true))]
pub struct Arguments {
    /// A block's name, as `put` takes it
    #[arg(group = "subject")]
    name: Option<OsString>,
    /// A prompt's tokens: numbers with commas or blanks between, a JSON list, or vLLM's /tokenize reply
    #[arg(long, value_name = "FILE", group = "subject")]
    tokens: Option<PathBuf>,
    /// List the identities that the tenant's hosts have used, and explain nothing
    #[arg(long, group = "subject")]
    identities: bool,
    /// The id of one of those, or a JSON file of an identity's fields [default: the only one]
    #[arg(long, value_name = "ID|FILE", conflicts_with = "identities")]
    identity: Option<String>,
    /// The request's cache salt
    #[arg(long, visible_alias = "cache-salt", value_name = "TEXT", conflicts_with = "identities")]
    salt: Option<String>,
    /// Another tenant than the token's, for an operator
    #[arg(long, value_name = "NAME", value_parser = crate::tenant::arguments::tenant_name)]
    tenant: Option<String>,
}

struct Finding {
    cause: &'static str,
    words: String,
    fields: Row,
}

struct Explained {
    blocks: usize,
    hits: usize,
    /// About the first block that misses.
    finding: Finding,
}

pub fn run(node: &Node, control: &Control, arguments: &Arguments) -> anyhow::Result<Output> {
    let tenant = arguments.tenant.as_deref().unwrap_or(node.client().tenant());
    let probe = Probe { node, control, tenant };
    let known = probe.identities()?;
    let prompt = match (&arguments.name, &arguments.tokens) {
        (Some(name), _) => Prompt::Named {
            name: name.as_bytes().into(),
            salt: arguments.salt.clone().unwrap_or_default(),
        },
        (_, Some(path)) => Prompt::read(path, arguments.salt.clone())?,
        _ => return Ok(list(&probe, &known)),
    };
    let identity = match (&arguments.identity, &prompt, &known[..]) {
        (Some(given), ..) => choose(tenant, &known, given)?,
        (_, Prompt::Named { .. }, _) => node.identity(tenant, "named"),
        (_, _, [only]) => only.clone(),
        _ => bail!(
            "the tenant has {} identities; name one with --identity, from `kvdock explain --identities`",
            known.len()
        ),
    };
    let keys = KeySpace::new(identity)?;
    let mut found = explain(&probe, &known, &keys, &prompt)?;
    let is_unknown = |found: &Explained| found.hits == 0 && found.finding.cause == NEVER_STORED;
    if is_unknown(&found) {
        if let Some(other) = prompt.with_salt_as_extra() {
            let other = explain(&probe, &known, &keys, &other)?;
            found = if is_unknown(&other) { found } else { other };
        } else if arguments.salt.is_none() {
            found.finding.words += "; if the request had a cache salt, give it with --salt";
        }
    }
    let Explained { blocks, hits, finding: Finding { cause, words, fields } } = found;
    let sentence = match (blocks, hits) {
        (1, 1) => "it is cached".into(),
        (1, _) => format!("it {words}"),
        (all, _) if all == hits => format!("all {all} blocks are cached"),
        (all, _) => format!("{hits} of {all} blocks are cached; the next {words}"),
    };
    let counts =
        [("blocks", blocks), ("hit_blocks", hits)].map(|(name, n)| (name, Value::Count(n as u64)));
    let output = Output::table(
        counts.into_iter().chain([("cause", Value::Text(cause.into()))]).chain(fields),
    )
    .with_sentence(sentence);
    Ok(if hits < blocks { output.into_miss() } else { output })
}

fn explain(
    probe: &Probe,
    known: &[CacheIdentity],
    keys: &KeySpace,
    prompt: &Prompt,
) -> anyhow::Result<Explained> {
    let Ids { all, per_block, tokens_per_block } = prompt.ids(keys);
    ensure!(
        !all.is_empty(),
        "the prompt is shorter than one block, and only full blocks are stored"
    );
    let missed = probe.first_miss(keys.identity(), &all)?;
    let hits = missed.map_or(all.len(), |(at, _)| at) / per_block;
    let finding = match missed {
        None => Finding { cause: "none", words: String::new(), fields: Row::new() },
        Some((_, true)) => {
            let words =
                "is in the cold tier, and on its way back now that it has been looked up".into();
            Finding { cause: "in_cold_tier", words, fields: Row::new() }
        }
        Some((at, false)) => match by_fate(probe.control, keys, &all[at])? {
            Some(finding) => finding,
            None => by_identity(probe, known, keys.identity(), prompt, hits * tokens_per_block),
        },
    };
    Ok(Explained { blocks: all.len() / per_block, hits, finding })
}

fn by_fate(control: &Control, keys: &KeySpace, block: &BlockId) -> anyhow::Result<Option<Finding>> {
    let request = Request::Fate { identity: Identity(keys.identity().clone()), key: block.key().0 };
    let fates = control.ask_any::<Fate>(&request)?;
    let with = |wanted: Fate| {
        fates
            .iter()
            .find(|(_, fate)| fate.as_ref().is_ok_and(|&fate| fate == wanted))
            .map(|(name, _)| name)
    };
    let home = home(&control.status.table, block).unwrap_or(&control.status.node);
    let silent_home =
        fates.iter().find(|(name, fate)| name == home && fate.is_err()).map(|(name, _)| name);
    let found = |cause, node: &String, words: &str| {
        let words = words.replace("NODE", &node.escape_debug().to_string());
        Finding { cause, words, fields: vec![("node", Value::Text(node.clone()))] }
    };
    Ok(match (with(Fate::Present), silent_home, with(Fate::Evicted)) {
        (Some(holder), None, _) if holder == home => Some(found(
            "not_answered",
            holder,
            "is on NODE, which did not give it just now; try again",
        )),
        (Some(holder), ..) => Some(found(
            "remapped",
            holder,
            "was remapped: NODE has it, but the route table now places it elsewhere",
        )),
        (_, Some(home), _) => {
            Some(found("node_down", home, "belongs on NODE, which does not answer"))
        }
        (.., Some(holder)) => Some(found(
            "evicted",
            holder,
            "was evicted from NODE; give the fleet or the tenant more room",
        )),
        _ => None,
    })
}

/// Where the block belongs when no node is down.
fn home<'a>(table: &'a Table, block: &BlockId) -> Option<&'a String> {
    let mut healthy = table.clone();
    healthy.members.iter_mut().for_each(|member| member.is_down = false);
    let routes = healthy.routes();
    Placement::new(&routes)
        .owner(block.placement_keys().under(routes.spans), |_| true)
        .map(|at| &table.members[at].name)
}

fn by_identity(
    probe: &Probe,
    known: &[CacheIdentity],
    own: &CacheIdentity,
    prompt: &Prompt,
    hit_tokens: usize,
) -> Finding {
    let differences = |other: &CacheIdentity| -> Vec<_> {
        own.fields().into_iter().zip(other.fields()).filter(|(own, other)| own != other).collect()
    };
    let has_it = |other: &&CacheIdentity| {
        let Ok(keys) = KeySpace::new((*other).clone()) else { return false };
        let Ids { all, per_block, tokens_per_block } = prompt.ids(&keys);
        let block = all.chunks(per_block).nth(hit_tokens / tokens_per_block);
        block.is_some_and(|ids| matches!(probe.first_miss(other, ids), Ok(None)))
    };
    let mut rivals: Vec<_> = known.iter().filter(|other| *other != own).collect();
    rivals.sort_by_cached_key(|other| differences(other).len());
    let Some(rival) = rivals.into_iter().take(MOST_RIVALS).find(has_it) else {
        let words = "was never stored, or else was invalidated, purged, lost in a restart or evicted long ago".into();
        return Finding { cause: NEVER_STORED, words, fields: Row::new() };
    };
    let (mut words, mut rows) =
        (format!("is cached under identity {}, which differs:", id(rival)), Vec::new());
    for ((field, asked), (_, stored)) in differences(rival) {
        words += &format!("\n  {field} is {stored:?} there, and {asked:?} here");
        rows.push(vec![
            ("field", Value::Text(field.into())),
            ("asked", Value::Text(asked)),
            ("stored", Value::Text(stored)),
        ]);
    }
    Finding {
        cause: "identity_differs",
        words,
        fields: vec![("identity", Value::Text(id(rival))), ("differences", Value::Rows(rows))],
    }
}

fn choose(tenant: &str, known: &[CacheIdentity], given: &str) -> anyhow::Result<CacheIdentity> {
    if let Some(identity) =
        known.iter().find(|identity| id(identity).eq_ignore_ascii_case(given.trim()))
    {
        return Ok(identity.clone());
    }
    let text = read_text(Path::new(given))
        .with_context(|| format!("--identity is no id from `kvdock explain --identities` of tenant {tenant:?}, and no file"))?;
    let Identity(identity) =
        serde_json::from_str(&text).with_context(|| format!("{given:?} is not an identity"))?;
    let tenant = if identity.tenant.is_empty() { tenant.into() } else { identity.tenant.clone() };
    Ok(CacheIdentity { tenant, ..identity })
}

fn id(identity: &CacheIdentity) -> String {
    hex::encode(&identity.digest()[..6])
}

fn list(probe: &Probe, known: &[CacheIdentity]) -> Output {
    let names = probe.model_names();
    let fields = |identity: &CacheIdentity| {
        let model = Vec::from_iter(names.get(&identity.weights).into_iter().flatten().cloned());
        [("id", id(identity)), ("model", model.join(", "))]
            .into_iter()
            .chain(identity.fields().into_iter().skip(1))
    };
    let row = |identity| fields(identity).map(|(name, text)| (name, Value::Text(text))).collect();
    let lines = |identity| {
        fields(identity)
            .map(|(name, text)| format!("{name:<17} {}", text.escape_debug()))
            .collect::<Vec<_>>()
            .join("\n")
    };
    let text = known.iter().map(lines).collect::<Vec<_>>().join("\n\n");
    let text =
        if known.is_empty() { "the nodes know no identity of this tenant".into() } else { text };
    Output::table([("identities", Value::Rows(known.iter().map(row).collect()))])
        .with_sentence(text)
}
