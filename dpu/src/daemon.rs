//! `kvdockd`: reads its settings, runs a node, and drains it on a signal.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use clap::Parser;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::Node;
use crate::config::{Config, Settings};

/// Scripts wait for the line that is logged under this target, so no log level hides it.
const READY: &str = "ready";

/// A node of the kvdock KV-cache tier. It needs no flag.
#[derive(Debug, Parser)]
#[command(name = "kvdockd", version)]
struct Arguments {
    /// A TOML file with these settings, tenants and the cold tier. Flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

/// Runs `kvdockd` with this command line, and gives its exit status.
pub fn run(command_line: impl IntoIterator<Item = OsString>) -> u8 {
    match serve(Arguments::parse_from(command_line)) {
        Ok(()) => 0,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "kvdockd: {error:#}");
            2
        }
    }
}

fn serve(arguments: Arguments) -> anyhow::Result<()> {
    let file = arguments.config.as_deref().map(Settings::read).transpose()?;
    let config = Config::new(arguments.settings.or(file.unwrap_or_default()))?;
    start_logging(config.log_level);

    let mut signals = Signals::new([SIGTERM, SIGINT]).context("cannot catch signals")?;
    let node = Node::start(&config)?;
    tracing::info!(target: READY, address = %node.address(), "kvdockd ready");
    signals.forever().next();
    tracing::info!("draining");
    node.stop();
    tracing::info!("stopped");
    Ok(())
}

fn start_logging(level: LevelFilter) {
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        // Reporting a closed stderr on stderr would panic.
        .log_internal_errors(false);
    // The S3 libraries would log each retry, and at finer levels what a server has echoed.
    let filter = Targets::new().with_target("kvdock", level).with_target(READY, LevelFilter::INFO);
    tracing_subscriber::registry().with(lines).with(filter).init();
}
