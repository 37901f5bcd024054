//! `kvdock-sim guards`: switches each fault point on in turn. The oracle must notice every one.

use kvdock_proto::fault_points::{FaultPoint, ON, Scope};
use serde_json::json;

use crate::command::Verdict;
use crate::record::Record;
use crate::{fleet, seed};

/// Few bugs need more than a hundred, but those of a damaged bucket take several faults in a row.
const MOST_SEEDS: u64 = 20_000;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// The fault points to try [default: all]
    names: Vec<String>,
}

pub fn run(Arguments { names }: &Arguments) -> anyhow::Result<Verdict> {
    let is_named = |point: &FaultPoint, name: &String| format!("{point:?}") == *name;
    for name in names {
        let is_known = FaultPoint::ALL.iter().any(|(point, ..)| is_named(point, name));
        anyhow::ensure!(is_known, "{name:?} is not a fault point; see fault_points.rs");
    }
    // The core's own assertions find some of these bugs, but it is the oracle that is on trial.
    std::panic::set_hook(Box::new(|_| {}));
    let (mut noticed, mut failures) = (serde_json::Map::new(), Vec::new());
    for &(point, scope, promise) in FaultPoint::ALL {
        if !names.is_empty() && !names.iter().any(|name| is_named(&point, name)) {
            continue;
        }
        ON.set(Some(point));
        let breaks_it = |&number: &u64| {
            let ended = match scope {
                Scope::Node => seed::run(number, &mut Record::new()),
                Scope::Fleet => fleet::run_seed(number),
            };
            ended.is_err_and(|violation| violation.promise == promise)
        };
        match (0..MOST_SEEDS).find(breaks_it) {
            Some(number) => _ = noticed.insert(format!("{point:?}"), number.into()),
            None => failures.push(format!("{point:?} does not break {promise} in any seed")),
        }
    }
    ON.set(None);
    drop(std::panic::take_hook());
    Ok(Verdict { fields: json!({"first_failing_seeds": noticed}), failures })
}
