//! `kvdock cluster`: the route table.

use std::collections::BTreeSet;

use kvdock_fleet::admin::{Changed, Request, Source, Status};
use kvdock_fleet::{Reports, TableChange};

use crate::control::Control;
use crate::output::{Output, Row, Value};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Show the route table, and the running nodes that are not in it
    Status,
    /// Give running or drained nodes their share of the blocks
    Add(Names),
    /// Take nodes' share away. They stay in the table, and keep their blocks
    Drain(Names),
    /// Take nodes out of the table. If they are added again, they start empty
    Remove(Names),
    /// Undo the last add, drain, remove or rollback, under a new epoch
    Rollback,
}

#[derive(Debug, clap::Args)]
pub struct Names {
    /// A node's name or address
    #[arg(required = true, value_name = "NODE")]
    nodes: Vec<String>,
}

impl Names {
    fn resolved(&self, status: &Status) -> Vec<String> {
        let members = status.table.members.iter().map(|member| (&member.name, &member.address));
        let known =
            members.chain(status.reports.iter().map(|(name, report)| (name, &report.address)));
        let resolve = |given: &String| {
            let given = given.trim();
            let by_name = known.clone().find(|(name, _)| name.eq_ignore_ascii_case(given));
            let found = by_name
                .or_else(|| known.clone().find(|(_, address)| address.eq_ignore_ascii_case(given)));
            found.map_or(given.into(), |(name, _)| name.clone())
        };
        self.nodes.iter().map(resolve).collect()
    }
}

pub fn run(control: &Control, command: &Command) -> anyhow::Result<Output> {
    let status = &control.status;
    let before = status.pending.as_ref().unwrap_or(&status.table).epoch;
    let change = match command {
        Command::Status => return Ok(describe(control)),
        Command::Add(names) => TableChange::Add(names.resolved(status)),
        Command::Drain(names) => TableChange::Drain(names.resolved(status)),
        Command::Remove(names) => TableChange::Remove(names.resolved(status)),
        Command::Rollback => TableChange::Rollback(before),
    };
    let Changed { epoch, behind } = control.ask(&Request::ChangeTable(change))?;
    let sentence = match epoch == status.table.epoch {
        true => format!("the table was so already, at epoch {epoch}"),
        false => format!("the table is at epoch {epoch}{}", who_is_behind(&behind)),
    };
    Ok(Output::table([("epoch", Value::Count(epoch)), ("behind", Value::List(behind))])
        .with_sentence(sentence))
}

/// The end of a sentence that tells of a change.
pub fn who_is_behind(names: &[String]) -> String {
    match names {
        [] => String::new(),
        _ => format!(
            "; not acknowledged by {}, which will apply it on reaching etcd",
            names.join(", ").escape_debug()
        ),
    }
}

fn describe(control: &Control) -> Output {
    let status = &control.status;
    let probes = control.probe_members();
    let (source, reports) = match status.source {
        Source::Etcd => ("etcd", status.reports.clone()),
        Source::Alone => ("alone", status.reports.clone()),
        Source::RoutesFile => {
            ("routes_file", probes.values().flatten().flat_map(|own| own.reports.clone()).collect())
        }
    };
    let members = status.table.members.iter().map(|member| &member.name);
    let names: BTreeSet<_> = members.chain(reports.keys()).collect();
    let mut fields =
        vec![("source", Value::Text(source.into())), ("epoch", Value::Count(status.table.epoch))];
    fields.extend(
        status.pending.as_ref().map(|pending| ("pending_epoch", Value::Count(pending.epoch))),
    );
    if status.source == Source::Etcd {
        fields.push(("etcd_is_up", Value::Flag(status.is_current)));
    }
    let problem = |name: &str| Some(format!("{:#}", probes.get(name)?.as_ref().err()?));
    let rows = names.into_iter().map(|name| row(status, &reports, name, problem(name)));
    fields.push(("nodes", Value::Rows(rows.collect())));
    Output::table(fields)
}

fn row(status: &Status, reports: &Reports, name: &str, problem: Option<String>) -> Row {
    let (member, report) = (status.table.member(name), reports.get(name));
    let serving = status.table.members.iter().filter(|member| member.is_serving());
    let total: f64 = serving.map(|member| f64::from(member.weight)).sum();
    let (state, share) = match member {
        None if status.source == Source::Alone => ("serving", 1.0),
        None => ("spare", 0.0),
        Some(member) if !member.is_serving() => (member.phase(), 0.0),
        Some(member) => (
            if problem.is_none() { "serving" } else { "unreachable" },
            f64::from(member.weight) / total,
        ),
    };
    let listed = member.map(|member| (&member.address, member.weight));
    let (address, weight) =
        listed.or(report.map(|report| (&report.address, report.weight))).unzip();
    vec![
        ("name", Value::Text(name.into())),
        ("address", Value::or_unknown(address.cloned().map(Value::Text))),
        ("state", Value::Text(state.into())),
        ("weight", Value::or_unknown(weight.map(|weight| Value::Count(weight.into())))),
        ("share", Value::Number(share, 3)),
        ("shards", Value::or_unknown(report.map(|report| Value::Count(report.shards.into())))),
        ("epoch", Value::or_unknown(report.map(|report| Value::Count(report.epoch)))),
        ("version", Value::or_unknown(report.map(|report| Value::Text(report.version.clone())))),
        ("problem", Value::or_unknown(problem.map(Value::Text))),
    ]
}
