//! `kvdock cluster`: the route table.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use indicatif::ProgressBar;
use kvdock_fleet::admin::{Changed, Handover, Request, Source, Status};
use kvdock_fleet::{Reports, TableChange};

use crate::control::Control;
use crate::output::{Output, Row, Value};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Show the route table, and the running nodes that are not in it
    Status,
    /// Give running or drained nodes their share of the blocks
    Add(Names),
    /// Take nodes' share away. They stay in the table, and hand their blocks over
    Drain {
        #[command(flatten)]
        names: Names,
        /// Return only once it is safe to stop them
        #[arg(long)]
        wait: bool,
        /// Fail if that takes longer than this [default: no limit]
        #[arg(long, value_name = "TIME", value_parser = crate::time::parse, requires = "wait")]
        at_most: Option<Duration>,
    },
    /// Take nodes out of the table. If they are added again, they start empty
    Remove(Names),
    /// Undo the last add, drain, remove or rollback, under a new epoch
    Rollback,
    /// Choose how prompts are cut among the nodes
    Spans {
        /// Short spans spread a shared prefix, and long ones lose fewer hits when a node dies
        #[arg(value_parser = ["short", "long"], ignore_case = true)]
        length: String,
    },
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
        Command::Drain { names, wait, at_most } => {
            let longest = wait.then(|| at_most.unwrap_or(Duration::MAX));
            return drain(control, &names.resolved(status), longest);
        }
        Command::Spans { length } => TableChange::ShortSpans(length.eq_ignore_ascii_case("short")),
        Command::Remove(names) => TableChange::Remove(names.resolved(status)),
        Command::Rollback => TableChange::Rollback(before),
    };
    let changed = control.ask(&Request::ChangeTable(change))?;
    let sentence = sentence_of(status, &changed);
    Ok(Output::table(fields_of(changed)).with_sentence(sentence))
}

fn sentence_of(before: &Status, Changed { epoch, behind }: &Changed) -> String {
    match *epoch == before.table.epoch {
        true => format!("the table was so already, at epoch {epoch}"),
        false => format!("the table is at epoch {epoch}{}", who_is_behind(behind)),
    }
}

fn fields_of(Changed { epoch, behind }: Changed) -> Row {
    vec![("epoch", Value::Count(epoch)), ("behind", Value::List(behind))]
}

fn drain(
    control: &Control,
    names: &[String],
    longest_wait: Option<Duration>,
) -> anyhow::Result<Output> {
    let status = &control.status;
    let is_drained = |name: &String| status.table.member(name).is_some_and(|own| own.is_drained);
    // With a routes file the operator has made the change, and this only follows it.
    let changed = match status.source == Source::RoutesFile && names.iter().all(is_drained) {
        true => Changed { epoch: status.table.epoch, behind: Vec::new() },
        false => control.ask(&Request::ChangeTable(TableChange::Drain(names.into())))?,
    };
    let mut progress = handovers(control, names);
    let is_safe = |all: &[Handover]| all.iter().all(|one| one.is_over());
    let (started, spinner) = (Instant::now(), ProgressBar::new_spinner());
    while let Some(longest) = longest_wait.filter(|_| !progress.as_deref().is_ok_and(is_safe)) {
        let all =
            progress.context("the nodes are drained, but how far they have come is not known")?;
        let left: u64 = all.iter().map(|one| one.blocks_left).sum();
        ensure!(
            started.elapsed() < longest,
            "the nodes are drained, and still have {left} blocks to hand over; repeat the command to go on waiting"
        );
        spinner.set_message(format!("{left} blocks are left"));
        std::thread::sleep(POLL_INTERVAL);
        progress = handovers(control, names);
    }
    spinner.finish_and_clear();
    let is_safe = progress.as_deref().is_ok_and(is_safe);
    let left = progress.ok().map(|all| all.iter().map(|one| one.blocks_left).sum());
    let advice = match is_safe {
        true => "it is safe to stop".into(),
        false => format!(
            "{}repeat this with --wait to learn when it is safe to stop",
            left.map_or(String::new(), |left: u64| format!("{left} blocks are left, so "))
        ),
    };
    let sentence =
        format!("{}; {advice} {}", sentence_of(status, &changed), names.join(", ").escape_debug());
    let mut fields = fields_of(changed);
    fields.push(("blocks_left", Value::or_unknown(left.map(Value::Count))));
    fields.push(("safe_to_stop", Value::Flag(is_safe)));
    Ok(Output::table(fields).with_sentence(sentence))
}

fn handovers(control: &Control, names: &[String]) -> anyhow::Result<Vec<Handover>> {
    let mut control = control.reopen()?;
    control.status.table.members.retain(|member| names.contains(&member.name));
    let mut probes = control.probe_members();
    let of_one = |name: &String| {
        let probe =
            probes.remove(name).with_context(|| format!("node {name:?} is down or removed"))?;
        probe?.handover.with_context(|| {
            format!("node {name:?} does not say that it is drained; see `kvdock cluster status`")
        })
    };
    names.iter().collect::<BTreeSet<_>>().into_iter().map(of_one).collect()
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
    if status.source != Source::Alone {
        let routes =
            status.table.routes_at(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        let look_back_s = routes.past.iter().map(|layout| layout.lasts_s).max().unwrap_or(0);
        fields.push(("spans", Value::Text(routes.spans.name().into())));
        fields.push(("look_back_s", Value::Count(look_back_s.into())));
    }
    let handover = |name: &str| probes.get(name)?.as_ref().ok()?.handover;
    let problem = |name: &str| Some(format!("{:#}", probes.get(name)?.as_ref().err()?));
    let rows =
        names.into_iter().map(|name| row(status, &reports, name, handover(name), problem(name)));
    fields.push(("nodes", Value::Rows(rows.collect())));
    Output::table(fields)
}

fn row(
    status: &Status,
    reports: &Reports,
    name: &str,
    handover: Option<Handover>,
    problem: Option<String>,
) -> Row {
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
        ("blocks_left", Value::or_unknown(handover.map(|own| Value::Count(own.blocks_left)))),
        ("safe_to_stop", Value::or_unknown(handover.map(|own| Value::Flag(own.is_over())))),
        ("problem", Value::or_unknown(problem.map(Value::Text))),
    ]
}
