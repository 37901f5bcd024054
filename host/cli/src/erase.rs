//! `kvdock erase`, and the wait for erased bytes to leave every tier.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use kvdock::{Error, Status};
use kvdock_fleet::admin::{Erasing, Request};

use crate::control::Control;
use crate::node::Node;
use crate::output::{Output, Value};

const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// An end user's salt, as requests have it. Repeat it for several
    #[arg(long = "cache-salt", value_name = "SALT", required_unless_present = "wait")]
    cache_salts: Vec<OsString>,
    #[command(flatten)]
    wait: Wait,
}

#[derive(Debug, clap::Args)]
pub struct Wait {
    /// Return only once all erased, purged and expired bytes have left every tier
    #[arg(long)]
    wait: bool,
    /// Fail if that takes longer than this
    #[arg(long, value_name = "TIME", value_parser = crate::time::parse, default_value = "1h", requires = "wait")]
    at_most: Duration,
}

pub fn run(
    node: &Node,
    control: impl FnOnce() -> anyhow::Result<Control>,
    Arguments { cache_salts, wait }: &Arguments,
) -> anyhow::Result<Output> {
    let salts: Vec<_> = cache_salts.iter().map(|salt| salt.as_bytes()).collect();
    match node.client().erase(&salts) {
        Err(Error::Declined(Status::Denied)) => {
            bail!("an erase needs a token with the right to invalidate, for every model")
        }
        Err(error @ Error::Setup(_)) => bail!(error),
        other => other.context("some blocks may not be erased, so repeat the command")?,
    }
    let tenant = node.client().tenant();
    let has_waited = wait.wait && wait.run(&control()?)?;
    let sentence = match (salts.len(), has_waited) {
        (0, _) => "no tier has erased, purged or expired bytes".into(),
        (1, _) => format!("1 cache salt is erased in tenant {tenant}{}", ending(has_waited)),
        (many, _) => {
            format!("{many} cache salts are erased in tenant {tenant}{}", ending(has_waited))
        }
    };
    let fields = [
        ("tenant", Value::Text(tenant.into())),
        ("cache_salts", Value::Count(salts.len() as u64)),
        ("bytes_gone", Value::Flag(has_waited)),
    ];
    Ok(Output::table(fields).with_sentence(sentence))
}

pub fn ending(has_waited: bool) -> &'static str {
    if has_waited { ", and the bytes have left every tier" } else { "" }
}

impl Wait {
    /// For the erasures that each node has begun by now. False if no wait was asked for.
    pub fn run(&self, control: &Control) -> anyhow::Result<bool> {
        if !self.wait {
            return Ok(false);
        }
        let (started, mut marks) = (Instant::now(), BTreeMap::new());
        loop {
            let mut pending = Vec::new();
            let request = |node: &str| Request::Erasing(marks.get(node).cloned());
            for (node, answer) in control.ask_each_for::<Erasing>(request) {
                let Erasing { mark, tiers } = answer.with_context(|| {
                    format!(
                        "the blocks are out of reach, but node {node:?} may still have their bytes"
                    )
                })?;
                pending.extend(tiers.iter().map(|tier| format!("{tier} on node {node:?}")));
                marks.insert(node, mark);
            }
            if pending.is_empty() {
                return Ok(true);
            }
            ensure!(
                started.elapsed() < self.at_most,
                "the blocks are out of reach, but their bytes may still be in {}; look for a failed \
                 device or bucket in the node's log, and wait again with `kvdock erase --wait`",
                pending.join(", ")
            );
            std::thread::sleep((started.elapsed() / 8).clamp(PAUSES.0, PAUSES.1));
        }
    }

    /// The same after a change of the fleet's state, which some nodes may not have yet.
    pub fn run_unless(&self, behind: &[String], control: &Control) -> anyhow::Result<bool> {
        if self.wait && !behind.is_empty() {
            bail!(
                "the blocks are out of reach, but {} will erase their bytes only on returning; \
                 wait for that with `kvdock erase --wait`",
                behind.join(", ").escape_debug()
            );
        }
        self.run(control)
    }
}
