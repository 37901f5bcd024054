//! The `kvdock` command: its arguments, and its exit status.
//!
//! It reaches nodes only over the network, through the shim, and never depends on a node's code.

mod bench;
mod blocks;
mod cluster;
mod control;
mod curve;
mod erase;
mod explain;
mod hints;
mod models;
mod node;
mod output;
mod pattern;
mod replay;
mod secret_file;
mod stats;
mod tenant;
mod time;
mod tls;
mod top;
pub mod trace;
mod workers;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::blocks::Name;
use crate::control::Control;
use crate::node::{Node, NodeArguments};
use crate::output::Output;

/// Stores, loads, inspects and measures the blocks of a kvdock node or fleet, and administers it.
#[derive(Debug, Parser)]
#[command(name = "kvdock", version, after_help = "Exit status: 0 success, 1 miss, 2 error.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    node: NodeArguments,
    /// Print one JSON object instead of text
    #[arg(long, global = true, help_heading = node::HEADING)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Store a file as one block, replacing any block of that name
    Put {
        #[command(flatten)]
        name: Name,
        file: PathBuf,
    },
    /// Load a block into a file. A miss writes nothing
    Get {
        #[command(flatten)]
        name: Name,
        /// Where the block goes
        #[arg(long, short, value_name = "FILE")]
        output: PathBuf,
    },
    /// Tell whether a block is cached, and its size
    Lookup(Name),
    /// Remove a block, if it is cached
    Invalidate(Name),
    /// Erase end users' blocks from every tier, by their cache salts
    Erase(erase::Arguments),
    #[command(flatten)]
    Hint(hints::Command),
    /// Show the tenant's use of the node, its counters and its models
    Stats(stats::Arguments),
    /// Estimate the hit ratio at other capacities, from live traffic
    Curve(curve::Arguments),
    /// Play a trace of prompts against the node, and verify every hit
    Replay(replay::Arguments),
    /// Measure one operation's throughput and latency
    Bench(bench::Arguments),
    /// Tell why a block or a prompt misses
    Explain(explain::Arguments),
    /// Watch the load of each node, tenant and model
    Top(top::Arguments),
    /// Show or change the fleet's route table
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Show or change tenants, their limits and their credentials
    #[command(subcommand)]
    Tenant(tenant::Command),
    /// Make certificates
    #[command(subcommand)]
    Tls(tls::Command),
}

/// Runs `kvdock` with this command line, and gives its exit status.
pub fn run(command_line: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = Arguments::parse_from(command_line);
    let json = arguments.json;
    execute(arguments).unwrap_or_else(Output::error).print(json)
}

fn execute(arguments: Arguments) -> anyhow::Result<Output> {
    let node = |threads| Node::connect(&arguments.node, threads);
    let control = || Control::open(arguments.node.options()?);
    match &arguments.command {
        Command::Put { name, file } => blocks::put(&node(1)?, name, file),
        Command::Get { name, output } => {
            blocks::get(&node(1)?, name, output, arguments.json).map(Output::aside)
        }
        Command::Lookup(name) => blocks::lookup(&node(1)?, name),
        Command::Invalidate(name) => blocks::invalidate(&node(1)?, name),
        Command::Erase(erase) => erase::run(&node(1)?, control, erase),
        Command::Hint(hint) => hints::run(&node(1)?, hint),
        Command::Stats(stats) => stats::run(&node(1)?, control(), stats),
        Command::Curve(curve) => curve::run(&control()?, curve),
        Command::Replay(replay) => replay::run(&node(replay.concurrency)?, replay),
        Command::Bench(bench) => bench::run(&node(bench.threads())?, bench),
        Command::Explain(explain) => explain::run(&node(1)?, &control()?, explain),
        Command::Top(top) => top::run(control()?, top, arguments.json),
        Command::Cluster(command) => cluster::run(&control()?, command),
        Command::Tenant(_) if arguments.node.namespace.is_some() => {
            anyhow::bail!("`kvdock tenant` takes no --namespace; to mean only one, pass --model")
        }
        Command::Tenant(command) => tenant::run(&control()?, command),
        Command::Tls(command) => tls::run(command),
    }
}
