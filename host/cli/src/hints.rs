//! The commands that say what should become of named blocks.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{bail, ensure};
use kvdock::Outcome;

use crate::blocks::EndUser;
use crate::node::Node;
use crate::output::{Output, Value};

const LONGEST_RETENTION: Duration = Duration::from_secs(49 * 24 * 60 * 60);

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Keep blocks ahead of the tenant's others for a time
    Retain {
        #[command(flatten)]
        blocks: Blocks,
        #[command(flatten)]
        session: Session,
        /// How long, such as 10m
        #[arg(long = "for", value_name = "TIME", value_parser = crate::time::parse)]
        time: Duration,
    },
    /// Keep blocks ahead of the tenant's others until they are released
    Pin {
        #[command(flatten)]
        blocks: Blocks,
        #[command(flatten)]
        session: Session,
    },
    /// End what a session id retains or pins, an engine's too, and have blocks evicted first
    Release {
        #[command(flatten)]
        blocks: Blocks,
        #[command(flatten)]
        session: Session,
    },
    /// Start to bring blocks from flash or the cold tier into memory
    Prefetch(Blocks),
}

#[derive(Debug, clap::Args)]
pub struct Blocks {
    #[arg(value_name = "NAME")]
    names: Vec<OsString>,
    #[command(flatten)]
    user: EndUser,
}

#[derive(Debug, clap::Args)]
pub struct Session {
    /// What they are retained or pinned under [default: the last block]
    #[arg(long = "session-id", value_name = "ID", default_value = "", hide_default_value = true)]
    id: String,
}

pub fn run(node: &Node, command: &Command) -> anyhow::Result<Output> {
    use Command::{Pin, Prefetch, Release, Retain};
    let (Retain { blocks, .. } | Pin { blocks, .. } | Release { blocks, .. } | Prefetch(blocks)) =
        command;
    let cache = blocks.user.blocks(node)?;
    let ids: Vec<_> =
        blocks.names.iter().map(|name| cache.keys().named(None, name.as_bytes())).collect();
    let is_session = matches!(command, Release { session, .. } if !session.id.is_empty());
    let other = if matches!(command, Release { .. }) { ", or a --session-id" } else { "" };
    ensure!(is_session || !ids.is_empty(), "name a block{other}");
    let is_too_long = matches!(command, Retain { time, .. } if *time > LONGEST_RETENTION);
    ensure!(!is_too_long, "a retention lasts at most 49 days; use `kvdock pin` instead");
    let (report, done) = match command {
        Retain { session, time, .. } => (cache.retain(&ids, *time, &session.id), "retained"),
        Pin { session, .. } => (cache.pin(&ids, &session.id), "pinned"),
        Release { session, .. } => (cache.release(&ids, &session.id), "released"),
        Prefetch(_) => (cache.prefetch(&ids), "prefetched"),
    };
    let refusal = report.outcomes().iter().find(|outcome| matches!(outcome, Outcome::Refused(_)));
    match (report.error(), refusal) {
        (Some(error), _) => return Err(error.clone().into()),
        (None, Some(refusal)) => bail!("not every block was {done}: {refusal}"),
        (None, None) => {}
    }
    let is_done = |&block: &usize| report.outcomes()[block].is_ok() || report.is_on_its_way(block);
    let count = (0..ids.len()).filter(is_done).count();
    let sentence = match ids.len() {
        0 => "that session id now retains and pins nothing".into(),
        all if matches!(command, Release { .. }) => {
            format!("{count} of {all} blocks {done}, unless another session id holds them")
        }
        all => format!("{count} of {all} blocks {done}"),
    };
    let output = Output::table([("blocks", Value::Count(count as u64))]).with_sentence(sentence);
    Ok(if count < ids.len() { output.into_miss() } else { output })
}
