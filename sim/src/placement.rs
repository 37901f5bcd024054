//! `kvdock-sim placement`: a trace through the real keys and placement, with unbounded capacity.

use std::collections::BTreeSet;
use std::path::PathBuf;

use kvdock_proto::{BlockId, BlockKey, Placement, Route, Routes};
use serde_json::{Value, json};

use crate::command::Verdict;
use crate::replay::{read, rounded};
use crate::{Map, Set};

/// The fleet that the remapping starts from.
const FIRST_NODES: u16 = 3;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// JSON lines, each with the `hash_ids` of one prompt's blocks
    trace: PathBuf,
    /// Nodes of equal weight
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u16).range(4..=256))]
    nodes: u16,
    /// Placement follows from the nodes' names, so it is measured with so many sets of them
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    name_sets: u16,
}

/// A block's key and its node.
type Placed = (BlockKey, usize);

pub fn run(arguments: &Arguments) -> anyhow::Result<Verdict> {
    let prompts = read(&arguments.trace)?;
    let sets: Vec<_> =
        (0..arguments.name_sets).map(|set| measure(&prompts, arguments.nodes, set)).collect();
    let mut fields =
        json!({"requests": prompts.len(), "nodes": arguments.nodes, "name_sets": sets.len()});
    for (at, (name, _)) in sets[0].iter().enumerate() {
        fields[name] = spread(sets.iter().map(|figures| figures[at].1).collect());
    }
    Ok(Verdict { fields, failures: Vec::new() })
}

fn measure(prompts: &[Vec<BlockId>], nodes: u16, set: u16) -> [(&'static str, f64); 7] {
    let (placed, before) = (place(prompts, nodes, set), place(prompts, FIRST_NODES, set));
    let stored: Map<_, _> = placed.iter().flatten().copied().collect();
    let moved: Set<_> =
        before.iter().flatten().filter(|(key, node)| stored[key] != *node).collect();
    let least_moved = 1.0 - f64::from(FIRST_NODES) / f64::from(nodes);
    let touched = |prompt: &Vec<Placed>| prompt.iter().map(|b| b.1).collect::<BTreeSet<_>>().len();
    let [kept, all_kept, kept_without_refill] = hits_kept(&placed, nodes.into());
    [
        ("hits_kept", kept),
        ("all_hits_kept", all_kept),
        ("all_hits_kept_without_refill", kept_without_refill),
        ("busiest_over_mean", busiest(placed.iter().flatten().map(|block| block.1), nodes)),
        ("fullest_over_mean", busiest(stored.values().copied(), nodes)),
        ("nodes_per_request", share(placed.iter().map(touched).sum(), placed.len())),
        ("remapped_over_minimum", share(moved.len(), stored.len()) / least_moved),
    ]
}

fn place(prompts: &[Vec<BlockId>], nodes: u16, set: u16) -> Vec<Vec<Placed>> {
    let route = |node| {
        let name = format!("fleet{set}-node{node}");
        Route { address: name.clone(), name, weight: 1, is_down: false }
    };
    let placement = Placement::new(&Routes { epoch: 1, nodes: (0..nodes).map(route).collect() });
    let place =
        |id: &BlockId| (id.key(), placement.owner(id.placement_key(), |_| true).unwrap_or(0));
    prompts.iter().map(|prompt| prompt.iter().map(place).collect()).collect()
}

/// A node is lost half-way. Gives the share of the second half's hits on the first half's blocks
/// that is left, over all choices of node. A miss is recomputed and stored on another node, which
/// leaves three ways to count: each block at its first reuse, every reuse, and every reuse as if
/// nothing were stored again.
fn hits_kept(placed: &[Vec<Placed>], nodes: usize) -> [f64; 3] {
    let (first_half, second_half) = placed.split_at(placed.len() / 2);
    let earlier: Set<_> = first_half.iter().flatten().collect();
    let (mut reused, mut reuses, mut kept) = (Set::<Placed>::default(), 0, [0; 3]);
    for prompt in second_half {
        let run = &prompt[..prompt.iter().take_while(|block| earlier.contains(block)).count()];
        let (again, first) = run.split_at(run.iter().take_while(|b| reused.contains(*b)).count());
        for lost in 0..nodes {
            let hits = |run: &[Placed]| run.iter().take_while(|block| block.1 != lost).count();
            kept[0] += hits(first);
            kept[1] += again.len() + hits(first);
            kept[2] += hits(run);
        }
        reuses += run.len();
        reused.extend(first);
    }
    let possible = [reused.len(), reuses, reuses];
    std::array::from_fn(|way| share(kept[way], possible[way] * nodes))
}

fn busiest(owners: impl Iterator<Item = usize>, nodes: u16) -> f64 {
    let mut loads = vec![0; nodes.into()];
    owners.for_each(|node| loads[node] += 1);
    share(loads.iter().max().unwrap_or(&0) * loads.len(), loads.iter().sum())
}

fn share(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}

fn spread(mut figures: Vec<f64>) -> Value {
    figures.sort_by(f64::total_cmp);
    let at = |percent: usize| rounded(figures[(figures.len() - 1) * percent / 100]);
    let mean = rounded(figures.iter().sum::<f64>() / figures.len() as f64);
    json!({"mean": mean, "min": at(0), "median": at(50), "p90": at(90), "max": at(100)})
}

#[cfg(test)]
mod tests {
    use kvdock_cli::trace::chain;
    use kvdock_proto::{CacheIdentity, KeySpace};

    use super::*;

    #[test]
    fn a_lost_block_costs_the_rest_of_its_run_until_it_is_stored_again() {
        let [root, left, right] = [0, 1, 2].map(|node| (BlockKey([node; 32]), usize::from(node)));
        let half = [vec![root, left], vec![root, right]];
        let kept = hits_kept(&[half.clone(), half].concat(), 4);
        assert_eq!(kept, [8.0 / 12.0, 12.0 / 16.0, 10.0 / 16.0]);
    }

    #[test]
    fn growing_spans_spread_chains_evenly_and_a_lost_node_costs_few_of_them() {
        let keys = KeySpace::new(CacheIdentity::opaque("default", "model")).unwrap();
        // Sixteen blocks are three spans.
        let prompt = |name: i128| chain(&keys, &[name % 2000; 16]);
        let figures = measure(&Vec::from_iter((0..4000).map(prompt)), 10, 0);
        let figure = |name| figures.iter().find(|figure| figure.0 == name).unwrap().1;
        let expected = (0.9 + 3.0 * 0.81 + 12.0 * 0.729) / 16.0;
        assert!((figure("hits_kept") - expected).abs() < 0.01, "{figures:?}");
        assert!(figure("busiest_over_mean") < 1.2, "{figures:?}");
        assert!((figure("remapped_over_minimum") - 1.0).abs() < 0.1, "{figures:?}");
    }
}
