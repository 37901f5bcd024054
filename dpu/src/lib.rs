//! `kvdockd`, the node: shards of the core, each on its own thread, behind real memory, sockets and
//! drives. All of a node's I/O, clocks and threads are here, and none of its cache logic.
//!
//! [`run`] is the command line, and `node.rs` starts and stops the threads. A folder uses only those
//! below it in this table:
//!
//! | folder | job |
//! |---|---|
//! | `doctor` | `kvdockd doctor` |
//! | `control` | the fleet's state, admin requests, metrics and the audit log |
//! | `shard` | a shard's thread and its loop |
//! | `net` | listeners, handshakes and connections |
//! | `storage` | flash devices, the bucket and the data directory |
//! | `config` | flags, the config file and the memory budget |
//! | `common` | I/O memory, wakeups, events, clocks and random numbers |

mod common;
pub mod config;
mod control;
mod doctor;
mod net;
mod node;
mod shard;
mod storage;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub use self::config::budget::Budget;
use self::config::{Config, Settings};
pub use self::node::Node;
pub use self::storage::flash;
pub use self::storage::s3::S3;

/// Scripts wait for the line that is logged under this target, so no log level hides it.
const READY: &str = "ready";

/// A node of the kvdock KV-cache tier. It needs no flag.
#[derive(Debug, Parser)]
#[command(name = "kvdockd", version, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Check this machine for a node with these settings, and say how to fix what is amiss
    #[command(
        after_help = "It changes nothing. Exit status: 0 the node can start, 1 it cannot, 2 the config file is not understood."
    )]
    Doctor {
        /// Print one JSON object instead of text
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        setup: Setup,
    },
}

#[derive(Debug, clap::Args)]
struct Setup {
    /// A TOML file with these settings, tenants and the cold tier. Flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

impl Setup {
    /// `flags` is what this was parsed from.
    fn read(self, flags: &ArgMatches) -> anyhow::Result<Settings> {
        let Some(path) = self.config else { return Ok(self.settings) };
        let mut settings = Settings::read(&path)?;
        settings.override_with(flags)?;
        Ok(settings)
    }
}

/// Runs `kvdockd` with this command line, and gives its exit status.
pub fn run(command_line: impl IntoIterator<Item = OsString>) -> u8 {
    let matches = Arguments::command().get_matches_from(command_line);
    let Arguments { command, setup } =
        Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let flags = matches.subcommand().map_or(&matches, |(_, flags)| flags);
    let ended = match command {
        Some(Command::Doctor { json, setup }) => {
            setup.read(flags).map(|found| doctor::run(found, json))
        }
        None => setup.read(flags).and_then(serve).map(|()| 0),
    };
    match ended {
        Ok(status) => status,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "kvdockd: {error:#}");
            2
        }
    }
}

fn serve(settings: Settings) -> anyhow::Result<()> {
    let config = Config::new(settings)?;
    start_logging(config.log_level);

    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).context("cannot catch signals")?;
    let node = Node::start(&config)?;
    tracing::info!(target: READY, address = %node.address(), "kvdockd ready");
    // Operators send SIGHUP after a change of certificate or routes, which the node finds by itself.
    signals.forever().find(|&signal| signal != SIGHUP);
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
