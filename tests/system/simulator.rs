//! The `kvdock-sim` command. The long runs are gates of `scripts/regress`.

use std::process::Command;

use kvdock_proto::{Op, Status};

use crate::support::node::{KVDOCKD, Node, Ran};
use crate::support::proxy::Proxy;
use crate::support::{assert_contains, assert_loads, assert_stores, chain};

fn sim(arguments: &str) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_test-kvdock-sim"));
    Ran::of(command.args(arguments.split_whitespace()))
}

fn pair_with(server: &str, node: &Node) -> Ran {
    let token = node.path("token");
    sim(&format!("pair --json --seeds 3 --server {server} --token-file {}", token.display()))
}

#[test]
fn the_same_seeds_give_the_same_digest() {
    let [first, again, other] =
        [0, 0, 1].map(|seed| sim(&format!("run --json --seeds 20 --first-seed {seed}")).json(0));
    assert_eq!((&first["digest"], &first["reached"]), (&again["digest"], &again["reached"]));
    assert_ne!(first["digest"], other["digest"]);
    assert_eq!((&first["seeds"], &first["violations"]), (&20.into(), &0.into()));
    assert!(first["operations"].as_u64() > Some(10_000) && first["faults"].as_u64() > Some(100));
}

#[test]
fn a_run_that_misses_rare_states_can_be_made_to_fail() {
    let ran = sim("run --seeds 1 --require-coverage");
    assert_eq!(ran.code, 1);
    assert_contains(&ran.stderr, "were never reached: fault.");
}

#[test]
fn a_node_of_its_own_matches_the_simulator_as_it_evicts() {
    let report = sim(&format!("pair --json --seeds 8 --kvdockd {KVDOCKD}")).json(0);
    assert!(report["mismatches"] == 0 && report["operations"].as_u64() > Some(3000), "{report}");
}

#[test]
fn pairing_with_a_node_in_use_leaves_it_as_it_was() {
    let node = Node::start("--shards 3");
    let blocks = chain(&node.cache(), 1, 5, 1000);
    assert_stores(&node.cache(), &blocks);
    assert_eq!(pair_with(&node.address, &node).json(0)["mismatches"], 0);
    assert_eq!((node.stat("blocks"), node.stat("holds")), (5, 0));
    assert_loads(&node.cache(), &blocks);
}

#[test]
fn pairing_notices_a_node_that_differs() {
    let node = Node::start("");
    let proxy = Proxy::before(&node);
    proxy.meddle(|passing| {
        passing.edit_reply(|head, items| {
            if head.op == Op::Put && items[0].status == Status::Exists {
                items[0].status = Status::Busy;
            }
        });
    });
    let ran = pair_with(&proxy.options.server, &node);
    assert!(ran.json(1)["mismatches"].as_u64() > Some(0));
    assert_contains(&ran.stderr, "Refused(Busy)");
}
