//! The `kvdock-sim` command.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::time::Instant;

use anyhow::Context;
use clap::{Parser, Subcommand};
use serde_json::{Value, json};

use crate::oracle::Violation;
use crate::own_node::kvdockd_beside;
use crate::record::Record;
use crate::{fleet, pair, placement, replay, scale, seed};

/// So many failures are described. All are counted.
pub const DESCRIBED: usize = 10;

/// Checks kvdock's promises in simulation, and a real node against the simulator.
#[derive(Debug, Parser)]
#[command(name = "kvdock-sim", version)]
#[command(after_help = "Exit status: 0 success, 1 a violation or a mismatch, 2 error.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run hosts and a node under faults, and check every promise at each step
    Run {
        #[command(flatten)]
        seeds: Seeds,
        /// Also fail if some rare state was never reached
        #[arg(long)]
        require_coverage: bool,
    },
    /// Run hosts and a fleet under route changes and faults, and check the promises between nodes
    Fleet {
        #[command(flatten)]
        seeds: Seeds,
        #[command(flatten)]
        fleet: fleet::Arguments,
    },
    /// Switch on each fault point, and check that the simulation finds the bug
    #[cfg(feature = "fault-points")]
    Guards(crate::guards::Arguments),
    /// Play a trace through the real placement, and give its balance and the cost of a lost node
    Placement(placement::Arguments),
    /// Play the same scripts against the simulator and a real node, and compare them
    Pair {
        #[command(flatten)]
        seeds: Seeds,
        #[command(flatten)]
        node: pair::Arguments,
    },
    /// Grow a fleet of real nodes from 1 to 3 to 10 under load, and check each step
    Scale(scale::Arguments),
    /// Play a trace through the real eviction policy, and give the hit ratio at each capacity
    Replay(replay::Arguments),
}

#[derive(Debug, clap::Args)]
struct Seeds {
    /// How many seeds to run
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// The first of them
    #[arg(long, value_name = "S", default_value_t = 0)]
    first_seed: u64,
}

impl Seeds {
    fn range(&self) -> anyhow::Result<std::ops::RangeInclusive<u64>> {
        let last = self.first_seed.checked_add(self.seeds - 1);
        Ok(self.first_seed..=last.context("the last seed is past 64 bits; lower --first-seed")?)
    }
}

/// A result's fields, and what went wrong in words. Any of that makes it a failure.
#[derive(Debug)]
pub struct Verdict {
    pub fields: Value,
    pub failures: Vec<String>,
}

/// Runs `kvdock-sim` with this command line, and gives its exit status.
pub fn run(command_line: impl IntoIterator<Item = OsString>) -> u8 {
    let mut command_line = command_line.into_iter().peekable();
    let beside = command_line.peek().and_then(|name| kvdockd_beside(name.as_ref()));
    let Arguments { command, json } = Arguments::parse_from(command_line);
    let verdict = match command {
        Command::Run { seeds, require_coverage } => {
            seeds.range().map(|seeds| simulate(seeds, require_coverage))
        }
        Command::Scale(mut arguments) => {
            arguments.kvdockd = arguments.kvdockd.or(beside);
            scale::run(&arguments)
        }
        Command::Fleet { seeds, fleet } => seeds.range().map(|seeds| fleet::run(seeds, &fleet)),
        #[cfg(feature = "fault-points")]
        Command::Guards(arguments) => crate::guards::run(&arguments),
        Command::Placement(arguments) => placement::run(&arguments),
        Command::Replay(arguments) => replay::run(&arguments),
        Command::Pair { seeds, mut node } => {
            node.kvdockd = node.kvdockd.or(beside);
            seeds.range().and_then(|seeds| pair::run(seeds, &node))
        }
    };
    let (Verdict { mut fields, failures }, status) = match verdict {
        Ok(verdict) if verdict.failures.is_empty() => (verdict, 0),
        Ok(verdict) => (verdict, 1),
        Err(error) => {
            let error = format!("{error:#}");
            (Verdict { fields: json!({ "error": error }), failures: vec![error] }, 2)
        }
    };
    // A closed pipe is no reason for another status.
    let mut stdout = std::io::stdout();
    if json {
        fields["failures"] = json!(failures);
        let _ = writeln!(stdout, "{fields}");
    } else if status != 2 {
        let _ = print(&mut stdout, &fields, "");
    }
    for failure in failures {
        let _ = writeln!(std::io::stderr(), "kvdock-sim: {failure}");
    }
    status
}

fn print(out: &mut impl Write, fields: &Value, indent: &str) -> std::io::Result<()> {
    for (name, value) in fields.as_object().into_iter().flatten() {
        let name = format!("{indent}{name}");
        match value {
            Value::Object(_) => writeln!(out, "{name}").and_then(|()| print(out, value, "  "))?,
            Value::Array(rows) => {
                writeln!(out, "{name}")?;
                for row in rows.iter().filter_map(Value::as_object) {
                    let cells = row
                        .iter()
                        .map(|(name, value)| format!("  {name} {:<8}", value.to_string()));
                    writeln!(out, "{}", cells.collect::<String>().trim_end())?;
                }
            }
            Value::String(text) => writeln!(out, "{name:<36}{text}")?,
            _ => writeln!(out, "{name:<36}{value}")?,
        }
    }
    Ok(())
}

/// How many seeds ran, how many broke a promise, and the first of those in words.
pub fn failed_seeds(
    seeds: std::ops::RangeInclusive<u64>,
    command: &str,
    mut run: impl FnMut(u64) -> Result<(), Violation>,
) -> (u64, u64, Vec<String>) {
    let (mut count, mut violations, mut failures) = (0, 0, Vec::new());
    for number in seeds {
        count += 1;
        if let Err(violation) = run(number) {
            violations += 1;
            if failures.len() < DESCRIBED {
                failures.push(format!(
                    "{violation}\n  replay it with: kvdock-sim {command} --seeds 1 --first-seed {number}"
                ));
            }
        }
    }
    (count, violations, failures)
}

/// The failure to report, if some state was never reached.
pub fn unreached(reached: &BTreeMap<String, u64>) -> Option<String> {
    let names: Vec<&str> =
        reached.iter().filter(|(_, n)| **n == 0).map(|(name, _)| &**name).collect();
    (!names.is_empty()).then(|| format!("these states were never reached: {}", names.join(", ")))
}

fn simulate(seeds: std::ops::RangeInclusive<u64>, require_coverage: bool) -> Verdict {
    let (mut record, started) = (Record::new(), Instant::now());
    let (count, violations, mut failures) =
        failed_seeds(seeds, "run", |number| seed::run(number, &mut record));
    let reached = record.reached();
    failures.extend(unreached(&reached).filter(|_| require_coverage));
    let fields = json!({
        "reached": reached,
        "seeds": count,
        "calls": record.calls,
        "operations": record.operations,
        "operations_per_s": (record.operations as f64 / started.elapsed().as_secs_f64()).round(),
        "faults": record.faults.iter().sum::<u64>(),
        "violations": violations,
        "digest": record.digest(),
    });
    Verdict { fields, failures }
}
