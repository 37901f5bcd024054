//! The `kvdock` command: its arguments, and its exit status.

mod bench;
mod blocks;
mod node;
mod output;
mod pattern;
mod replay;
pub mod trace;
mod workers;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::node::{Node, NodeArguments};
use crate::output::Output;

/// Stores, loads, inspects and measures the blocks of a kvdock node.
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
    Put { name: OsString, file: PathBuf },
    /// Load a block into a file. A miss writes nothing
    Get {
        name: OsString,
        /// Where the block goes
        #[arg(long, short, value_name = "FILE")]
        output: PathBuf,
    },
    /// Tell whether a block is cached, and its size
    Lookup { name: OsString },
    /// Remove a block, if it is cached
    Invalidate { name: OsString },
    /// Show the tenant's use of the node, and its counters
    Stats,
    /// Play a trace of prompts against the node, and verify every hit
    Replay(replay::Arguments),
    /// Measure one operation's throughput and latency
    Bench(bench::Arguments),
}

/// Runs `kvdock` with this command line, and gives its exit status.
pub fn run(command_line: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = Arguments::parse_from(command_line);
    let json = arguments.json;
    execute(arguments).unwrap_or_else(Output::error).print(json)
}

fn execute(arguments: Arguments) -> anyhow::Result<Output> {
    let threads = match &arguments.command {
        Command::Replay(replay) => replay.concurrency,
        Command::Bench(bench) => bench.threads(),
        _ => 1,
    };
    let node = Node::connect(&arguments.node, threads)?;
    match &arguments.command {
        Command::Put { name, file } => blocks::put(&node, name, file),
        Command::Get { name, output } => {
            blocks::get(&node, name, output, arguments.json).map(Output::aside)
        }
        Command::Lookup { name } => blocks::lookup(&node, name),
        Command::Invalidate { name } => blocks::invalidate(&node, name),
        Command::Stats => Ok(node.describe()),
        Command::Replay(replay) => replay::run(&node, replay),
        Command::Bench(bench) => bench::run(&node, bench),
    }
}
