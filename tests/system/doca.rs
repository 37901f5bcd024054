//! The DOCA driver under the faults that its test double injects into the node.

use crate::support::node::{KVDOCKD, Node, Ran, program};
use crate::support::{
    assert_contains, assert_loads, assert_stores, blanks, chain, doca_flags, wait_until,
};

fn node_with(faults: &str) -> Node {
    let mut command = program(KVDOCKD);
    command.env("KVDOCK_DOCA_DOUBLE", faults);
    Node::start_with(command, tempfile::tempdir().unwrap(), &doca_flags())
}

#[test]
fn small_limits_and_full_queues_cost_only_time() {
    let node = node_with("message=64,copy=4096,dma_tasks=3,send_tasks=2,send_again=3");
    let cache = node.cache();
    let blocks = chain(&cache, 1, 100, 50_000);
    assert_stores(&cache, &blocks);
    assert_loads(&cache, &blocks);
}

#[test]
fn a_copy_that_fails_once_is_run_again_and_ends_no_link() {
    let node = node_with("dma_fail=200,copy=4096,dma_tasks=8");
    let cache = node.cache();
    let blocks = chain(&cache, 1, 4, 1 << 20);
    for block in blocks.chunks(1) {
        assert_stores(&cache, &block.to_vec());
        assert_loads(&cache, &block.to_vec());
    }
    assert_eq!(node.stat("closed.link_failed"), 0);
}

#[test]
fn other_faults_end_links_and_give_no_wrong_block() {
    for faults in ["dma_fail=40,restart_fail=2", "send_fail=40", "send_lose=40,disconnect_again=2"]
    {
        let node = node_with(faults);
        let (cache, mut hits, mut seed) = (node.cache(), 0, 0);
        wait_until("blocks hit between the faults", || {
            seed += 10;
            let blocks = chain(&cache, seed, 4, 30_000);
            cache.store(&blocks);
            let mut loaded = blanks(&blocks);
            let prefix = cache.load(&mut loaded).prefix();
            assert!(loaded[..prefix] == blocks[..prefix], "a hit has wrong bytes");
            hits += prefix;
            hits > 200
        });
        node.process.logged("the link could not be set up, or has failed");
        drop(cache);
        let mut options = node.options();
        options.link = Some(kvdock::Link::Tcp);
        let client = kvdock::Client::new(options).unwrap();
        wait_until("nothing is pinned", || client.stats().unwrap().counters["pinned_bytes"] == 0);
    }
}

#[test]
fn doctor_tries_a_dma_copy() {
    let directory = tempfile::tempdir().unwrap();
    for (faults, found) in [("seed=1", "a DMA copy works"), ("dma_fail=1", "fail   doca")] {
        let mut command = program(KVDOCKD);
        command.args(["doctor", "--listen=127.0.0.1:0", "--data-dir=data"]);
        command.args(doca_flags().split_whitespace()).env("KVDOCK_DOCA_DOUBLE", faults);
        assert_contains(&Ran::of(command.current_dir(&directory)).stdout, found);
    }
}
