//! `kvdockd doctor`: what this machine has for a node, and how to fix what it lacks.
//!
//! It tries ports, devices, directories and kernel features out, and leaves each as it was. It starts
//! no node, and writes nothing but its report.

mod links;
mod storage;
mod system;

use std::io::Write;

use serde::Serialize;

use crate::config::layout;
use crate::config::{Config, Settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Missing, and these settings do not use it.
    Unused,
    /// The node starts, and is slower than it could be.
    Warn,
    /// The node does not start.
    Fail,
}

#[derive(Debug, Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    found: String,
    fix: Option<String>,
}

impl Check {
    fn ok(name: &'static str, found: impl Into<String>) -> Self {
        Self { name, status: Status::Ok, found: found.into(), fix: None }
    }

    fn amiss(
        name: &'static str,
        status: Status,
        found: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self { name, status, found: found.into(), fix: Some(fix.into()) }
    }

    /// From one of the node's own errors, which read "cause; remedy".
    fn of_error(name: &'static str, status: Status, error: &str, otherwise: &str) -> Self {
        let (found, fix) = error.split_once("; ").unwrap_or((error, otherwise));
        Self::amiss(name, status, found, fix)
    }
}

/// Prints each check, and gives the exit status.
pub(crate) fn run(settings: Settings, json: bool) -> u8 {
    let (config, mut checks) = match Config::new(settings).and_then(check_layout) {
        Ok(config) => (Some(config), Vec::new()),
        Err(error) => {
            let mut failed =
                Check::of_error("settings", Status::Fail, &format!("{error:#}"), "correct them");
            failed.fix.iter_mut().for_each(|fix| fix.push_str(", then check the rest"));
            (None, vec![failed])
        }
    };
    if let Some(config) = config {
        let (rdma, locked_copies) = links::rdma(&config);
        checks.extend([
            system::kernel(),
            system::io_uring(&config),
            system::locked_memory(&config, locked_copies),
            system::huge_pages(&config),
            system::cores(&config),
            links::port(&config),
            links::shared_memory(&config),
            rdma,
            links::doca(&config),
            storage::spdk(&config),
            storage::data_dir(&config),
        ]);
        checks.extend(storage::devices(&config));
    }
    let can_start = checks.iter().all(|check| check.status != Status::Fail);
    let text = if json {
        format!("{:#}\n", serde_json::json!({"ok": can_start, "checks": checks}))
    } else {
        checks.iter().map(line).collect()
    };
    let _ = std::io::stdout().write_all(text.as_bytes());
    u8::from(!can_start)
}

fn check_layout(config: Config) -> anyhow::Result<Config> {
    layout::template(&config, layout::count_shards(&config, None)?, Vec::new())?;
    let is_apart = config.admin != Some(config.listen) || config.listen.port() == 0;
    anyhow::ensure!(is_apart, "--admin has the address of --listen; give it another port");
    Ok(config)
}

fn line(Check { name, status, found, fix }: &Check) -> String {
    let status = format!("{status:?}").to_lowercase();
    let fix = fix.as_ref().map(|fix| format!("{:22}fix: {fix}\n", "")).unwrap_or_default();
    format!("{status:<7}{name:<15}{found}\n{fix}")
}
