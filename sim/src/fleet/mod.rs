//! `kvdock-sim fleet`: real shims, shards and reconcilers, while the route table changes under them.

mod context;
mod host;
mod machine;
mod moves;
mod network;
mod node;
mod operator;
mod oracle;
mod plan;
mod seed;
mod shard;
mod store;

use std::ops::RangeInclusive;

use serde_json::json;

use self::context::Tally;
use crate::command::{Verdict, failed_seeds, unreached};

#[derive(Debug, Default, clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Nodes in the fleet. Each seed draws 2 to 6 otherwise
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(2..=256))]
    nodes: Option<u16>,
    /// Shards on each node. Each seed draws 1 to 3 otherwise
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=64))]
    shards: Option<u16>,
    /// Also fail if some rare state was never reached
    #[arg(long)]
    require_coverage: bool,
}

pub fn run(seeds: RangeInclusive<u64>, arguments: &Arguments) -> Verdict {
    let mut tally = Tally::new();
    let sizes = [("nodes", arguments.nodes), ("shards", arguments.shards)];
    let sizes = sizes.iter().filter_map(|(flag, size)| Some(format!(" --{flag} {}", (*size)?)));
    let command = format!("fleet{}", sizes.collect::<String>());
    let run_one = |number| seed::run(number, arguments, &mut tally);
    let (count, violations, mut failures) = failed_seeds(seeds, &command, run_one);
    failures.extend(unreached(&tally.reached).filter(|_| arguments.require_coverage));
    let fields = json!({
        "reached": tally.reached,
        "seeds": count,
        "nodes": tally.nodes,
        "shards": tally.shards,
        "epochs": tally.epochs,
        "operations": tally.operations,
        "faults": tally.faults(),
        "violations": violations,
        "digest": tally.digest(),
    });
    Verdict { fields, failures }
}

#[cfg(feature = "fault-points")]
pub fn run_seed(number: u64) -> Result<(), crate::oracle::Violation> {
    seed::run(number, &Arguments::default(), &mut Tally::new())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_seeds_give_the_same_digest() {
        let arguments = Arguments::default();
        let [first, again, other] = [0, 0, 3].map(|seed| run(seed..=seed + 2, &arguments));
        assert!(first.failures.is_empty(), "{:?}", first.failures);
        assert_eq!(first.fields, again.fields);
        assert_ne!(first.fields["digest"], other.fields["digest"]);
    }
}
