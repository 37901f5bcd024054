//! `kvdock-sim placement`: a trace through the real keys and placement, with unbounded capacity.

use std::collections::BTreeSet;
use std::path::PathBuf;

use kvdock_cli::trace::chain;
use kvdock_proto::{BlockId, BlockKey, CacheIdentity, KeySpace, Placement, Route, Routes, Spans};
use serde_json::{Value, json};

use crate::command::Verdict;
use crate::replay::{read_after, rounded};
use crate::{Map, Set};

/// The fleet that the remapping starts from.
const FIRST_NODES: u16 = 3;
/// What a hash id stands for.
const BLOCK_TOKENS: usize = 512;
/// The prompts whose loss is measured, and how many there are of each length.
const PROMPT_TOKENS: [usize; 5] = [2 << 10, 8 << 10, 32 << 10, 128 << 10, 512 << 10];
const PROMPTS: i128 = 200;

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
    /// How prompts are cut among the nodes
    #[arg(long, default_value = "short", value_parser = ["short", "long"])]
    spans: String,
    /// Put so many tokens, in whole blocks of 512, in front of every prompt
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=1 << 20))]
    shared_tokens: u32,
}

/// Nodes of equal weight.
#[derive(Clone, Copy, Debug)]
struct Fleet {
    nodes: u16,
    name_set: u16,
    spans: Spans,
}

/// A block's key and its node.
type Placed = (BlockKey, usize);

pub fn run(arguments: &Arguments) -> anyhow::Result<Verdict> {
    let prompts = read_after(arguments.shared_tokens as usize / BLOCK_TOKENS, &arguments.trace)?;
    let spans = if arguments.spans == Spans::Long.name() { Spans::Long } else { Spans::Short };
    let fleet = |name_set| Fleet { nodes: arguments.nodes, name_set, spans };
    let sets: Vec<_> = (0..arguments.name_sets).map(|set| measure(&prompts, fleet(set))).collect();
    let mut fields =
        json!({"requests": prompts.len(), "nodes": arguments.nodes, "name_sets": sets.len()});
    for (at, (name, _)) in sets[0].iter().enumerate() {
        fields[name] = spread(sets.iter().map(|figures| figures[at].1).collect());
    }
    for tokens in PROMPT_TOKENS {
        let kept = kept_by_length(tokens, fleet(0))?;
        fields["hits_kept_by_tokens"][tokens.to_string()] = json!(rounded(kept));
    }
    Ok(Verdict { fields, failures: Vec::new() })
}

fn measure(prompts: &[Vec<BlockId>], fleet: Fleet) -> [(&'static str, f64); 7] {
    let (nodes, first) = (fleet.nodes, Fleet { nodes: FIRST_NODES, ..fleet });
    let (placed, before) = (place(prompts, fleet), place(prompts, first));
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

/// The share of a cached prompt of this length that still hits once a node is lost, over all
/// choices of node.
fn kept_by_length(tokens: usize, fleet: Fleet) -> anyhow::Result<f64> {
    let keys = KeySpace::new(CacheIdentity::opaque("default", "lengths"))?;
    let prompt = |name| chain(&keys, &vec![name; tokens / BLOCK_TOKENS]);
    let placed = place(&Vec::from_iter((0..PROMPTS).map(prompt)), fleet);
    Ok(hits_kept(&[placed.clone(), placed].concat(), fleet.nodes.into())[0])
}

fn place(prompts: &[Vec<BlockId>], Fleet { nodes, name_set, spans }: Fleet) -> Vec<Vec<Placed>> {
    let route = |node| {
        let name = format!("fleet{name_set}-node{node}");
        Route { address: name.clone(), name, weight: 1, is_down: false }
    };
    let nodes = (0..nodes).map(route).collect();
    let (placement, mut owners) =
        (Placement::new(&Routes { nodes, ..Routes::default() }), Map::default());
    let mut place = |id: &BlockId| {
        let key = id.placement_keys().under(spans);
        (
            id.key(),
            *owners.entry(key).or_insert_with(|| placement.owner(key, |_| true).unwrap_or(0)),
        )
    };
    prompts.iter().map(|prompt| prompt.iter().map(&mut place).collect()).collect()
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
        let figures = measure(
            &Vec::from_iter((0..4000).map(prompt)),
            Fleet { nodes: 10, name_set: 0, spans: Spans::Long },
        );
        let figure = |name| figures.iter().find(|figure| figure.0 == name).unwrap().1;
        let expected = (0.9 + 3.0 * 0.81 + 12.0 * 0.729) / 16.0;
        assert!((figure("hits_kept") - expected).abs() < 0.01, "{figures:?}");
        assert!(figure("busiest_over_mean") < 1.2, "{figures:?}");
        assert!((figure("remapped_over_minimum") - 1.0).abs() < 0.1, "{figures:?}");
    }

    #[test]
    fn short_spans_keep_a_shared_prefix_from_loading_one_node() {
        let keys = KeySpace::new(CacheIdentity::opaque("default", "model")).unwrap();
        let prompt = |name: i128| chain(&keys, &[vec![-1; 29], vec![name; 99]].concat());
        let prompts = Vec::from_iter((0..200).map(prompt));
        let [long, short] = Spans::ALL.map(|spans| {
            let figures = measure(&prompts, Fleet { nodes: 8, name_set: 0, spans });
            [figures[3].1, figures[4].1]
        });
        assert!(long[0] > 3.0 && long[1] > 3.0, "{long:?}");
        assert!(short[0] < 2.0 && short[1] < 1.5, "{short:?}");
    }
}
